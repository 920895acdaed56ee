// The query behind `limiter.watch`.
import { v, type Infer } from "convex/values";
import { query } from "./src/component/builders.ts";
import { vLock } from "./src/component/counterTables.ts";
import { readSnapshot } from "./src/component/request.ts";
import { compactHits } from "./src/core/algorithms/slidingWindow.ts";
import { vAlgorithm, vLimitArgs } from "./src/protocol/validators.ts";
import { resolveRequest } from "./utils.ts";

const commonFields = { at: v.number(), lock: v.optional(vLock) };

const vCounter = v.union(
  v.object({ ...commonFields, used: v.number(), endsAt: v.number(), originalEndsAt: v.optional(v.number()) }),
  v.object({ ...commonFields, start: v.number(), hits: v.array(v.number()) }),
  v.object({
    ...commonFields,
    used: v.number(),
    part: v.number(),
    rate: v.number(),
    batch: v.optional(v.number()),
    rateChangedAt: v.optional(v.number()),
    lows: v.optional(v.array(v.number())),
  }),
);

const vPhase = v.object({
  from: v.number(),
  algorithm: vAlgorithm(),
  limit: v.number(),
  capacity: v.number(),
  window: v.number(),
  maxWait: v.optional(v.number()),
  stepped: v.optional(v.boolean()),
  blockedUntil: v.optional(v.number()),
  unlimited: v.optional(v.boolean()),
  counter: v.optional(vCounter),
  credits: v.optional(v.number()),
});

/**
 * Returns everything that determines a limit's results from now on, as phases in time order. It reads no clock, so a
 * subscription to it never goes stale.
 */
export const snapshot = query({
  args: vLimitArgs(),
  returns: v.array(vPhase),
  handler: async (ctx, args): Promise<Infer<typeof vPhase>[]> => {
    const phases = await readSnapshot(ctx.db, await resolveRequest(ctx, args, 0));
    // The logs of many shards together can exceed the 8,192 items that Convex allows in an array.
    for (const { counter, window } of phases) if (counter && "hits" in counter) compactHits(counter, window);
    return phases;
  },
});
