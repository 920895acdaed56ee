// Calls to a store outside this process: how they time out, fail and are retried.
import { RateLimiterError } from "../../core/errors.ts";

/** A failure that is expected to be transient. It is the only error that `onOutage` handles. */
export class OutageError extends RateLimiterError {
  constructor(message: string, options?: ErrorOptions) {
    super("RATE_STORAGE_ERROR", message, options);
  }
}

/** A `PendingCall` of any result type. */
export type AnyPendingCall = Omit<PendingCall<unknown>, "promise">;

/** A promise that rejects when `signal` aborts or `deadline` passes, unless it has settled by then. */
export class PendingCall<T> {
  readonly promise: Promise<T>;
  readonly signal: AbortSignal | undefined;
  /** A queue skips a settled call, because its caller is no longer waiting. */
  isSettled = false;
  readonly #resolvers = Promise.withResolvers<T>();
  readonly #deadline: Deadline | undefined;
  readonly #abort: (() => void) | undefined;

  constructor(signal: AbortSignal | undefined, deadline: Deadline | undefined) {
    signal?.throwIfAborted();
    this.promise = this.#resolvers.promise;
    this.signal = signal;
    this.#deadline = deadline;
    deadline?.addCall(this);
    signal?.addEventListener("abort", (this.#abort = () => this.reject(signal.reason)));
  }

  resolve(value: T): void {
    this.#markSettled();
    this.#resolvers.resolve(value);
  }

  reject(error: unknown): void {
    this.#markSettled();
    this.#resolvers.reject(error);
  }

  #markSettled(): void {
    if (this.isSettled) return;
    this.isSettled = true;
    this.#deadline?.removeCall();
    this.signal?.removeEventListener("abort", this.#abort!);
  }
}

/** Gives the calls that start within one millisecond the same deadline, because a timer costs more than a decision. */
export class Timeout {
  readonly ms: number;
  #latestDeadline: Deadline | undefined;

  constructor(ms: number) {
    this.ms = ms;
  }

  getDeadline(): Deadline {
    const now = performance.now();
    if (!this.#latestDeadline || now - this.#latestDeadline.startedAt >= 1) {
      this.#latestDeadline = new Deadline(now, this.ms);
    }
    return this.#latestDeadline;
  }
}

/** Rejects its calls `timeoutMs` after `startedAt`. It has a timer only while one of them is pending. */
export class Deadline {
  readonly startedAt: number;
  readonly #timeoutMs: number;
  #calls: AnyPendingCall[] = [];
  #pendingCount = 0;
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(startedAt: number, timeoutMs: number) {
    this.startedAt = startedAt;
    this.#timeoutMs = timeoutMs;
  }

  addCall(call: AnyPendingCall): void {
    this.#calls.push(call);
    if (this.#pendingCount++ > 0) return;
    const remainingMs = this.#timeoutMs - Math.floor(performance.now() - this.startedAt);
    this.#timer = setTimeout(() => this.#rejectCalls(), Math.max(0, remainingMs));
  }

  removeCall(): void {
    if (--this.#pendingCount > 0) return;
    clearTimeout(this.#timer);
    this.#calls = [];
  }

  #rejectCalls(): void {
    const error = new OutageError(`the store did not respond within timeout (${this.#timeoutMs} ms)`);
    for (const call of this.#calls) call.reject(error);
  }
}

const FIRST_RETRY_DELAY_MS = 250;
/** The delays double, and sum to just over an hour, which is the lifetime of a hold in Convex. */
const MAX_RETRY_COUNT = 14;
/** Bounds the memory that refunds retain while a store accepts charges but fails refunds. */
const MAX_DELAYED_REFUNDS = 10_000;

let delayedRefundCount = 0;

/** Calls `refund`, and again after each `OutageError` while `isRetrySafe()`. Does not keep the process alive. */
export async function retryRefund(refund: () => Promise<unknown>, isRetrySafe = (): boolean => true): Promise<void> {
  for (let retryCount = 0; ; retryCount++) {
    try {
      await refund();
      return;
    } catch (error) {
      const isWithinBounds = retryCount < MAX_RETRY_COUNT && delayedRefundCount < MAX_DELAYED_REFUNDS;
      if (!(error instanceof OutageError && isWithinBounds && isRetrySafe())) throw error;
    }
    delayedRefundCount++;
    // Outside Node, a timer is a number and has no `unref`.
    await new Promise((resolve) => setTimeout(resolve, FIRST_RETRY_DELAY_MS * 2 ** retryCount).unref?.());
    delayedRefundCount--;
  }
}
