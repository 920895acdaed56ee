// Runs stages 3 to 6 for resolved requests: load, decide, save, report.
import type { Doc } from "../../_generated/dataModel.ts";
import type { DatabaseReader, DatabaseWriter, MutationCtx } from "../../_generated/server.ts";
import type { Result } from "../core/decision.ts";
import type { Policy } from "../core/policy.ts";
import { adjustRefusalForPhases, isWaitingAt } from "../core/snapshot.ts";
import { decideBatch, loadRequests, type DecidedRequest, type LoadedRequest } from "./batch.ts";
import type { CounterHandle, SavedHead } from "./counterHandle.ts";
import { startOverage } from "./overage.ts";
import { MIN_HOLD_MS, readPhases, type ResolvedRequest } from "./request.ts";
import { createUsageEvent, findWindowId, saveUsageEvents, type UsageEvent } from "./usageEvents.ts";

/** The id of a hold that consumed nothing, as under a bypass. Settling it has no effect. */
const EMPTY_HOLD_ID = "none";

/**
 * Decides `batches` in order, each all or nothing, and returns the result of each request. Each counter is read once
 * and written once. `usageEvents` are saved together with those of the requests.
 */
export async function checkBatches(
  ctx: MutationCtx,
  batches: readonly (readonly ResolvedRequest[])[],
  now: number,
  usageEvents: UsageEvent[] = [],
): Promise<Result[]> {
  const loadedRequests = await loadRequests(ctx, batches.flat(), now);

  const pendingRequests = [...loadedRequests];
  const decidedBatches = batches.map(({ length }) => decideBatch(pendingRequests.splice(0, length), now));

  const heads = await saveCounters(loadedRequests);
  await saveOverages(ctx.db, loadedRequests, heads);
  for (const batch of decidedBatches) {
    if (batch.some(({ decision }) => !decision.allowed)) continue;
    for (const decided of batch) {
      const head = decided.enforced && heads.get(decided.enforced.handle);
      const event = head && createUsageEvent(decided.request, decided.decision, head);
      if (event) usageEvents.push(event);
      if (decided.request.hold) decided.decision.holdId = await insertHold(ctx.db, decided, heads);
    }
  }
  await saveUsageEvents(ctx, usageEvents);

  return Promise.all(decidedBatches.flat().map((decided) => toResult(ctx.db, decided)));
}

type SavedHeads = Map<CounterHandle, SavedHead | undefined>;

async function saveCounters(loadedRequests: readonly LoadedRequest[]): Promise<SavedHeads> {
  const heads: SavedHeads = new Map();
  for (const counter of loadedRequests.flatMap(({ enforced, credits, shadow }) => [enforced, credits, shadow])) {
    if (counter && !heads.has(counter.handle)) heads.set(counter.handle, await counter.handle.save());
  }
  return heads;
}

async function saveOverages(
  db: DatabaseWriter,
  loadedRequests: readonly LoadedRequest[],
  heads: SavedHeads,
): Promise<void> {
  const overages = new Map<CounterHandle, { loaded: LoadedRequest; cost: number }>();
  for (const loaded of loadedRequests) {
    const { handle, consumed } = loaded.credits ?? {};
    if (handle && consumed) overages.set(handle, { loaded, cost: (overages.get(handle)?.cost ?? 0) + consumed });
  }
  for (const { loaded, cost } of overages.values()) {
    const { handle, policy } = loaded.enforced!;
    await startOverage(db, loaded.request.counterKey, policy.name, heads.get(handle)!, cost);
  }
}

async function insertHold(
  db: DatabaseWriter,
  { request, enforced, decision, charges }: DecidedRequest,
  heads: SavedHeads,
): Promise<string> {
  // A shadow limit that would have refused consumed nothing, so it needs a hold only to record the true cost.
  if (enforced?.consumed === 0 && decision.wouldRefuse && !request.storedLimit) charges.delete(enforced);
  if (charges.size === 0) return EMPTY_HOLD_ID;
  const { now, window, delay = 0 } = decision;
  const expiresAt = now + delay + (request.isShortHold ? MIN_HOLD_MS : Math.max(MIN_HOLD_MS, window));
  const storedLimit = enforced && request.storedLimit;
  return db.insert("holds", {
    ...request.counterKey,
    cost: request.cost,
    expiresAt,
    charges: Array.from(charges, ([{ handle, policy }, portions]) => ({
      policy: toStoredPolicy(policy),
      head: heads.get(handle)?.id,
      portions,
    })),
    storedLimit,
    windowId: storedLimit && findWindowId(heads.get(enforced.handle)?.counter),
  });
}

/** Lists the stored fields, so that a change to `Policy` does not change the stored format. */
function toStoredPolicy(policy: Policy): Doc<"holds">["charges"][number]["policy"] {
  const { name, rule, algorithm, limit, capacity, window, calendar, stepped, maxWait, lockout, shards, shadow } =
    policy;
  return { name, rule, algorithm, limit, capacity, window, calendar, stepped, maxWait, lockout, shards, shadow };
}

async function toResult(db: DatabaseReader, { request, decision, cumulativeCost }: DecidedRequest): Promise<Result> {
  const { laterPolicies } = request;
  const needsPhases = !decision.allowed && isWaitingAt(decision, laterPolicies[0]?.from);
  const {
    now: _now,
    consumed: _consumed,
    policy: _policy,
    ...result
  } = needsPhases
    ? adjustRefusalForPhases(decision, await readPhases(db, request, laterPolicies), cumulativeCost)
    : decision;
  return result;
}
