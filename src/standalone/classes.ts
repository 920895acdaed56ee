// Synchronous limiters with one algorithm each, and no rules, events or telemetry.
import { applyRefill, tokenBucket, type TokenBucketState } from "../core/algorithms/tokenBucket.ts";
import { toSimplestFraction } from "../core/arithmetic.ts";
import { decide, getStatus } from "../core/decision.ts";
import { MAX_DURATION_MS, parseDuration, type Duration } from "../core/duration.ts";
import { createValueError } from "../core/errors.ts";
import type { AlgorithmName } from "../core/limit.ts";
import { createPolicy, type Policy } from "../core/policy.ts";
import {
  MAX_LIMIT,
  validateCost,
  validateInteger,
  validateKey,
  validateKnownFields,
  validateLimit,
} from "../core/validation.ts";
import { toRateLimitResult, type IdentifiedPolicy } from "./backend.ts";
import { MonotonicClock } from "./clock.ts";
import { readClock, validateClock } from "./options.ts";
import { withPolicyId } from "./policyCache.ts";
import { ExpiringMap } from "./storage/expiringMap.ts";
import { MemoryCounterStore } from "./storage/memoryStorage.ts";
import type { Clock, RateLimitResult } from "./types.ts";

export type TokenBucketOptions = {
  /** The maximum number of tokens. */
  capacity: number;
  /** Tokens per ms, read as the simplest fraction that rounds to it: `7 / 3_600_000` is exactly 7 per hour. */
  refillRate: number;
  /** `capacity` by default. */
  initialTokens?: number;
  /** The system clock by default. */
  clock?: Clock;
};

/** One token bucket with continuous refill. For a bucket per key, use `createRateLimiter`. */
export class TokenBucket {
  /** The maximum number of tokens. */
  readonly capacity: number;
  readonly #policy: Policy;
  readonly #clock: Clock;
  readonly #state: TokenBucketState;

  /** @throws {RateLimiterError} `RATE_INVALID_CONFIG` if an option is invalid or unknown. */
  constructor(options: TokenBucketOptions) {
    validateKnownFields("options", options, ["capacity", "refillRate", "initialTokens", "clock"]);
    const { capacity, refillRate, initialTokens = capacity, clock = new MonotonicClock() } = options;
    this.capacity = validateLimit("capacity", capacity);
    if (!(typeof refillRate === "number" && refillRate >= 1 / MAX_DURATION_MS && refillRate <= MAX_LIMIT)) {
      throw createValueError("refillRate", `must be tokens per ms, from 1 per 400 days to ${MAX_LIMIT}`, refillRate);
    }
    validateInteger("initialTokens", initialTokens, 0, capacity);
    validateClock(clock);
    // The terms of the fraction can exceed the maximum `limit` and `window`. The arithmetic is still exact.
    const [limit, window] = toSimplestFraction(refillRate);
    this.#policy = createPolicy({ algorithm: "token-bucket", limit, capacity, window });
    this.#clock = clock;
    this.#state = tokenBucket.createState(this.#policy, readClock(clock));
    this.#state.used = capacity - initialTokens;
  }

  /** The number of tokens in the bucket now, rounded down. */
  get available(): number {
    return getStatus(this.#state, this.#policy, readClock(this.#clock)).remaining;
  }

  /**
   * Consumes tokens if the bucket has enough.
   * @param tokens An integer, 1 by default.
   * @returns The result, whose `limit` is the capacity.
   * @throws {RateLimiterError} `RATE_INVALID_CONFIG` if `tokens` is invalid.
   */
  consume(tokens?: number): RateLimitResult {
    const result = toRateLimitResult(decide(this.#state, this.#policy, readClock(this.#clock), validateCost(tokens)));
    result.limit = this.capacity;
    return result;
  }

  /**
   * Adds tokens, up to the capacity.
   * @param tokens An integer. By default the bucket is filled.
   * @throws {RateLimiterError} `RATE_INVALID_CONFIG` if `tokens` is invalid.
   */
  refill(tokens: number = this.capacity): void {
    validateInteger("tokens", tokens, 0, Number.MAX_SAFE_INTEGER);
    applyRefill(this.#state, this.#policy, readClock(this.#clock));
    this.#state.used = Math.max(0, this.#state.used - tokens);
  }
}

export type WindowOptions = {
  /** The number of units that each key may consume in a window. */
  limit: number;
  /** The length of the window: ms, or a duration such as `"15m"`. */
  windowMs: Duration;
  /** The system clock by default. */
  clock?: Clock;
};

/** A counter per key, with the size limit and eviction of a default `MemoryStorage`. */
class KeyedWindow {
  readonly #policy: IdentifiedPolicy;
  readonly #store: MemoryCounterStore;

  constructor(options: WindowOptions, algorithm: AlgorithmName) {
    validateKnownFields("options", options, ["limit", "windowMs", "clock"]);
    validateClock(options.clock);
    const limit = validateLimit("limit", options.limit);
    const window = parseDuration("windowMs", options.windowMs);
    this.#policy = withPolicyId(createPolicy({ algorithm, limit, window }));
    this.#store = new MemoryCounterStore(new ExpiringMap(), options.clock);
  }

  /**
   * Consumes units if they are within the limit.
   * @param key Identifies the client.
   * @param cost An integer, 1 by default.
   * @returns The result. A refusal has `allowed: false`; it is not an error.
   * @throws {RateLimiterError} If `key` or `cost` is invalid, or memory is full of keys that are out of quota.
   */
  check(key: string, cost?: number): RateLimitResult {
    return this.#store.checkSync(this.#policy, validateKey(key), undefined, validateCost(cost));
  }

  /**
   * Deletes the counter of `key`.
   * @throws {RateLimiterError} If `key` is invalid.
   */
  reset(key: string): void {
    this.#store.delete(this.#policy, { key: validateKey(key) });
  }
}

/** Allows each key `limit` units in a window that starts at its first request. */
export class FixedWindow extends KeyedWindow {
  /** @throws {RateLimiterError} `RATE_INVALID_CONFIG` if an option is invalid or unknown. */
  constructor(options: WindowOptions) {
    super(options, "fixed-window");
  }
}

/** Allows each key `limit` units in any interval of `windowMs`. */
export class SlidingWindow extends KeyedWindow {
  /** @throws {RateLimiterError} `RATE_INVALID_CONFIG` if an option is invalid or unknown. */
  constructor(options: WindowOptions) {
    super(options, "sliding-window");
  }
}
