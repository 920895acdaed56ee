// What the purge and `erase` delete, by table.
import { v, type Infer } from "convex/values";
import type { Doc, TableNames } from "../../_generated/dataModel.ts";
import type { DatabaseReader, MutationCtx } from "../../_generated/server.ts";
import { getCounterExpiry } from "../core/counter.ts";
import { MINUTE_MS } from "../core/duration.ts";
import { hasTenantSettings } from "../core/tenant.ts";
import { deleteCounter, getStoredPolicy, isSharded, readMergedCounter, type Head } from "./counters.ts";
import { MAX_BATCH_DOCUMENTS } from "./pagination.ts";

/** A key used this recently may be used again during the purge, and each such conflict repeats a whole batch. */
const PURGE_GRACE_MS = MINUTE_MS;

type ExpiryTest<Table extends TableNames> = (db: DatabaseReader, document: Doc<Table>, now: number) => Promise<boolean>;

const hasExpired = async (_db: DatabaseReader, { expiresAt }: { expiresAt: number }, now: number): Promise<boolean> =>
  now > expiresAt;

/** In the order of the purge: shards, meters and overages expire with their head document. */
export const PURGED_TABLES = [
  "counters",
  "shards",
  "holds",
  "blocks",
  "tenants",
  "meters",
  "usageHistory",
  "idempotencyKeys",
  "overages",
] as const;
type PurgedTable = (typeof PURGED_TABLES)[number];

const EXPIRY_TESTS: { [Table in PurgedTable]: ExpiryTest<Table> } = {
  async counters(db, head, now) {
    const counter = await readMergedCounter(db, head);
    return now >= Math.max(getCounterExpiry(counter, getStoredPolicy(head)), counter.at + PURGE_GRACE_MS);
  },
  shards: async (db, { head }) => !isSharded(await db.get("counters", head)),
  holds: hasExpired,
  blocks: hasExpired,
  tenants: async (_db, tenant, now) => !hasTenantSettings(tenant, now),
  meters: async (db, { counterId, windows }, now) =>
    windows.every(({ resetAt }) => now >= resetAt + PURGE_GRACE_MS) && (await db.get("counters", counterId)) === null,
  usageHistory: hasExpired,
  idempotencyKeys: hasExpired,
  overages: async (db, { counterId }) => (await db.get("counters", counterId)) === null,
};

/** Returns whether deleting `document` would change no result. */
export function isExpired<Table extends PurgedTable>(
  db: DatabaseReader,
  table: Table,
  document: Doc<Table>,
  now: number,
): Promise<boolean> {
  return EXPIRY_TESTS[table](db, document, now);
}

/** Only a write merges shards, so without the purge each read of an idle counter would go on reading them all. */
export function isIdleShardedHead(document: Doc<PurgedTable>, now: number): document is Head {
  return "kind" in document && isSharded(document) && now >= document.epoch + PURGE_GRACE_MS;
}

/**
 * A scheduled erasure stores an index into this array, so add tables only at the end. Holds precede counters and
 * events precede the meters and history that they update, so that a concurrent `settle` or aggregator restores nothing.
 */
const ERASED_TABLES = [
  "blocks",
  "holds",
  "counters",
  "usageEvents",
  "meters",
  "usageHistory",
  "idempotencyKeys",
  "overages",
] as const;

export const vErasure = v.object({
  tenantId: v.optional(v.string()),
  key: v.optional(v.string()),
  // Where the last batch stopped. Restarting would scan its tombstones.
  cursor: v.optional(v.object({ table: v.number(), key: v.string() })),
});
export type Erasure = Infer<typeof vErasure>;

/** Deletes one batch of the documents of a tenant or a key, and returns the remaining erasure, if any. */
export async function eraseBatch(ctx: MutationCtx, { tenantId, key, cursor }: Erasure): Promise<Erasure | undefined> {
  let deletedCount = 0;
  for (const [index, table] of ERASED_TABLES.entries()) {
    if (cursor && index < cursor.table) continue;
    const firstKey = index === cursor?.table ? cursor.key : "";
    const documents = await ctx.db
      .query(table)
      .withIndex("by_key", (q) =>
        key === undefined ? q.eq("tenantId", tenantId).gte("key", firstKey) : q.eq("tenantId", tenantId).eq("key", key),
      )
      .take(MAX_BATCH_DOCUMENTS - deletedCount + 1);
    for (const document of documents) {
      if (deletedCount >= MAX_BATCH_DOCUMENTS) return { tenantId, key, cursor: { table: index, key: document.key } };
      await ("kind" in document ? deleteCounter(ctx, document) : ctx.db.delete(table, document._id));
      deletedCount++;
    }
  }
  return undefined;
}
