// The scheduled functions that delete expired documents.
import { v, type Infer } from "convex/values";
import { internal } from "./_generated/api.ts";
import type { Doc } from "./_generated/dataModel.ts";
import { internalMutation } from "./_generated/server.ts";
import { restartAggregator } from "./src/component/aggregator.ts";
import { internalQuery } from "./src/component/builders.ts";
import { isExpired, isIdleShardedHead, PURGED_TABLES } from "./src/component/cleanup.ts";
import { deleteShards, mergeShards, unshardCounter } from "./src/component/counters.ts";
import { recordExpiredHolds } from "./src/component/holds.ts";
import { estimateReadCount, MAX_BATCH_DOCUMENTS } from "./src/component/pagination.ts";

const vTable = v.union(...PURGED_TABLES.map((table) => v.literal(table)));

const vExpiredRanges = v.object({
  // The first and last creation time of each run of consecutive documents that are expired, or idle and sharded.
  ranges: v.array(v.object({ first: v.number(), last: v.number() })),
  // The creation time to continue from; absent at the end of the table.
  next: v.optional(v.number()),
});
type ExpiredRanges = Infer<typeof vExpiredRanges>;

/** Deletes one batch of expired documents, and schedules the next. */
export const run = internalMutation({
  args: { table: v.optional(vTable), from: v.optional(v.number()) },
  returns: v.null(),
  handler: async (ctx, args): Promise<null> => {
    const { table = PURGED_TABLES[0], from = 0 } = args;
    // Recovers an aggregator whose scheduled function was cancelled or failed.
    const aggregator = args.table ? null : await ctx.db.query("aggregators").first();
    if (aggregator) await restartAggregator(ctx, aggregator);

    // Scanning a snapshot keeps live documents out of the read set, so that requests cannot starve the purge.
    const page: ExpiredRanges = await ctx.runQuery(
      internal.purge.findExpired,
      { table, from },
      { useStaleSnapshot: true },
    );
    const queryRange = ({ first, last }: ExpiredRanges["ranges"][number]) =>
      ctx.db
        .query(table)
        .withIndex("by_creation_time", (q) => q.gte("_creationTime", first).lte("_creationTime", last))
        .take(MAX_BATCH_DOCUMENTS);
    const candidates = new Map(
      (await Promise.all(page.ranges.map(queryRange))).flat().map((document) => [document._id, document]),
    );
    const expiredDocuments = [];
    for (const document of candidates.values()) {
      if (await isExpired(ctx.db, table, document, Date.now())) expiredDocuments.push(document);
      else if (isIdleShardedHead(document, Date.now())) {
        await unshardCounter(ctx.db, document, await mergeShards(ctx.db, document));
      }
    }
    for (const { _id } of expiredDocuments) await ctx.db.delete(table, _id);
    if (table === "holds") await recordExpiredHolds(ctx, expiredDocuments as Doc<"holds">[], Date.now());

    const nextTable = page.next === undefined ? PURGED_TABLES[PURGED_TABLES.indexOf(table) + 1] : table;
    if (nextTable) await ctx.scheduler.runAfter(0, internal.purge.run, { table: nextTable, from: page.next });
    return null;
  },
});

export const findExpired = internalQuery({
  args: { table: vTable, from: v.number() },
  returns: vExpiredRanges,
  handler: async (ctx, { table, from }): Promise<ExpiredRanges> => {
    const ranges: ExpiredRanges["ranges"] = [];
    let [readCount, isInRange] = [0, false];
    for await (const document of ctx.db
      .query(table)
      .withIndex("by_creation_time", (q) => q.gte("_creationTime", from))) {
      const time = document._creationTime;
      if (readCount >= MAX_BATCH_DOCUMENTS && time > from) return { ranges, next: time };
      readCount += estimateReadCount(document);
      const wasInRange = isInRange;
      isInRange = isIdleShardedHead(document, Date.now()) || (await isExpired(ctx.db, table, document, Date.now()));
      if (isInRange && wasInRange) ranges.at(-1)!.last = time;
      else if (isInRange) ranges.push({ first: time, last: time });
    }
    return { ranges };
  },
});

/** Deletes the shards of a counter that was reset or erased. */
export const dropShards = internalMutation({
  args: { head: v.id("counters") },
  returns: v.null(),
  handler: async (ctx, { head }): Promise<null> => {
    await deleteShards(ctx.db, head);
    return null;
  },
});
