import { SECOND_MS } from "../core/duration.ts";

/** The time source of a quota display. */
export interface DisplayClock {
  /** Returns the epoch ms, or undefined until the time is known. */
  getTime(): number | undefined;
  /** Calls `listener` whenever the time may have changed discontinuously. Returns a function that unsubscribes. */
  subscribe(listener: () => void): () => void;
  /** Must be polled: neither system sleep nor a change of the system clock raises an event. */
  syncIfDrifted(): void;
}

export const browserClock: DisplayClock = {
  getTime: () => Date.now(),
  subscribe: subscribeToVisibility,
  syncIfDrifted() {},
};

/** The browser's clock plus its offset from the server's. */
export class ServerClock implements DisplayClock {
  readonly #fetchServerTime: () => Promise<number>;
  readonly #listeners = new Set<() => void>();
  #offsetMs: number | undefined;
  #isSyncing = false;
  #timeOriginAtSync = getTimeOrigin();

  constructor(fetchServerTime: () => Promise<number>) {
    this.#fetchServerTime = fetchServerTime;
  }

  getTime(): number | undefined {
    return this.#offsetMs === undefined ? undefined : Date.now() + this.#offsetMs;
  }

  subscribe(listener: () => void): () => void {
    const unsubscribe = subscribeToVisibility(listener);
    this.#listeners.add(listener);
    return () => {
      unsubscribe();
      this.#listeners.delete(listener);
    };
  }

  syncIfDrifted(): void {
    if (Math.abs(getTimeOrigin() - this.#timeOriginAtSync) > SECOND_MS) void this.#syncOffset();
  }

  /** Synchronizes now and whenever the tab becomes visible. Returns a function that stops this. */
  startSyncing(): () => void {
    void this.#syncOffset();
    return subscribeToVisibility(() => void this.#syncOffset());
  }

  async #syncOffset(): Promise<void> {
    if (this.#isSyncing) return;
    this.#isSyncing = true;
    this.#timeOriginAtSync = getTimeOrigin();
    const sentAt = Date.now();
    // The Convex client logs a failure. The server still enforces the limit, so the display keeps its current offset.
    const serverTime = await this.#fetchServerTime().catch(() => undefined);
    const receivedAt = Date.now();
    this.#isSyncing = false;

    // The server read its clock between `sentAt` and `receivedAt`, an interval that can include a slow connection.
    // Keep an offset that is consistent with that. Otherwise assume `receivedAt`, so that no wait ends early.
    const offsetMs = this.#offsetMs ?? 0;
    const isConsistent =
      serverTime === undefined || (serverTime >= sentAt + offsetMs && serverTime <= receivedAt + offsetMs);
    this.#offsetMs = isConsistent ? offsetMs : serverTime - receivedAt;
    for (const listener of this.#listeners) listener();
  }
}

/** The result is constant unless the system clock is set or the system sleeps. */
function getTimeOrigin(): number {
  return Date.now() - performance.now();
}

/** Calls `listener` whenever the tab becomes visible. Returns a function that unsubscribes. */
function subscribeToVisibility(listener: () => void): () => void {
  const handleChange = (): void => {
    if (!document.hidden) listener();
  };
  // React Native has no `document`.
  globalThis.document?.addEventListener("visibilitychange", handleChange);
  return () => globalThis.document?.removeEventListener("visibilitychange", handleChange);
}
