import { getAlgorithm } from "../../core/algorithms/index.ts";
import {
  clampTime,
  createCounter,
  createReceipt,
  getCounterExpiry,
  getLockExpiry,
  getUsage,
  refundCharge,
  type Counter,
  type CounterKey,
} from "../../core/counter.ts";
import { decide, type Decision } from "../../core/decision.ts";
import { createValueError } from "../../core/errors.ts";
import { createPolicy } from "../../core/policy.ts";
import { validateInteger, validateKnownFields } from "../../core/validation.ts";
import {
  toRateLimitResult,
  type BackendDecision,
  type CheckRequest,
  type CounterStore,
  type IdentifiedPolicy,
  type MutableResult,
} from "../backend.ts";
import type { MonotonicClock } from "../clock.ts";
import { readClock, validateClock } from "../options.ts";
import type { CallOptions, Clock, RateLimitState, RateLimitStorage } from "../types.ts";
import { ExpiringMap, type Namespace } from "./expiringMap.ts";

export type MemoryStorageOptions = {
  /** The maximum number of counters. 1,000,000 by default. */
  maxSize?: number;
  /** The expected requests per second, which sets how often expired counters are deleted. Measured by default. */
  qps?: number;
  /** The clock for the `ttl` of `set`, and for any limiter on this storage that has no `clock` of its own. */
  clock?: Clock;
};

type ExpiringState = { state: RateLimitState; storedAt: number; ttl: number };

const MAX_SIZE = 100_000_000;

/**
 * Stores counters in this process. When it is full, it evicts expired counters and then those with the lowest usage.
 * It never evicts one that is locked or out of quota: if there are no others, a new key gets `RATE_STORAGE_ERROR`.
 */
export class MemoryStorage implements RateLimitStorage {
  readonly #map: ExpiringMap;
  readonly #clock: Clock | undefined;
  readonly #namespace: Namespace<ExpiringState>;

  /** @throws {RateLimiterError} `RATE_INVALID_CONFIG` if an option is invalid or unknown. */
  constructor(options: MemoryStorageOptions = {}) {
    validateKnownFields("options", options, ["maxSize", "qps", "clock"]);
    const { maxSize, qps, clock } = options;
    if (maxSize !== undefined) validateInteger("maxSize", maxSize, 1, MAX_SIZE);
    if (qps !== undefined && !(Number.isFinite(qps) && qps >= 0)) {
      throw createValueError("qps", "must be a finite number, 0 or more", qps);
    }
    validateClock(clock);
    this.#map = new ExpiringMap(maxSize, qps);
    this.#clock = clock;
    this.#namespace = {
      id: "",
      seed: this.#map.hashId(""),
      readTime: () => readClock(this.#clock ?? this.#map.clock),
      getExpiry: ({ storedAt, ttl }) => storedAt + ttl,
      getEvictionRank: ({ state, storedAt }, now) => getStateRank(state, now - storedAt),
    };
  }

  /**
   * Returns the clock of a `MemoryStorage`, and its map unless direct access would skip a method that was overridden.
   * @internal
   */
  static getInternals(storage: RateLimitStorage): { map?: ExpiringMap; clock?: Clock } {
    if (!(#map in storage)) return {};
    const methods = ["get", "set", "delete"] as const;
    const isOverridden = "update" in storage || methods.some((name) => storage[name] !== MemoryStorage.prototype[name]);
    return { map: isOverridden ? undefined : storage.#map, clock: storage.#clock };
  }

  /** The number of counters, including expired ones that have not been deleted yet. */
  get size(): number {
    return this.#map.size;
  }

  async get(key: string, options?: CallOptions): Promise<RateLimitState | null> {
    options?.signal?.throwIfAborted();
    const stored = this.#map.find(this.#namespace, key)?.value;
    return stored && this.#namespace.readTime() < this.#namespace.getExpiry(stored) ? stored.state : null;
  }

  async set(key: string, state: RateLimitState, ttl: number, options?: CallOptions): Promise<void> {
    options?.signal?.throwIfAborted();
    if (!(typeof ttl === "number" && ttl >= 0)) throw createValueError("ttl", "must be a number of ms, 0 or more", ttl);
    const stored = { state, storedAt: this.#namespace.readTime(), ttl };
    const entry = this.#map.find(this.#namespace, key);
    if (entry) entry.value = stored;
    else this.#map.add(this.#namespace, { key }, stored);
  }

  async delete(key: string, options?: CallOptions): Promise<void> {
    options?.signal?.throwIfAborted();
    this.#map.delete(this.#namespace, { key });
  }

  /** Deletes every counter, those of limiters included. */
  async clear(options?: CallOptions): Promise<void> {
    options?.signal?.throwIfAborted();
    this.#map.clear();
  }
}

/** A stored state has no capacity, so it is out of quota if it was `exhausted` and its usage has not fallen since. */
function getStateRank({ algorithm, config, state: counter, exhausted }: RateLimitState, ageMs: number): number {
  const policy = createPolicy({ algorithm, limit: config.limit, window: Number(config.window), stepped: true });
  const now = counter.at + ageMs;
  const usage = getUsage(counter, policy, now);
  const isExhausted = usage > 0 && usage === getUsage(counter, policy, counter.at);
  return exhausted && (isExhausted || getLockExpiry(counter, now) > 0) ? Infinity : usage / policy.limit;
}

/** For a counter that refused a cost above 1: that cost. It is out of quota while `remaining` is below it. */
const refusedCosts = new WeakMap<Counter, number>();

/** The counters whose latest request had `policy`. */
class CounterNamespace implements Namespace<Counter> {
  readonly id: string;
  readonly seed: number;
  readonly policy: IdentifiedPolicy;
  /** The algorithm alone decides: `policy` has no lockout, `maxWait`, shadow mode or block. */
  readonly isPlain: boolean;
  /** Absent if the user supplied a clock, or if the window follows the calendar and therefore the system clock. */
  readonly monotonicClock: MonotonicClock | undefined;
  readonly #clock: Clock | undefined;

  constructor(map: ExpiringMap, policy: IdentifiedPolicy, clock: Clock | undefined) {
    this.id = policy.id;
    this.seed = map.hashId(policy.id);
    this.policy = policy;
    this.isPlain = !(policy.lockout || policy.maxWait !== undefined || policy.shadow || policy.blockedUntil);
    this.monotonicClock = clock || policy.calendar ? undefined : map.clock;
    this.#clock = clock;
  }

  readTime(): number {
    return this.monotonicClock === undefined ? readClock(this.#clock) : this.monotonicClock.now();
  }

  getExpiry(counter: Counter): number {
    return getCounterExpiry(counter, this.policy);
  }

  getEvictionRank(counter: Counter, now: number): number {
    const { capacity, shadow } = this.policy;
    const usage = getUsage(counter, this.policy, now);
    const isExhausted = usage > 0 && usage + (refusedCosts.get(counter) ?? 1) > capacity;
    return !shadow && (isExhausted || getLockExpiry(counter, now) > 0) ? Infinity : usage / capacity;
  }
}

/** Stores counters in an `ExpiringMap`, and modifies them in place. */
export class MemoryCounterStore implements CounterStore {
  readonly #map: ExpiringMap;
  readonly #clock: Clock | undefined;
  readonly #namespaces = new WeakMap<IdentifiedPolicy, CounterNamespace>();
  readonly #onOperation: ((operation: "get" | "set") => void) | undefined;
  #recentNamespace: CounterNamespace | undefined;

  constructor(map: ExpiringMap, clock: Clock | undefined, onOperation?: (operation: "get" | "set") => void) {
    this.#onOperation = onOperation;
    this.#map = map;
    this.#clock = clock;
  }

  update(policy: IdentifiedPolicy, { context, cost, refundable }: CheckRequest): BackendDecision {
    const namespace = this.#getNamespace(policy);
    const entry = this.#map.find(namespace, context.key, context.tenantId);
    const now = namespace.readTime();
    const counter = entry === undefined ? createCounter(policy, now) : entry.value;
    const decision: BackendDecision = decide(counter, policy, now, cost);
    if (entry === undefined) {
      if (decision.consumed > 0) this.#map.add(namespace, context, counter);
    } else if (entry.namespace !== namespace) entry.namespace = namespace;
    this.#onOperation?.("get");
    if (decision.consumed > 0) {
      this.#onOperation?.("set");
      if (refundable) decision.refund = createRefund(counter, policy, cost);
    } else if (cost > 1 && decision.reason === "limit") refusedCosts.set(counter, cost);
    if (namespace.monotonicClock?.offset) subtractOffset(decision, namespace.monotonicClock.offset);
    return decision;
  }

  /** `policy` must not be a bypass. */
  checkSync(policy: IdentifiedPolicy, key: string, tenantId: string | undefined, cost: number): MutableResult {
    const namespace = this.#getNamespace(policy);
    const entry = namespace.isPlain ? this.#map.find(namespace, key, tenantId) : undefined;
    const result = entry?.namespace === namespace && decidePlain(entry.value, policy, namespace.readTime(), cost);
    return result || this.#updateAndReport(policy, key, tenantId, cost);
  }

  #updateAndReport(policy: IdentifiedPolicy, key: string, tenantId: string | undefined, cost: number): MutableResult {
    return toRateLimitResult(this.update(policy, { context: { key, tenantId }, cost }));
  }

  async read(policy: IdentifiedPolicy, { key, tenantId }: CounterKey): Promise<Counter | undefined> {
    this.#onOperation?.("get");
    const namespace = this.#getNamespace(policy);
    const counter = this.#map.find(namespace, key, tenantId)?.value;
    return counter && namespace.readTime() < namespace.getExpiry(counter) ? structuredClone(counter) : undefined;
  }

  delete(policy: IdentifiedPolicy, counterKey: CounterKey): void {
    this.#map.delete(this.#getNamespace(policy), counterKey);
  }

  #getNamespace(policy: IdentifiedPolicy): CounterNamespace {
    return this.#recentNamespace?.policy === policy ? this.#recentNamespace : this.#loadNamespace(policy);
  }

  #loadNamespace(policy: IdentifiedPolicy): CounterNamespace {
    this.#recentNamespace = this.#namespaces.get(policy);
    if (this.#recentNamespace) return this.#recentNamespace;
    this.#recentNamespace = new CounterNamespace(this.#map, policy, this.#clock);
    this.#namespaces.set(policy, this.#recentNamespace);
    return this.#recentNamespace;
  }
}

/**
 * Equivalent to `toRateLimitResult(decide(...))` for a plain policy, without the intermediate `Decision`.
 * Returns undefined, and changes nothing, for a counter with a lock, a cost of 0, or the refusal of a cost above 1.
 */
function decidePlain(counter: Counter, policy: IdentifiedPolicy, now: number, cost: number): MutableResult | undefined {
  const algorithm = getAlgorithm(policy);
  const { limit, capacity } = policy;
  const time = clampTime(counter, now);
  const remaining = capacity - algorithm.getUsage(counter, policy, time) - cost;
  if (counter.lock !== undefined || cost === 0 || (remaining < 0 && cost > 1)) return undefined;
  if (remaining >= 0) algorithm.consume(counter, policy, time, cost);
  const resetIn = algorithm.getResetTime(counter, policy) - now;
  if (remaining >= 0) return { allowed: true, remaining, limit, resetIn };
  const retryAfter = algorithm.getTimeAtUsage(counter, policy, capacity - 1) - now;
  return { allowed: false, remaining: 0, limit, resetIn, reason: "limit", retryAfter };
}

/** The refund modifies this `counter` object, so after a reset or an eviction it cannot affect the key's new one. */
function createRefund(counter: Counter, policy: IdentifiedPolicy, cost: number): () => void {
  const receipt = createReceipt(counter, policy);
  return () => void refundCharge(counter, policy, cost, receipt);
}

/** Converts the timestamps of `decision` from a `MonotonicClock` to the system clock. */
function subtractOffset(decision: Decision, offset: number): void {
  decision.now -= offset;
  decision.resetAt -= offset;
  if (decision.nextUnitAt !== undefined) decision.nextUnitAt -= offset;
  if (decision.lockedUntil !== undefined) decision.lockedUntil -= offset;
}
