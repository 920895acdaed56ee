import type { Counter } from "../core/counter.ts";
import type { Result } from "../core/decision.ts";
import type { AlgorithmName, LimitOptions } from "../core/limit.ts";
import type { Condition, RequestContext, Rule } from "../core/rules/rule.ts";

export type RateLimitAlgorithm = AlgorithmName;
export type RateLimitCondition = Condition;
export type RateLimitRule = Rule;
export type RateLimitContext = RequestContext;

/** A limit. */
export type RateLimitConfig = Omit<LimitOptions, "name"> & {
  /** The name of the limit, which separates its counters from others in the same storage. */
  id?: string;
  /** Free text that the limiter ignores. */
  description?: string;
};

/** A type for an application's own tenant records. The limiter does not accept it. */
export type TenantRateLimitConfig = RateLimitConfig & { tenantId: string; multiplier?: number };

/** The result of a check outside Convex. */
export type RateLimitResult = Readonly<
  Omit<Result, "resetAt" | "window" | "name" | "holdId" | "nextUnitAt"> & {
    /** The ms until the full quota is available again. */
    resetIn: number;
    /** The shared storage was unavailable, and its `onOutage` option decided. */
    degraded?: boolean;
    /** The metadata of the context that was checked. */
    metadata?: Record<string, unknown>;
  }
>;

/** One key's counter: plain JSON, which an adapter stores unchanged. */
export type RateLimitState = {
  key: string;
  algorithm: RateLimitAlgorithm;
  state: Counter;
  /** The limit that applied, after rules and multipliers. */
  config: RateLimitConfig;
  /** The epoch ms of the last write. */
  updatedAt: number;
  /** The last write left no quota, so a full storage should evict other keys first. */
  exhausted?: boolean;
};

export type CallOptions = {
  /** Rejects the call with its reason. A write that has already started is not undone. */
  signal?: AbortSignal;
};

/** A state to store, and the ms after which it may be deleted. */
export type StateWrite = { state: RateLimitState; ttl: number };

/** The interface of a custom storage adapter. */
export interface RateLimitStorage {
  /** Returns the state of `key`, or null if there is none. */
  get(key: string, options?: CallOptions): Promise<RateLimitState | null>;
  /** Stores `state` for at least `ttl` ms. */
  set(key: string, state: RateLimitState, ttl: number, options?: CallOptions): Promise<void>;
  /** Deletes the state of `key`, if there is one. */
  delete(key: string, options?: CallOptions): Promise<void>;
  /** Deletes every state. The limiter never calls it. */
  clear(options?: CallOptions): Promise<void>;
  /**
   * Makes the storage safe across processes. Reads the state, and atomically stores what `change` returns, if anything.
   * After a conflict it may read and call `change` again: the last call applies.
   */
  update?(
    key: string,
    change: (state: RateLimitState | null) => StateWrite | undefined,
    options?: CallOptions,
  ): Promise<void>;
}

/** `now` returns epoch ms, as `Date` does. */
export type Clock = { now(): number };

/** `next` returns a number in [0, 1), as `Math.random` does. */
export type Rng = { next(): number };

/** A structured logger such as pino. */
export type LoggerLike = Record<"debug" | "warn" | "error", (fields: object, message: string) => void>;

/** The payload of `rate:limit:exceeded`. */
export type RateLimitedPayload = { key: string; tenantId?: string; remaining: number; resetIn: number };
/** The payload of `rate:limit:reset`. */
export type RateLimitResetPayload = { key: string; tenantId?: string };

/** The payload of each event, for a typed event bus. */
export type RateLimiterEvents = {
  "rate:limit:exceeded": RateLimitedPayload;
  "rate:limit:reset": RateLimitResetPayload;
};

/** An event emitter such as Node's `EventEmitter`. */
export type EventBusLike = {
  emit(event: "rate:limit:exceeded", payload: RateLimitedPayload): unknown;
  emit(event: "rate:limit:reset", payload: RateLimitResetPayload): unknown;
};
