// The pages of `listThrottled`. Indexes yield the candidates, so the cost does not depend on the number of keys.
import { v, type Infer } from "convex/values";
import type { Doc } from "../../_generated/dataModel.ts";
import type { DatabaseReader } from "../../_generated/server.ts";
import { quotaAt } from "../core/snapshot.ts";
import { getSuspensionExpiry } from "../core/tenant.ts";
import { estimateReadCount, getPosition, parseCursor, scanIndex, type IndexScan, type Position } from "./pagination.ts";
import { readSnapshot, type StoredLimitResolver } from "./request.ts";
import { findWindowId, type UsageEvent } from "./usageEvents.ts";

const PAGE_SIZE = 100;
/** Bounds the documents that one page reads and then skips. */
const MAX_CANDIDATES = 1000;

const vThrottledEntry = v.object({
  tenantId: v.optional(v.string()),
  key: v.optional(v.string()),
  name: v.optional(v.string()),
  reason: v.union(v.literal("limit"), v.literal("lockout"), v.literal("blocked"), v.literal("suspended")),
  until: v.optional(v.number()),
});
type ThrottledEntry = Infer<typeof vThrottledEntry>;

export const vThrottledPage = v.object({ entries: v.array(vThrottledEntry), cursor: v.union(v.string(), v.null()) });

type CandidateTable = "tenants" | "blocks" | "meters";

type CandidateScan = { [Table in CandidateTable]: IndexScan<Table> & { start: Position } }[CandidateTable];

/** Returns the scans for suspensions, blocks and meters, of one tenant or of all. */
function getCandidateScans(tenantId: string | undefined, now: number): CandidateScan[] {
  const meterFields = ["throttledUntil", "_creationTime"] as const;
  if (tenantId !== undefined) {
    const prefix = { tenantId };
    return [
      { table: "tenants", index: "by_tenant", prefix, fields: ["_creationTime"], start: [0] },
      { table: "blocks", index: "by_key", prefix, fields: ["key", "name"], start: [""] },
      { table: "meters", index: "by_tenant_throttle", prefix, fields: meterFields, start: [now] },
    ];
  }
  const permanent = { suspendedUntil: undefined, multiplier: 0 };
  const temporaryFields = ["suspendedUntil", "multiplier", "_creationTime"] as const;
  return [
    { table: "tenants", index: "by_suspension", prefix: permanent, fields: ["_creationTime"], start: [0] },
    { table: "tenants", index: "by_suspension", prefix: {}, fields: temporaryFields, start: [now] },
    { table: "blocks", index: "by_expiry", prefix: {}, fields: ["expiresAt", "_creationTime"], start: [now] },
    { table: "meters", index: "by_throttle", prefix: {}, fields: meterFields, start: [now] },
  ];
}

export async function listThrottledKeys(
  db: DatabaseReader,
  { name, tenantId, cursor }: { name?: string; tenantId?: string; cursor?: string | null },
  now: number,
  resolveStoredLimit: StoredLimitResolver,
): Promise<Infer<typeof vThrottledPage>> {
  const scans = getCandidateScans(tenantId, now) as (IndexScan<CandidateTable> & { start: Position })[];
  const isValid = ([index, ...rest]: Position): boolean => scans[index as number]?.fields.length === rest.length;
  const [firstScanIndex = 0, ...position] = cursor ? parseCursor(cursor, isValid) : [];
  const entries: ThrottledEntry[] = [];
  let [candidateCount, evaluatedCount] = [0, 0];
  for (let index = firstScanIndex as number; index < scans.length; index++) {
    const scan = scans[index]!;
    const start = cursor && index === firstScanIndex ? position : scan.start;
    for await (const candidate of scanIndex(db, scan, start)) {
      if (evaluatedCount >= PAGE_SIZE || candidateCount >= MAX_CANDIDATES) {
        return { entries, cursor: JSON.stringify([index, ...getPosition(scan, candidate)]) };
      }
      candidateCount += estimateReadCount(candidate);
      const candidateName =
        "storedLimit" in candidate ? candidate.storedLimit.options.name : "name" in candidate && candidate.name;
      if (candidateName && (name ?? candidateName) !== candidateName) continue;
      evaluatedCount++;
      const entry = await evaluateCandidate(db, candidate, now, resolveStoredLimit);
      if (entry && now < (entry.until ?? Infinity)) entries.push(entry);
    }
  }
  return { entries, cursor: null };
}

async function evaluateCandidate(
  db: DatabaseReader,
  candidate: Doc<CandidateTable>,
  now: number,
  resolveStoredLimit: StoredLimitResolver,
): Promise<ThrottledEntry | undefined> {
  const { tenantId } = candidate;
  if (!("key" in candidate)) {
    const until = getSuspensionExpiry(candidate, now);
    return { tenantId, reason: "suspended", until: until < Infinity ? until : undefined };
  }
  const { key } = candidate;
  if ("name" in candidate)
    return { tenantId, key, name: candidate.name, reason: "blocked", until: candidate.expiresAt };

  // After a reset, the key's new counter has a meter of its own.
  if (!(await db.get("counters", candidate.counterId))) return undefined;
  const request = await resolveStoredLimit(candidate);
  const { reason, retryAfter } = quotaAt(await readSnapshot(db, request), now);
  if (reason !== "limit" && reason !== "lockout") return undefined;
  return { tenantId, key, name: request.enforced.name, reason, until: retryAfter && now + retryAfter };
}

/**
 * Returns an event with no usage for each meter from `start` on that new tenant settings affect: the key is throttled,
 * now or when a temporary setting expires, or its usage reaches a threshold of the new limit.
 */
export async function reevaluateMeters(
  db: DatabaseReader,
  tenantId: string,
  start: Position,
  now: number,
  resolveStoredLimit: StoredLimitResolver,
): Promise<{ events: UsageEvent[]; next?: Position }> {
  const scan: IndexScan<"meters"> = {
    table: "meters",
    index: "by_key",
    prefix: { tenantId },
    fields: ["key", "counterId"],
  };
  const events: UsageEvent[] = [];
  let evaluatedCount = 0;
  for await (const meter of scanIndex(db, scan, start)) {
    if (evaluatedCount++ >= PAGE_SIZE) return { events, next: getPosition(scan, meter) };
    const { key, counterId, storedLimit, windows } = meter;
    const request = await resolveStoredLimit(meter);
    const phases = await readSnapshot(db, request);
    const quotas = phases.map((phase) => quotaAt([{ ...phase, blockedUntil: 0 }], Math.max(now, phase.from)));
    const { limit, resetAt } = quotas[0]!;
    if (resetAt === null || !(await db.get("counters", counterId))) continue;
    // A permanent suspension has no limit to compare the usage with.
    const windowId = request.enforced.blockedUntil < Infinity ? findWindowId(phases[0]!.counter) : undefined;
    const used = windows.find(({ id }) => id === windowId)?.used ?? 0;
    const mayBeThrottled = quotas.some(({ allowed }) => !allowed);
    if (mayBeThrottled || storedLimit.options.thresholds?.some((threshold) => used / limit >= threshold)) {
      events.push({
        tenantId,
        key,
        storedLimit,
        counterId,
        at: now,
        amount: 0,
        limit,
        resetAt,
        windowId,
        mayBeThrottled,
      });
    }
  }
  return { events };
}
