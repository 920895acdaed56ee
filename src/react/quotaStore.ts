import type { Watch } from "convex/react";
import { SECOND_MS } from "../core/duration.ts";
import { nextChangeAt, quotaAt, type Quota, type Snapshot } from "../core/snapshot.ts";
import type { DisplayClock } from "./clock.ts";

/** A quota for display. `retryAfter` is in ms, rounded up to a multiple of 1000. */
export type LiveQuota = Quota & {
  /** The snapshot or the server's time has not arrived yet. */
  isLoading: boolean;
};

const EMPTY_QUOTA: LiveQuota = { isLoading: false, allowed: false, remaining: 0, limit: 0, capacity: 0, resetAt: null };
export const LOADING_QUOTA: LiveQuota = { ...EMPTY_QUOTA, isLoading: true };

/** Bounds the render rate of a large token bucket, which can gain a token every millisecond. */
const MIN_REFRESH_MS = 100;
/** A timer is paused during system sleep, and its delay overflows at 24.8 days. */
const MAX_REFRESH_MS = SECOND_MS;

/** The arguments of `useSyncExternalStore`. `getQuota` returns the same object until one of its fields changes. */
type QuotaStore = { subscribe: (listener: () => void) => () => void; getQuota: () => LiveQuota };

/** Creates a store that recomputes the quota for `cost` when `watch` has a new snapshot, and as time passes. */
export function createQuotaStore(
  watch: Watch<Snapshot | null> | undefined,
  cost: number | undefined,
  clock: DisplayClock,
): QuotaStore {
  if (!watch) return { subscribe: () => () => {}, getQuota: () => LOADING_QUOTA };

  let currentSnapshot: Snapshot | null | undefined;
  let currentQuota = LOADING_QUOTA;

  /** Returns the ms until the next refresh, if one is needed. Throws if the query failed or `cost` is invalid. */
  const refreshQuota = (): number | undefined => {
    const snapshot = watch.localQueryResult();
    const [quota, delayMs] = computeQuotaAndDelay(snapshot, clock.getTime(), cost);
    currentSnapshot = snapshot;
    if (JSON.stringify(quota) !== JSON.stringify(currentQuota)) currentQuota = quota;
    return delayMs;
  };

  return {
    getQuota() {
      if (watch.localQueryResult() !== currentSnapshot) refreshQuota();
      return currentQuota;
    },
    subscribe(listener) {
      let timer: ReturnType<typeof setTimeout> | undefined;
      const refreshAndNotify = (): void => {
        clearTimeout(timer);
        clock.syncIfDrifted();
        try {
          const delayMs = refreshQuota();
          if (delayMs !== undefined) timer = setTimeout(refreshAndNotify, delayMs);
        } catch {
          // `getQuota` throws the same error during the render, where an error boundary can catch it.
        }
        listener();
      };
      const cleanups = [clock.subscribe(refreshAndNotify), watch.onUpdate(refreshAndNotify), () => clearTimeout(timer)];
      refreshAndNotify();
      return () => cleanups.forEach((cleanup) => cleanup());
    },
  };
}

/** Returns the quota at `now` and, if time alone can change it, the ms until it must be recomputed. */
function computeQuotaAndDelay(
  snapshot: Snapshot | null | undefined,
  now: number | undefined,
  cost: number | undefined,
): [LiveQuota, delayMs?: number] {
  if (snapshot === null) return [EMPTY_QUOTA];
  if (snapshot === undefined || now === undefined) return [LOADING_QUOTA];
  const quota = { isLoading: false, ...quotaAt(snapshot, now, cost) };
  const msUntilChange = nextChangeAt(snapshot, now, cost) - now;
  if (msUntilChange === Infinity) return [quota];

  const delayMs = Math.min(Math.max(msUntilChange, MIN_REFRESH_MS), MAX_REFRESH_MS);
  if (quota.retryAfter === undefined) return [quota, delayMs];
  const retryAfter = Math.ceil(quota.retryAfter / SECOND_MS) * SECOND_MS;
  return [{ ...quota, retryAfter }, Math.min(delayMs, quota.retryAfter % SECOND_MS || SECOND_MS)];
}
