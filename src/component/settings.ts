// Reads the documents that `admin` writes.
import type { Doc } from "../../_generated/dataModel.ts";
import type { DatabaseReader } from "../../_generated/server.ts";
import type { CounterKey } from "../core/counter.ts";
import { getOrCreate } from "../core/maps.ts";
import type { Rule } from "../core/rules/rule.ts";
import { validateSize } from "../core/validation.ts";
import { MAX_BATCH_RULES_SIZE } from "../protocol/validators.ts";

/** A list of rules can fill a 1 MiB document, so this and `MAX_BATCH_RULES_SIZE` keep a transaction under Convex's read limit. */
const MAX_PARALLEL_RULE_READS = 8;

export type StoredSettings = { tenant: Doc<"tenants"> | null; rules: readonly Rule[]; block: Doc<"blocks"> | null };

export function findTenant(db: DatabaseReader, tenantId: string): Promise<Doc<"tenants"> | null> {
  return db
    .query("tenants")
    .withIndex("by_tenant", (q) => q.eq("tenantId", tenantId))
    .unique();
}

export function findRules(db: DatabaseReader, name: string): Promise<Doc<"rules"> | null> {
  return db
    .query("rules")
    .withIndex("by_name", (q) => q.eq("name", name))
    .unique();
}

export function findBlock(
  db: DatabaseReader,
  { tenantId, key }: CounterKey,
  name: string,
): Promise<Doc<"blocks"> | null> {
  return db
    .query("blocks")
    .withIndex("by_key", (q) => q.eq("tenantId", tenantId).eq("key", key).eq("name", name))
    .unique();
}

/**
 * Returns the settings of each request. Reads run in parallel, and each document is read once. Calls that share
 * `reads` also share those documents; they must all set `skipRules`, and no settings may change between them.
 */
export async function readSettings(
  db: DatabaseReader,
  requests: readonly (CounterKey & { name?: string })[],
  { skipRules = false, reads = new Map<string, Promise<unknown>>() } = {},
): Promise<StoredSettings[]> {
  const names = new Set(requests.flatMap(({ name }) => (skipRules ? [] : (name ?? []))));
  const readOnce = <T>(id: unknown[], read: () => Promise<T>): Promise<T> =>
    getOrCreate(reads, JSON.stringify(id), read) as Promise<T>;
  return Promise.all(
    requests.map(async ({ tenantId, key, name }) => {
      const [tenant, rulesByName, block] = await Promise.all([
        tenantId === undefined ? null : readOnce([tenantId], () => findTenant(db, tenantId)),
        readOnce([], () => readRules(db, [...names])),
        name === undefined ? null : readOnce([tenantId, key, name], () => findBlock(db, { tenantId, key }, name)),
      ]);
      return { tenant, rules: rulesByName.get(name) ?? [], block };
    }),
  );
}

async function readRules(db: DatabaseReader, names: string[]): Promise<Map<string | undefined, Rule[]>> {
  const rulesByName = new Map<string | undefined, Rule[]>();
  let size = 0;
  while (names.length > 0) {
    const documents = await Promise.all(names.splice(0, MAX_PARALLEL_RULE_READS).map((name) => findRules(db, name)));
    for (const document of documents) if (document) rulesByName.set(document.name, document.rules);
    if (names.length > 0)
      size = validateSize("the total of a batch's stored rules", documents, MAX_BATCH_RULES_SIZE, size);
  }
  return rulesByName;
}
