// Settles holds. `check.ts` inserts them.
import type { Doc } from "../../_generated/dataModel.ts";
import type { DatabaseReader, MutationCtx } from "../../_generated/server.ts";
import { isMetered } from "../core/metering.ts";
import { createPolicy, type Policy } from "../core/policy.ts";
import { validateIncurredCost } from "../core/validation.ts";
import { checkBatches } from "./check.ts";
import { openCounter, refundDocumentCharges } from "./counterHandle.ts";
import { findHead, getStoredLimits } from "./counters.ts";
import { isCreditCounter } from "./credits.ts";
import {
  consumeFreeQuota,
  findOpenWindow,
  getHeldCredits,
  returnOverage,
  settleHeldCredits,
  type OverageCache,
} from "./overage.ts";
import type { ResolvedRequest, StoredLimitResolver } from "./request.ts";
import { saveUsageEvents, type UsageEvent } from "./usageEvents.ts";

type Hold = Doc<"holds">;

/** Settles each hold at `trueCost`, or at its estimate. Returns false for an id that is unknown, settled or expired. */
export async function settleHolds(
  ctx: MutationCtx,
  holdIds: readonly string[],
  trueCost: number | undefined,
  now: number,
  resolveStoredLimit: StoredLimitResolver,
): Promise<boolean[]> {
  if (trueCost !== undefined) validateIncurredCost(trueCost);
  const isSettled: boolean[] = [];
  const excessRequests: ResolvedRequest[][] = [];
  const usageEvents: UsageEvent[] = [];
  const overageCache: OverageCache = new Map();
  for (const holdId of holdIds) {
    const id = ctx.db.normalizeId("holds", holdId);
    const hold = id && (await ctx.db.get("holds", id));
    isSettled.push(hold !== null && now <= hold.expiresAt);
    if (!hold || now > hold.expiresAt) continue;
    await ctx.db.delete("holds", hold._id);

    const { storedLimit, charges } = hold;
    const cost = trueCost ?? hold.cost;
    const request = storedLimit && cost > 0 ? await resolveStoredLimit({ ...hold, storedLimit }) : undefined;
    const excess = cost - hold.cost;
    await refundHold(ctx, hold, Math.min(cost, hold.cost), request, now, overageCache);
    if (excess > 0) {
      // With a stored limit, the current settings divide the excess between the window and the credits.
      if (request) excessRequests.push([{ ...request, cost: excess, isRecordedUsage: true }]);
      for (const charge of charges.slice(request ? 1 : 0)) {
        if (!isCreditCounter(charge.policy)) await consumeExcess(ctx, hold, createPolicy(charge.policy), excess, now);
      }
    }
    if (request) usageEvents.push(...(await createHoldEvents(ctx.db, hold, Math.min(cost, hold.cost), request, now)));
  }
  await checkBatches(ctx, excessRequests, now, usageEvents);
  return isSettled;
}

/** Records the estimates of expired `holds` as settled usage. The caller deletes them. */
export async function recordExpiredHolds(ctx: MutationCtx, holds: readonly Hold[], now: number): Promise<void> {
  const events = await Promise.all(holds.map((hold) => createHoldEvents(ctx.db, hold, hold.cost, undefined, now)));
  await saveUsageEvents(ctx, events.flat());
}

/** Refunds all of `hold` but `retainedCost`: its own credits first, then the window's overage, then its quota. */
async function refundHold(
  ctx: MutationCtx,
  hold: Hold,
  retainedCost: number,
  request: ResolvedRequest | undefined,
  now: number,
  overageCache: OverageCache,
): Promise<void> {
  const refundCounter = async (
    { policy, head: headId, portions }: Hold["charges"][number],
    amount: number,
  ): Promise<void> => {
    // A reset deletes the head document, and with it the charge.
    const head = amount > 0 && headId && (await ctx.db.get("counters", headId));
    if (head) await refundDocumentCharges(ctx, head, portions, amount, retainedCost, policy.shards);
  };
  const refund = hold.cost - retainedCost;
  let quotaRefund = refund;
  const creditCharge = hold.charges.find(({ policy }) => isCreditCounter(policy));
  if (creditCharge) {
    const heldCredits = getHeldCredits(hold);
    const retainedCredits = Math.max(0, heldCredits - refund);
    const movedToQuota = retainedCredits > 0 ? await consumeFreeQuota(ctx, hold, request!, retainedCredits, now) : 0;
    const creditRefund = heldCredits - retainedCredits + movedToQuota;
    await refundCounter(creditCharge, creditRefund);
    await settleHeldCredits(ctx.db, hold, creditRefund, overageCache);
    quotaRefund = Math.max(0, refund - heldCredits);
    if (quotaRefund > 0) quotaRefund -= await returnOverage(ctx, hold, quotaRefund, overageCache);
  }
  for (const charge of hold.charges) {
    if (charge !== creditCharge) await refundCounter(charge, charge.policy.shadow ? refund : quotaRefund);
  }
}

async function consumeExcess(
  ctx: MutationCtx,
  hold: Hold,
  holdPolicy: Policy,
  cost: number,
  now: number,
): Promise<void> {
  const head = await findHead(ctx.db, hold, holdPolicy);
  // The limit may have changed since the hold, and settling must not change it back.
  const policy = head ? { ...holdPolicy, ...getStoredLimits(head) } : holdPolicy;
  const counterKey = { tenantId: hold.tenantId, key: hold.key };
  const handle = await openCounter(ctx, head, { counterKey, policies: [policy], cost, isForced: true }, now);
  handle.consume(policy, cost);
  await handle.save();
}

/** Dates the usage at the time of the hold. It counts towards thresholds only while the hold's window is open. */
async function createHoldEvents(
  db: DatabaseReader,
  hold: Hold,
  amount: number,
  request: ResolvedRequest | undefined,
  now: number,
): Promise<UsageEvent[]> {
  const {
    tenantId,
    key,
    storedLimit,
    charges: [charge],
    windowId,
    _creationTime,
  } = hold;
  if (!storedLimit || !isMetered(storedLimit.options) || !charge?.head || amount === 0) return [];
  const window = storedLimit.options.thresholds && (await findOpenWindow(db, hold, now));
  const { limit } = request?.enforced ?? charge.policy;
  const event = { tenantId, key, storedLimit, counterId: charge.head, at: Math.floor(_creationTime), amount, limit };
  return [{ ...event, resetAt: window?.endsAt ?? now, windowId: window && windowId }];
}
