// A module of its own, because Convex evaluates a function's whole import graph on every call.
import { v } from "convex/values";
import { internalQuery } from "./_generated/server.ts";

/** Returns the logs of an epoch, except that of shard `skippedIndex`. Mutations call it on a stale snapshot. */
export const readLogs = internalQuery({
  args: { head: v.id("counters"), epoch: v.number(), shardCount: v.number(), skippedIndex: v.number() },
  returns: v.array(v.object({ index: v.number(), log: v.bytes() })),
  handler: async ({ db }, { head, epoch, shardCount, skippedIndex }) => {
    const readRange = async (start: number, end: number) =>
      start < end
        ? db
            .query("shards")
            .withIndex("by_head", (q) => q.eq("head", head).gte("slot", start).lt("slot", end))
            .collect()
        : [];
    const shards = await Promise.all([readRange(0, skippedIndex), readRange(skippedIndex + 1, shardCount)]);
    return shards.flat().flatMap((shard) => (shard.epoch === epoch ? { index: shard.slot, log: shard.log! } : []));
  },
});
