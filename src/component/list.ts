// The pages of `admin.list`.
import { v, type Infer } from "convex/values";
import type { DatabaseReader } from "../../_generated/server.ts";
import { getUsage } from "../core/counter.ts";
import { createDecision, toStatus } from "../core/decision.ts";
import { vAlgorithm } from "../protocol/validators.ts";
import { getStoredPolicy, readMergedCounter, type Head } from "./counters.ts";
import { isCreditCounter } from "./credits.ts";
import {
  estimateReadCount,
  getPosition,
  MAX_BATCH_DOCUMENTS,
  parseCursor,
  scanIndex,
  type IndexScan,
  type Position,
} from "./pagination.ts";

const PAGE_SIZE = 100;

const vListedCounter = v.object({
  key: v.string(),
  name: v.optional(v.string()),
  rule: v.optional(v.string()),
  algorithm: vAlgorithm(),
  window: v.number(),
  limit: v.number(),
  used: v.number(),
  remaining: v.number(),
  resetAt: v.union(v.number(), v.null()),
  lockedUntil: v.optional(v.number()),
});

export const vCounterPage = v.object({ counters: v.array(vListedCounter), cursor: v.union(v.string(), v.null()) });
type CounterPage = Infer<typeof vCounterPage>;

export function createCounterScan(tenantId: string | undefined): IndexScan<"counters"> {
  return { table: "counters", index: "by_key", prefix: { tenantId }, fields: ["key", "name", "rule", "kind"] };
}

export async function listCounters(
  db: DatabaseReader,
  tenantId: string | undefined,
  keyPrefix: string,
  cursor: string | null | undefined,
  now: number,
): Promise<CounterPage> {
  const scan = createCounterScan(tenantId);
  const isValid = (position: Position): boolean =>
    position.length === scan.fields.length && String(position[0]).startsWith(keyPrefix);
  const counters: CounterPage["counters"] = [];
  let readCount = 0;
  for await (const head of scanIndex(db, scan, cursor ? parseCursor(cursor, isValid) : [keyPrefix])) {
    if (!head.key.startsWith(keyPrefix)) break;
    if (counters.length >= PAGE_SIZE || readCount >= MAX_BATCH_DOCUMENTS) {
      return { counters, cursor: JSON.stringify(getPosition(scan, head)) };
    }
    readCount += estimateReadCount(head);
    if (!isCreditCounter(head)) counters.push(await readListedCounter(db, head, now));
  }
  return { counters, cursor: null };
}

async function readListedCounter(db: DatabaseReader, head: Head, now: number): Promise<Infer<typeof vListedCounter>> {
  const policy = getStoredPolicy(head);
  const counter = await readMergedCounter(db, head);
  const decision = createDecision(counter, policy, now, true);
  return {
    key: head.key,
    name: head.name,
    rule: head.rule?.replace(/^(~?)#/, "$1"),
    algorithm: policy.algorithm,
    window: decision.window,
    used: getUsage(counter, policy, now),
    ...toStatus(decision),
    lockedUntil: decision.lockedUntil,
  };
}
