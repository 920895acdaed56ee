// One limit under each of the three algorithms.
import { v } from "convex/values";
import { mutation, query, type MutationCtx, type QueryCtx } from "./_generated/server.js";
import { BURST_SIZE, TIMELINE_MS } from "./constants.ts";
import { limiter, user } from "./limits.ts";
import { vAlgorithm, type Algorithm } from "./schema.ts";

export const { query: fixedWindow, serverTime } = limiter.watch("fixedWindow", user);
export const { query: slidingWindow } = limiter.watch("slidingWindow", user);
export const { query: tokenBucket } = limiter.watch("tokenBucket", user);

export const send = mutation({
  args: { algorithm: vAlgorithm, isBurst: v.boolean() },
  handler: async (ctx, { algorithm, isBurst }): Promise<void> => {
    const requestCount = isBurst ? BURST_SIZE : 1;
    let allowedCount = 0;
    for (let index = 0; index < requestCount; index++) {
      const { allowed } = await limiter.check(ctx, algorithm, user);
      if (allowed) allowedCount++;
    }
    await addToTimeline(ctx, algorithm, allowedCount, requestCount - allowedCount);
  },
});

export const getTimeline = query({
  args: { algorithm: vAlgorithm },
  handler: (ctx, { algorithm }) => readTimeline(ctx, algorithm),
});

function readTimeline(ctx: QueryCtx, algorithm: Algorithm) {
  return ctx.db
    .query("requestCounts")
    .withIndex("by_algorithm", (q) => q.eq("algorithm", algorithm))
    .collect();
}

/** Adds to the counts of the current second, and deletes those that have left the timeline. */
async function addToTimeline(ctx: MutationCtx, algorithm: Algorithm, allowedCount: number, refusedCount: number) {
  const startsAt = Math.floor(Date.now() / 1000) * 1000;
  const timeline = await readTimeline(ctx, algorithm);
  const current = timeline.find((counts) => counts.startsAt === startsAt);
  for (const counts of timeline) {
    if (counts === current || counts.startsAt <= startsAt - TIMELINE_MS)
      await ctx.db.delete("requestCounts", counts._id);
  }
  await ctx.db.insert("requestCounts", {
    algorithm,
    startsAt,
    allowedCount: allowedCount + (current?.allowedCount ?? 0),
    refusedCount: refusedCount + (current?.refusedCount ?? 0),
  });
}
