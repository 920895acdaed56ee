// Validators of arguments and results. Each is a function, so that a module can defer it: see `createLazyValidator`.
import { v, type GenericValidator, type Infer } from "convex/values";
import type { Result } from "../core/decision.ts";
import type { LimitOptions } from "../core/limit.ts";
import type { MeteringOptions } from "../core/metering.ts";

/**
 * Returns a validator that is built when first read. Convex reads a function's validators only when it is deployed,
 * but evaluates its module for every call, and building them would be a fifth of that time.
 */
export function createLazyValidator<Validator extends GenericValidator>(build: () => Validator): Validator {
  let validator: Validator | undefined;
  return new Proxy({} as Validator, { get: (_, property) => Reflect.get((validator ??= build()), property) });
}

/** The maximum number of requests or holds in one call. */
export const MAX_BATCH_SIZE = 64;

/** Bounds the stored rules of a batch, and its declared rules, as `validateSize` counts. Convex allows 16 MiB of each. */
export const MAX_BATCH_RULES_SIZE = 1_500_000;

export const vAlgorithm = () =>
  v.union(v.literal("fixed-window"), v.literal("sliding-window"), v.literal("token-bucket"));
export const vDuration = () => v.union(v.number(), v.string());
export const vEvery = () =>
  v.union(v.literal("hour"), v.literal("day"), v.literal("week"), v.literal("month"), v.literal("year"));
export const vShards = () => v.union(v.number(), v.literal("auto"));
const vReason = () => v.union(v.literal("limit"), v.literal("lockout"), v.literal("blocked"), v.literal("too-large"));

export const vWindow = () =>
  v.union(
    v.number(),
    v.string(),
    v.object({
      every: vEvery(),
      timeZone: v.optional(v.string()),
      anchor: v.optional(v.union(v.number(), v.literal("tenant"))),
    }),
  );

/** Validated by `validateRules`, whose errors have a code and the path of the invalid field. */
export const vUnvalidatedRules = () => v.array(v.any());

/** The caller's time. It is not read: it makes the arguments unique, so that Convex's query cache cannot serve them. */
export const vRequestTime = () => ({ requestedAt: v.optional(v.number()) });

/** Every declared plan, with what it sets for one limit. */
const vPlans = () =>
  v.array(v.object({ name: v.string(), limit: v.optional(v.number()), capacity: v.optional(v.number()) }));

/** The app's current limits. They replace those stored with a hold or a meter, which may be from an earlier deploy. */
export const vDeclarations = () =>
  v.optional(v.array(v.object({ name: v.string(), limit: v.number(), plans: vPlans() })));
export type DeclaredLimits = Infer<ReturnType<typeof vDeclarations>>;

/** The options of a limit, without its rules. */
export const vLimitOptions = () =>
  v.object({
    ...({
      limit: v.number(),
      window: vWindow(),
      algorithm: v.optional(vAlgorithm()),
      name: v.optional(v.string()),
      capacity: v.optional(v.number()),
      refill: v.optional(v.union(v.literal("continuous"), v.literal("interval"))),
      maxWait: v.optional(vDuration()),
      lockout: v.optional(v.union(vDuration(), v.array(vDuration()))),
      shards: v.optional(vShards()),
      shadow: v.optional(v.boolean()),
      credits: v.optional(v.boolean()),
      history: v.optional(vDuration()),
      thresholds: v.optional(v.array(v.number())),
      // A function handle.
      onThreshold: v.optional(v.string()),
    } satisfies Record<keyof (LimitOptions & MeteringOptions<string>), GenericValidator>),
    plans: v.optional(vPlans()),
    // Replaces `limit` and that of the plan.
    callLimit: v.optional(v.number()),
    // The tenant's multiplier in the app's code.
    multiplier: v.optional(v.number()),
  });

/** A limit and a request to it, in one object. */
export const vLimitArgs = () =>
  v.object({
    ...vLimitOptions().fields,
    key: v.string(),
    tenantId: v.optional(v.string()),
    cost: v.optional(v.number()),
    hold: v.optional(v.boolean()),
    rules: v.optional(vUnvalidatedRules()),
    context: v.optional(
      v.object({
        userId: v.optional(v.nullable(v.string())),
        ip: v.optional(v.nullable(v.string())),
        path: v.optional(v.nullable(v.string())),
        method: v.optional(v.nullable(v.string())),
        metadata: v.optional(v.record(v.string(), v.any())),
      }),
    ),
  });
export type LimitArgs = Infer<ReturnType<typeof vLimitArgs>>;

export const vQueryArgs = () => v.object({ ...vLimitArgs().fields, ...vRequestTime() });

export const vBatch = () => v.object({ limits: v.array(vLimitArgs()) });

export const vResult = () =>
  v.object({
    allowed: v.boolean(),
    remaining: v.number(),
    resetAt: v.number(),
    limit: v.number(),
    window: v.number(),
    name: v.optional(v.string()),
    reason: v.optional(vReason()),
    retryAfter: v.optional(v.number()),
    lockedUntil: v.optional(v.number()),
    delay: v.optional(v.number()),
    holdId: v.optional(v.string()),
    nextUnitAt: v.optional(v.number()),
    credits: v.optional(v.number()),
    approximate: v.optional(v.boolean()),
    bypassed: v.optional(v.boolean()),
    wouldRefuse: v.optional(v.boolean()),
  } satisfies Record<keyof Result, GenericValidator>);

export const vBatchResult = () =>
  v.object({ allowed: v.boolean(), results: v.array(vResult()), retryAfter: v.optional(v.number()) });

export const vStatus = () =>
  v.object({
    remaining: v.number(),
    resetAt: v.union(v.number(), v.null()),
    limit: v.number(),
    credits: v.optional(v.number()),
    approximate: v.optional(v.boolean()),
  });

export const vPreview = () =>
  v.object({
    ...vStatus().fields,
    allowed: v.boolean(),
    reason: v.optional(vReason()),
    retryAfter: v.optional(v.number()),
    used: v.number(),
    source: v.union(
      v.literal("default"),
      v.literal("plan"),
      v.literal("call"),
      v.literal("tenant"),
      v.literal("rule"),
      v.literal("block"),
      v.literal("suspension"),
    ),
    plan: v.optional(v.string()),
    ruleId: v.optional(v.string()),
  });

/** The result of `previewCheck`: the quota, what `check` would decide, and the `source` of the limit that applies. */
export type Preview = Infer<ReturnType<typeof vPreview>>;

export const vThresholdEvent = () =>
  v.object({
    name: v.string(),
    key: v.string(),
    tenantId: v.optional(v.string()),
    threshold: v.number(),
    used: v.number(),
    limit: v.number(),
    resetAt: v.number(),
  });
