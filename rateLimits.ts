// The functions that run on every request. Convex evaluates this module for each call, so it imports only what they need.
import { v, type Infer } from "convex/values";
import type { MutationCtx } from "./_generated/server.ts";
import { mutation, query } from "./src/component/builders.ts";
import { checkBatches } from "./src/component/check.ts";
import { resetCounters } from "./src/component/counters.ts";
import { settleHolds } from "./src/component/holds.ts";
import { readStatus } from "./src/component/request.ts";
import type { Status } from "./src/core/counter.ts";
import { findLongestRefusal, type Result } from "./src/core/decision.ts";
import { createRefusalError } from "./src/protocol/convexErrors.ts";
import {
  createLazyValidator,
  vBatch,
  vBatchResult,
  vDeclarations,
  vLimitArgs,
  vQueryArgs,
  vResult,
  vStatus,
  type LimitArgs,
} from "./src/protocol/validators.ts";
import { createStoredLimitResolver, resolveBatch, resolveRequest } from "./utils.ts";

type BatchResult = Infer<ReturnType<typeof vBatchResult>>;

async function checkAll(ctx: MutationCtx, limits: LimitArgs[]): Promise<Result[]> {
  const now = Date.now();
  return checkBatches(ctx, [await resolveBatch(ctx, limits, now)], now);
}

async function enforceAll(ctx: MutationCtx, limits: LimitArgs[]): Promise<Result[]> {
  const results = await checkAll(ctx, limits);
  const refusal = findLongestRefusal(results);
  if (refusal) throw createRefusalError(refusal);
  return results;
}

/** Consumes `cost` if it is within the remaining quota, and returns the result. */
export const checkRateLimit = mutation({
  args: createLazyValidator(vLimitArgs),
  returns: createLazyValidator(vResult),
  handler: async (ctx, args): Promise<Result> => (await checkAll(ctx, [args]))[0]!,
});

/** As `checkRateLimit`, but throws a refusal as `ConvexError({ code: "RATE_LIMITED", ...result })`. */
export const enforceRateLimit = mutation({
  args: createLazyValidator(vLimitArgs),
  returns: createLazyValidator(vResult),
  handler: async (ctx, args): Promise<Result> => (await enforceAll(ctx, [args]))[0]!,
});

/** Consumes from all `limits` or from none. `retryAfter` is the longest wait. */
export const checkRateLimits = mutation({
  args: createLazyValidator(vBatch),
  returns: createLazyValidator(vBatchResult),
  handler: async (ctx, { limits }): Promise<BatchResult> => {
    const results = await checkAll(ctx, limits);
    const refusal = findLongestRefusal(results);
    return { allowed: !refusal, results, retryAfter: refusal?.retryAfter };
  },
});

/** As `checkRateLimits`, but throws the refusal with the longest wait. */
export const enforceRateLimits = mutation({
  args: createLazyValidator(vBatch),
  returns: createLazyValidator(vBatchResult),
  handler: async (ctx, { limits }): Promise<BatchResult> => ({ allowed: true, results: await enforceAll(ctx, limits) }),
});

/** Returns the remaining quota, and consumes nothing. */
export const peek = query({
  args: createLazyValidator(vQueryArgs),
  returns: createLazyValidator(vStatus),
  handler: async (ctx, args): Promise<Status> => {
    const now = Date.now();
    return readStatus(ctx.db, await resolveRequest(ctx, args, now), now);
  },
});

/** Deletes the usage and locks of a counter. Credits and history stay. */
export const reset = mutation({
  args: createLazyValidator(vLimitArgs),
  returns: v.null(),
  handler: async (ctx, args): Promise<null> => {
    await resetCounters(ctx, await resolveRequest(ctx, args, Date.now()));
    return null;
  },
});

/** Corrects a hold to its true `cost`, once. */
export const settle = mutation({
  args: createLazyValidator(() => v.object({ holdId: v.string(), cost: v.number(), declarations: vDeclarations() })),
  returns: createLazyValidator(() => v.object({ settled: v.boolean() })),
  handler: async (ctx, { holdId, cost, declarations }): Promise<{ settled: boolean }> => {
    const now = Date.now();
    const [settled = false] = await settleHolds(
      ctx,
      [holdId],
      cost,
      now,
      createStoredLimitResolver(ctx, now, declarations),
    );
    return { settled };
  },
});
