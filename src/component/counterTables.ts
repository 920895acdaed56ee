// The two tables that store counters. Each index adds to the cost of every write, so each table has one.
import { defineTable } from "convex/server";
import { v } from "convex/values";

export const vLock = v.object({
  until: v.number(),
  count: v.number(),
  cost: v.optional(v.number()),
  previousUntil: v.optional(v.number()),
});

/** The three algorithm states, with their logs encoded as bytes (see `encoding.ts`). */
export const vState = v.union(
  v.object({ at: v.number(), used: v.number(), endsAt: v.number(), originalEndsAt: v.optional(v.number()) }),
  v.object({ at: v.number(), hits: v.bytes() }),
  v.object({
    at: v.number(),
    used: v.number(),
    part: v.number(),
    // Omitted where it equals `limit`.
    rate: v.optional(v.number()),
    batch: v.optional(v.number()),
    lows: v.optional(v.bytes()),
    rateChangedAt: v.optional(v.number()),
  }),
);

/** What a hold consumed from one counter. */
export const vDocumentCharge = v.object({
  amount: v.number(),
  receipt: v.number(),
  // The time of the charge, if it went to a shard.
  time: v.optional(v.number()),
  // Written by format 1 only, and not read.
  shard: v.optional(v.any()),
  lock: v.optional(v.any()),
});

/** The head document of each counter. Every check reads it, and an allowed one writes it unless it is sharded. */
export const counters = defineTable({
  tenantId: v.optional(v.string()),
  key: v.string(),
  name: v.optional(v.string()),
  rule: v.optional(v.string()),
  // The algorithm and window: see `encodeKind`.
  kind: v.string(),
  // As of the last write. `capacity` is omitted where it equals `limit`.
  limit: v.number(),
  capacity: v.optional(v.number()),
  state: vState,
  lock: v.optional(vLock),
  // The shard count; absent if the counter is not sharded.
  width: v.optional(v.number()),
  // Identifies the current logs: the time of the last merge, or 1 more than the epoch before. Absent if no shard exists.
  epoch: v.optional(v.number()),
  // Until `until`, requests read no other shard than their own, and take `used` as the usage of the whole counter.
  lease: v.optional(v.object({ until: v.number(), used: v.number() })),
  // The measured duration of the transactions on a sharded counter, if they are slow.
  transactionMs: v.optional(v.number()),
  // A higher shard count, to which the next request must merge the counter.
  nextShardCount: v.optional(v.number()),
  // The contention score of an unsharded counter, relative to `state.at`.
  heat: v.optional(v.number()),
  // The number of consecutive writes to an unsharded counter at the pace of a slow transaction.
  run: v.optional(v.number()),
  // Present only on a counter that format 1 sharded.
  shards: v.optional(v.any()),
}).index("by_key", ["tenantId", "key", "name", "rule", "kind"]);

/**
 * The events since the last merge. An allowed check appends to one shard, or to a few for a large cost. A document of
 * an earlier epoch counts as empty and is overwritten, so a merge need not write it.
 */
export const shards = defineTable({
  head: v.id("counters"),
  // The shard index.
  slot: v.number(),
  epoch: v.number(),
  log: v.optional(v.bytes()),
  // Format 1 stored this instead of `log`.
  state: v.optional(vState),
}).index("by_head", ["head", "slot"]);
