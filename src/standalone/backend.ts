// The interfaces between a limiter's public API and the backend that decides its requests.
import type { Counter, CounterKey } from "../core/counter.ts";
import type { Decision } from "../core/decision.ts";
import type { LimitOptions, ParsedLimit } from "../core/limit.ts";
import type { Policy } from "../core/policy.ts";
import type { Matcher } from "../core/rules/match.ts";
import type { RequestContext, Rule } from "../core/rules/rule.ts";
import type { Clock, LoggerLike, RateLimitResult } from "./types.ts";

/** A parsed limit, and the options that it was parsed from, which `ConvexStorage` sends to the deployment. */
export type ConfiguredLimit = ParsedLimit & { options: LimitOptions };

/** The validated options of one limiter. */
export type LimiterConfig = {
  base: ConfiguredLimit;
  ruleset?: { rules: Rule[]; matches: Matcher };
  multipliers?: ReadonlyMap<string, number>;
  /** The fraction of each limit that this process may allow. */
  share?: number;
  clock?: Clock;
  logger?: LoggerLike;
};

/** One validated request. */
export type CheckRequest = {
  context: RequestContext;
  cost: number;
  /** Replaces `base.limit`. */
  limit?: number;
  /** Requests a decision with a `refund` function. */
  refundable?: boolean;
  signal?: AbortSignal;
};

export type BackendDecision = Decision & {
  /** The shared store was unavailable, and `onOutage` decided. */
  degraded?: boolean;
  /** Refunds the charge, unless its counter has since been reset or evicted. Call it at most once. */
  refund?: () => void | Promise<void>;
  /** Closes a refundable charge that stays, where that frees storage. Call it instead of `refund`. */
  settle?: () => Promise<void>;
};

export type CounterRecord = { counter: Counter; policy: Pick<Policy, "algorithm" | "limit" | "window"> };

export interface Backend {
  /** Is synchronous only for counters in memory. */
  check(request: CheckRequest): BackendDecision | Promise<BackendDecision>;
  /** The fast path: `check` and `toRateLimitResult` in one step. Undefined means that the caller must use `check`. */
  checkSync?(context: RequestContext, cost: number): MutableResult | undefined;
  /** Deletes the counters that a context consumes from, or for a key those of every rule of this limiter. */
  reset(target: RequestContext | string, signal?: AbortSignal): Promise<void>;
  /** Returns the counter that a context consumes from, or for a key the one that no rule matches. */
  read(target: RequestContext | string, signal?: AbortSignal): Promise<CounterRecord | undefined>;
}

export const openBackend = Symbol("openBackend");

/** A storage that supplies its own backend, as `ConvexStorage` does. */
export type BackendProvider = { [openBackend](config: LimiterConfig): Backend };

/** `id` encodes the policy's name, rule, algorithm and window. It is part of the stored key format. */
export type IdentifiedPolicy = Policy & { id: string };

/** Stores counters for a backend that decides in this process. */
export interface CounterStore {
  /** Stages 3 to 5: atomically loads the counter, calls `decide`, and saves the counter if it changed. */
  update(policy: IdentifiedPolicy, request: CheckRequest): BackendDecision | Promise<BackendDecision>;
  /** `update` and `toRateLimitResult` in one step, for counters in memory. */
  checkSync?(policy: IdentifiedPolicy, key: string, tenantId: string | undefined, cost: number): MutableResult;
  /** Returns a copy of the counter, which may have expired. */
  read(policy: IdentifiedPolicy, counterKey: CounterKey, signal?: AbortSignal): Promise<Counter | undefined>;
  delete(policy: IdentifiedPolicy, counterKey: CounterKey, signal?: AbortSignal): void | Promise<void>;
}

export type MutableResult = { -readonly [Field in keyof RateLimitResult]: RateLimitResult[Field] };

/** Stage 6, report. Copies field by field, because a rest pattern would take longer than the decision. */
export function toRateLimitResult(decision: BackendDecision): MutableResult {
  const { allowed, remaining, limit, resetAt, now } = decision;
  const result: MutableResult = { allowed, remaining, limit, resetIn: Math.max(0, resetAt - now) };
  if (decision.reason !== undefined) result.reason = decision.reason;
  if (decision.retryAfter !== undefined) result.retryAfter = decision.retryAfter;
  if (decision.lockedUntil !== undefined) result.lockedUntil = decision.lockedUntil;
  if (decision.delay !== undefined) result.delay = decision.delay;
  if (decision.credits !== undefined) result.credits = decision.credits;
  if (decision.approximate) result.approximate = true;
  if (decision.bypassed) result.bypassed = true;
  if (decision.wouldRefuse) result.wouldRefuse = true;
  if (decision.degraded) result.degraded = true;
  return result;
}
