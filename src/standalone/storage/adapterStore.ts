// Counters in a key-value store: a user's adapter, or Redis.
import type { CumulativeLog } from "../../core/algorithms/cumulativeLog.ts";
import type { FixedWindowState } from "../../core/algorithms/fixedWindow.ts";
import { compactHits, type SlidingWindowState } from "../../core/algorithms/slidingWindow.ts";
import type { TokenBucketState } from "../../core/algorithms/tokenBucket.ts";
import {
  clampTime,
  createCounter,
  createReceipt,
  getCounterExpiry,
  refundCharge,
  type Counter,
  type CounterKey,
} from "../../core/counter.ts";
import { decide, getStatus } from "../../core/decision.ts";
import { RateLimiterError } from "../../core/errors.ts";
import type { AlgorithmName } from "../../core/limit.ts";
import type { Policy } from "../../core/policy.ts";
import { isRecord } from "../../core/validation.ts";
import type { BackendDecision, CheckRequest, CounterRecord, CounterStore, IdentifiedPolicy } from "../backend.ts";
import { readClock } from "../options.ts";
import { recordStorageOperation } from "../telemetry.ts";
import type { CallOptions, Clock, RateLimitState, RateLimitStorage } from "../types.ts";
import { copyString } from "./hashTable.ts";
import {
  OutageError,
  PendingCall,
  retryRefund,
  type AnyPendingCall,
  type Deadline,
  type Timeout,
} from "./pendingCall.ts";

export type StoredState = RateLimitState & {
  /** A random id, assigned at the first refundable charge. A reset or an eviction removes it, which voids refunds. */
  generation?: string;
};

/** Returns the state to write in place of `stored`, if any. It is called again after each conflict. */
export type StateChange = (stored: unknown) => { state: StoredState; ttl: number } | undefined;

/** A store with an atomic read-modify-write. An adapter that has `update` is one. */
export interface AtomicStorage {
  get(key: string, options: CallOptions): Promise<unknown>;
  update(key: string, change: StateChange, options: CallOptions): Promise<void>;
  delete(key: string, options: CallOptions): Promise<void>;
}

type Adapter = RateLimitStorage | AtomicStorage;

/** A private copy of a stored state, which the mutations of one batch modify in order. */
type Draft = {
  counter: Counter;
  generation: string | undefined;
  /** The policy and time of the last mutation that changed `counter`. */
  lastWrite?: { policy: Policy; now: number };
};

type Mutation = {
  call: AnyPendingCall;
  policy: Policy;
  clock: Clock | undefined;
  apply(draft: Draft, now: number): unknown;
};

/** A read or a delete, which runs alone. */
type Command = { call: AnyPendingCall; run(storageKey: string, options: CallOptions): Promise<unknown> };

type Operation = Mutation | Command;

/** The operations that wait for one storage key. */
type Queue = CounterKey & { policyId: string; operations: Operation[]; isActive: boolean };

/** The queue of each busy storage key. Limiters that share a storage share its queues. */
const queuesByStorage = new WeakMap<Adapter, Map<string, Queue>>();

/** Bounds memory while a storage is stalled. */
export const MAX_QUEUE_LENGTH = 100_000;

/**
 * Runs one operation at a time on each key, which makes `get` and `set` atomic within this process. The checks and
 * refunds that queue up meanwhile share the next read and write.
 */
export class AdapterStore implements CounterStore {
  readonly #storage: Adapter;
  readonly #queues: Map<string, Queue>;
  /** The queue of the last operation. On a hot key it saves building the storage key. */
  #lastQueue: Queue | undefined;
  readonly #clock: Clock | undefined;
  readonly #timeout: Timeout | undefined;

  constructor(storage: Adapter, clock: Clock | undefined, timeout?: Timeout) {
    this.#storage = storage;
    this.#queues = queuesByStorage.getOrInsertComputed(storage, () => new Map());
    this.#clock = clock;
    this.#timeout = timeout;
  }

  update(policy: IdentifiedPolicy, request: CheckRequest & { deadline?: Deadline }): Promise<BackendDecision> {
    const { context, cost, refundable, signal } = request;
    // A check with a shadow rule makes two updates, which must share one deadline.
    if (this.#timeout) request.deadline ??= this.#timeout.getDeadline();
    const call = new PendingCall<BackendDecision>(signal, request.deadline);
    return this.#enqueueMutation(policy, context, call, (draft, now) => {
      const decision: BackendDecision = decide(draft.counter, policy, now, cost);
      if (decision.consumed === 0) return decision;
      draft.lastWrite = { policy, now };
      if (refundable) {
        const generation = (draft.generation ??= crypto.randomUUID());
        const receipt = createReceipt(draft.counter, policy);
        const counterKey = { tenantId: context.tenantId, key: context.key };
        decision.refund = () => this.#refund(policy, counterKey, cost, receipt, generation);
      }
      return decision;
    });
  }

  read(policy: IdentifiedPolicy, counterKey: CounterKey, signal?: AbortSignal): Promise<Counter | undefined> {
    return this.#enqueueCommand(policy, counterKey, signal, async (storageKey, options) => {
      const stored = await this.#storage.get(storageKey, options);
      recordStorageOperation("get");
      return parseStoredState(stored, policy)?.counter;
    });
  }

  delete(policy: IdentifiedPolicy, counterKey: CounterKey, signal?: AbortSignal): Promise<void> {
    return this.#enqueueCommand(policy, counterKey, signal, (storageKey, options) =>
      this.#storage.delete(storageKey, options),
    );
  }

  #refund(
    policy: IdentifiedPolicy,
    counterKey: CounterKey,
    cost: number,
    receipt: number,
    generation: string,
  ): Promise<void> {
    // A write that failed may have been committed, and refunding twice would allow more than the limit.
    let isWriteAttempted = false;
    const applyRefund = (draft: Draft, now: number): void => {
      if (draft.generation !== generation || !refundCharge(draft.counter, policy, cost, receipt)) return;
      draft.lastWrite = { policy, now };
      isWriteAttempted = true;
    };
    return retryRefund(
      () =>
        this.#enqueueMutation(
          policy,
          counterKey,
          new PendingCall(undefined, this.#timeout?.getDeadline()),
          applyRefund,
        ),
      () => !isWriteAttempted,
    );
  }

  #enqueueMutation<T>(
    policy: IdentifiedPolicy,
    counterKey: CounterKey,
    call: PendingCall<T>,
    apply: (draft: Draft, now: number) => T,
  ): Promise<T> {
    this.#enqueueOperation(policy, counterKey, { call, policy, clock: this.#clock, apply });
    return call.promise;
  }

  #enqueueCommand<T>(
    policy: IdentifiedPolicy,
    counterKey: CounterKey,
    signal: AbortSignal | undefined,
    run: (storageKey: string, options: CallOptions) => Promise<T>,
  ): Promise<T> {
    const call = new PendingCall<T>(signal, this.#timeout?.getDeadline());
    this.#enqueueOperation(policy, counterKey, { call, run });
    return call.promise;
  }

  #enqueueOperation(policy: IdentifiedPolicy, counterKey: CounterKey, operation: Operation): void {
    const { operations } = this.#getQueue(policy.id, counterKey);
    if (operations.length < MAX_QUEUE_LENGTH) operations.push(operation);
    else operation.call.reject(new OutageError(`${MAX_QUEUE_LENGTH} calls are already queued for this key`));
  }

  #getQueue(policyId: string, { tenantId, key }: CounterKey): Queue {
    let queue = this.#lastQueue;
    if (queue?.isActive && queue.key === key && queue.tenantId === tenantId && queue.policyId === policyId)
      return queue;
    const storageKey = policyId + JSON.stringify([tenantId, key]);
    queue = this.#queues.get(storageKey);
    if (!queue) {
      queue = { policyId, tenantId, key, operations: [], isActive: true };
      this.#queues.set(storageKey, queue);
      void this.#drainQueue(storageKey, queue);
    }
    return (this.#lastQueue = queue);
  }

  async #drainQueue(storageKey: string, queue: Queue): Promise<void> {
    // Lets the caller's synchronous code finish, so that calls made together share a write.
    await Promise.resolve();
    while (queue.operations.length > 0) {
      const batch = takeBatch(queue.operations);
      const [first] = batch;
      if (!first) continue;
      // One caller's abort must not cancel the write of the others.
      const options = { signal: batch.length === 1 ? first.call.signal : undefined };
      try {
        if ("run" in first) first.call.resolve(await first.run(storageKey, options));
        else await this.#runMutations(storageKey, queue.key, batch as Mutation[], options);
      } catch (cause) {
        const error =
          cause instanceof RateLimiterError ? cause : new OutageError("the storage adapter threw an error", { cause });
        for (const { call } of batch) call.reject(error);
      }
    }
    this.#queues.delete(storageKey);
    queue.isActive = false;
  }

  async #runMutations(storageKey: string, key: string, mutations: Mutation[], options: CallOptions): Promise<void> {
    // Mutations with one storage key have the same algorithm and window.
    const { policy } = mutations[0]!;
    let results: unknown[] | undefined;
    const change: StateChange = (stored) => {
      recordStorageOperation("get");
      let draft = parseStoredState(stored, policy);
      results = mutations.map((mutation) => {
        if (mutation.call.isSettled) return undefined;
        const now = readClock(mutation.clock);
        draft ??= { counter: createCounter(mutation.policy, now), generation: undefined };
        // A store may keep an expired state, whose charges must be as void as if it had been deleted.
        if (draft.generation && now >= getCounterExpiry(draft.counter, mutation.policy)) draft.generation = undefined;
        return mutation.apply(draft, now);
      });
      return draft && createWrite(key, draft);
    };

    const storage = this.#storage;
    if (storage.update) await storage.update(storageKey, change, options);
    else {
      const write = change(await storage.get(storageKey, options));
      if (write) await (storage as RateLimitStorage).set(storageKey, write.state, write.ttl, options);
    }
    if (!results) throw new RateLimiterError("RATE_STORAGE_ERROR", "storage.update() resolved without calling change");
    for (let index = 0; index < mutations.length; index++) mutations[index]!.call.resolve(results[index]);
  }
}

/** Removes the first command, or the mutations before it, from `queue`. Returns those that are not settled. */
function takeBatch(queue: Operation[]): Operation[] {
  const commandIndex = queue.findIndex((operation) => "run" in operation);
  return queue.splice(0, commandIndex === -1 ? queue.length : commandIndex || 1).filter(({ call }) => !call.isSettled);
}

function createWrite(key: string, { counter, generation, lastWrite }: Draft): ReturnType<StateChange> {
  if (!lastWrite) return undefined;
  const { policy, now } = lastWrite;
  recordStorageOperation("set");
  if ("hits" in counter) compactHits(counter, policy.window);
  const state: StoredState = toStoredState(copyString(key), { counter, policy });
  if (generation !== undefined) state.generation = generation;
  if (!policy.shadow && getStatus(counter, policy, now).remaining === 0) state.exhausted = true;
  return { state, ttl: Math.max(1, getCounterExpiry(counter, policy) - clampTime(counter, now)) };
}

/** Returns a counter in the form that adapters store and `getState` returns. */
export function toStoredState(key: string, { counter, policy }: CounterRecord): RateLimitState {
  const { algorithm, limit, window } = policy;
  return { key, algorithm, state: counter, config: { limit, window }, updatedAt: counter.at };
}

/** Validates and copies a stored state. A missing field would compare as NaN, and so never refuse. */
function parseStoredState(stored: unknown, policy: Policy): Draft | undefined {
  if (stored === null || stored === undefined) return undefined;
  if (isRecord(stored) && stored.algorithm === policy.algorithm && isCounter(stored.state, policy)) {
    return {
      counter: mapLogs(stored.state, (log) => log.slice()),
      generation: stored.generation as string | undefined,
    };
  }
  throw createCorruptStateError();
}

export function createCorruptStateError(): RateLimiterError {
  return new RateLimiterError(
    "RATE_STATE_CORRUPT",
    "the storage returned a value that is not a valid state for this limit; reset the key to discard it",
  );
}

/** Returns a shallow copy of `counter` in which `transform` has replaced each cumulative log. */
export function mapLogs(counter: Counter, transform: (log: CumulativeLog) => CumulativeLog): Counter {
  const copy: Counter & AnyAlgorithmState = { ...counter };
  if (copy.hits) copy.hits = transform(copy.hits);
  if (copy.lows) copy.lows = transform(copy.lows);
  return copy;
}

type AnyAlgorithmState = Partial<FixedWindowState & SlidingWindowState & TokenBucketState>;

const STATE_VALIDATORS: Record<AlgorithmName, (state: AnyAlgorithmState, policy: Policy) => boolean> = {
  "fixed-window": ({ used, endsAt }) => isIntegerFrom(0, used) && isIntegerFrom(0, endsAt),
  "sliding-window": ({ start, hits }) =>
    isCumulativeLog(hits) && isIntegerFrom(0, start) && start % 2 === 0 && start <= hits.length,
  "token-bucket": ({ used, part, rate, batch = 1, lows = [] }, { window }) =>
    isIntegerFrom(0, used) &&
    isIntegerFrom(0, part) &&
    part < window &&
    isIntegerFrom(1, rate) &&
    isIntegerFrom(1, batch) &&
    isCumulativeLog(lows),
};

function isCounter(state: unknown, policy: Policy): state is Counter {
  if (!isRecord(state) || !isIntegerFrom(0, state.at) || !STATE_VALIDATORS[policy.algorithm](state, policy)) {
    return false;
  }
  const { lock } = state;
  return lock === undefined || (isRecord(lock) && isIntegerFrom(0, lock.until) && isIntegerFrom(0, lock.count));
}

/** Times and prefix sums must both be nondecreasing. */
function isCumulativeLog(log: unknown): log is CumulativeLog {
  return (
    Array.isArray(log) &&
    log.length % 2 === 0 &&
    log.every((value, index) => isIntegerFrom(index < 2 ? 0 : log[index - 2], value))
  );
}

function isIntegerFrom(min: number, value: unknown): value is number {
  return Number.isInteger(value) && (value as number) >= min;
}
