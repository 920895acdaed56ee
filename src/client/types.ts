import type { FunctionReference, FunctionVisibility, GenericActionCtx, GenericDataModel } from "convex/server";
import type { Result } from "../core/decision.ts";
import type { LimitOptions } from "../core/limit.ts";
import type { MeteringOptions, PlanLimit, ThresholdEvent } from "../core/metering.ts";
import type { Context, Rule } from "../core/rules/rule.ts";

type AnyActionCtx = GenericActionCtx<GenericDataModel>;

/** The `ctx` of a query, a mutation or an action. */
export type RunQueryCtx = Pick<AnyActionCtx, "runQuery">;
/** The `ctx` of a mutation or an action. */
export type RunMutationCtx = Pick<AnyActionCtx, "runMutation">;
/** The `ctx` of an action. */
export type RunActionCtx = Pick<AnyActionCtx, "runMutation" | "runAction">;

type ThresholdFunction = FunctionReference<"mutation" | "action", FunctionVisibility, ThresholdEvent>;

/** One of a limiter's named limits. */
export type LimitConfig = Omit<LimitOptions, "name"> &
  MeteringOptions<ThresholdFunction> & {
    /** Change the limit for the requests that meet their conditions. */
    rules?: readonly Rule[];
  };

export type LimiterOptions<Name extends string = string, Plan extends string = string> = {
  /** For each plan, the `limit` and `capacity` that it sets, by limit name. `setTenant` assigns a tenant's plan. */
  plans?: Record<Plan, Partial<Record<NoInfer<Name>, PlanLimit>>>;
  /** Scales every limit, by tenant id. A tenant's stored multiplier takes precedence. */
  tenantMultipliers?: Record<string, number>;
};

/** Identifies the counter of a request. Every field must come from the server. */
export type CounterArgs = {
  /** Who is being limited. Compared exactly. */
  key: string;
  /** The customer that the key belongs to, whose stored settings apply. */
  tenantId?: string;
  /** What the conditions of rules can test. */
  context?: Context;
  /** Replaces the declared limit and the plan's. */
  limit?: number;
  /** Replaces the declared window. Each window has its own counter. */
  window?: LimitOptions["window"];
};

export type CheckArgs<Hold extends boolean = boolean> = CounterArgs & {
  /** The number of units to consume. 1 by default. */
  cost?: number;
  /** Consumes `cost` as an estimate, to be corrected by `settle`. */
  hold?: Hold;
  /** Replaces the declared `maxWait`. 0 disables waiting. */
  maxWait?: LimitOptions["maxWait"];
};

/** One request of a batch: the arguments of `check`, and the name of its limit. */
export type NamedCheckArgs<Name extends string> = CheckArgs & { name: Name };

/** For the methods that run the work at once, and therefore cannot apply a `delay`. */
export type ImmediateCheckArgs = Omit<CheckArgs, "hold" | "maxWait">;

/** An allowed result, which has a `holdId` if the request had `hold: true`. */
export type Allowed<Hold extends boolean = false> = Result & { allowed: true } & (Hold extends true
    ? { holdId: string }
    : unknown);
/** The result of a refused request, which consumed nothing. */
export type Refused = Result & { allowed: false };

/** The result of `checkAll`: one for each request, and on a refusal the longest `retryAfter`. */
export type BatchResult = { allowed: boolean; results: Result[]; retryAfter?: number };

/** The result of an allowed batch, in which each request with `hold: true` has a `holdId`. */
export type AllowedBatch<Batch extends readonly unknown[]> = {
  allowed: true;
  results: { -readonly [Index in keyof Batch]: Allowed<Batch[Index] extends { hold: true } ? true : false> };
  retryAfter?: undefined;
};

/** Each field of `Fields` as a value, or as a function that computes it for each call. */
export type Computed<Fields, Args extends unknown[]> = {
  [Field in keyof Fields]: Fields[Field] | ((...args: Args) => Fields[Field] | Promise<Fields[Field]>);
};
