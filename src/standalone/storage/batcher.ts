import { OutageError, PendingCall, type AnyPendingCall, type Timeout } from "./pendingCall.ts";

export type BatcherOptions<Item, Response> = {
  /** Makes one round trip, and returns a response for each item, in order. */
  send: (items: Item[]) => Promise<Response[]>;
  /** Starts when an item is enqueued. */
  timeout: Timeout;
  maxQueueLength: number;
  /** The number of batches in flight at which the next one waits. */
  concurrency: number;
  maxBatchLength: number;
  maxBatchBytes: number;
};

export type BatchEntry<Item, Response, Result> = {
  item: Item;
  byteLength: number;
  signal?: AbortSignal;
  /** Called just before the item is sent. If it returns a result, the item is not sent. */
  getCachedResult?: () => Result | undefined;
  /** Called when the response arrives, before the next batch is sent. */
  parseResponse: (response: Response) => Result;
};

type PendingEntry<Item, Response> = {
  entry: BatchEntry<Item, Response, unknown>;
  call: AnyPendingCall;
  enqueuedAt: number;
};

const MAX_OVERLAPS_PER_TIMEOUT = 32;

/**
 * Sends items in arrival order. An idle batcher sends at once, and the items that arrive while it is at `concurrency`
 * share the next round trip. It exceeds `concurrency` only if waiting for a slow round trip would use up the timeout.
 */
export class Batcher<Item, Response> {
  readonly #options: BatcherOptions<Item, Response>;
  readonly #queue: PendingEntry<Item, Response>[] = [];
  /** Counts the batches in flight. It is replaced to stop counting slow ones. */
  #inFlight = { count: 0 };
  /** The durations of the last two round trips. Their minimum is the estimate, which ignores one outlier. */
  #roundTripsMs: [number, number] = [0, 0];
  #isFlushScheduled = false;
  #overlapTimer: ReturnType<typeof setTimeout> | undefined;

  constructor(options: BatcherOptions<Item, Response>) {
    this.#options = options;
  }

  /** Resolves to the parsed response. An item that times out or is aborted while it is queued is never sent. */
  enqueue<Result>(entry: BatchEntry<Item, Response, Result>): Promise<Result> {
    const { timeout, maxQueueLength } = this.#options;
    if (this.#queue.length >= maxQueueLength) {
      throw new OutageError(`the request was not sent: ${maxQueueLength} requests are already queued`);
    }
    const deadline = timeout.getDeadline();
    const call = new PendingCall<Result>(entry.signal, deadline);
    this.#queue.push({ entry, call, enqueuedAt: deadline.startedAt });
    if (!this.#isFlushScheduled) {
      this.#isFlushScheduled = true;
      // Lets the caller's synchronous code finish, so that calls made together share a batch.
      void Promise.resolve().then(() => this.#flushQueue());
    }
    return call.promise;
  }

  #flushQueue(): void {
    this.#isFlushScheduled = false;
    while (this.#queue.length > 0 && this.#inFlight.count < this.#options.concurrency) {
      clearTimeout(this.#overlapTimer);
      this.#overlapTimer = undefined;
      const batch = this.#takeBatch();
      if (batch.length > 0) void this.#sendBatch(batch);
    }
    if (this.#queue.length === 0) return;
    this.#overlapTimer ??= setTimeout(() => {
      this.#inFlight = { count: 0 };
      this.#flushQueue();
    }, this.#getMaxQueueDelay());
  }

  /** Returns a quarter of the time that the last round trip left unused. Before the first, assumes that none is. */
  #getMaxQueueDelay(): number {
    const timeout = this.#options.timeout.ms;
    return Math.max(timeout / MAX_OVERLAPS_PER_TIMEOUT, (timeout - (this.#roundTripsMs[1] || timeout)) / 4);
  }

  #takeBatch(): PendingEntry<Item, Response>[] {
    const { maxBatchLength, maxBatchBytes } = this.#options;
    const now = performance.now();
    const batch = [];
    let [byteLength, takenCount] = [0, 0];
    for (const pending of this.#queue) {
      byteLength += pending.entry.byteLength;
      if (batch.length === maxBatchLength || (batch.length > 0 && byteLength > maxBatchBytes)) break;
      takenCount++;
      if (!pending.call.isSettled) this.#settleWithoutSending(pending, now - pending.enqueuedAt);
      if (pending.call.isSettled) byteLength -= pending.entry.byteLength;
      else batch.push(pending);
    }
    this.#queue.splice(0, takenCount);
    return batch;
  }

  /** Sheds load: under overload the oldest items would all be charged, and then time out in flight. */
  #settleWithoutSending({ entry, call }: PendingEntry<Item, Response>, queuedMs: number): void {
    const timeout = this.#options.timeout.ms;
    const roundTripMs = Math.min(...this.#roundTripsMs);
    try {
      const result = entry.getCachedResult?.();
      if (result !== undefined) return call.resolve(result);
      if (queuedMs <= Math.max(timeout / 10, timeout - 1.25 * roundTripMs)) return;
      throw new OutageError(
        `the request was not sent: it was queued for ${Math.round(queuedMs)} ms, and the estimated round trip of ` +
          `${Math.round(roundTripMs)} ms would exceed timeout (${timeout} ms)`,
      );
    } catch (error) {
      call.reject(error);
    }
  }

  /** Never rejects. */
  async #sendBatch(batch: PendingEntry<Item, Response>[]): Promise<void> {
    const sentAt = performance.now();
    const inFlight = this.#inFlight;
    inFlight.count++;
    try {
      const responses = await this.#options.send(batch.map(({ entry }) => entry.item));
      this.#roundTripsMs = [this.#roundTripsMs[1], performance.now() - sentAt];
      batch.forEach((pending, index) => settleWithResponse(pending, responses[index]!));
    } catch (error) {
      for (const { call } of batch) call.reject(error);
    }
    inFlight.count--;
    this.#flushQueue();
  }
}

function settleWithResponse<Item, Response>({ entry, call }: PendingEntry<Item, Response>, response: Response): void {
  try {
    call.resolve(entry.parseResponse(response));
  } catch (error) {
    call.reject(error);
  }
}
