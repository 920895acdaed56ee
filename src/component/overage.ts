// A window's overage is the credits consumed in it. An estimate that exhausts the quota makes other requests consume
// credits, so settling moves usage back: no window has both free quota and settled overage.
import { internal } from "../../_generated/api.ts";
import type { Doc, Id } from "../../_generated/dataModel.ts";
import type { DatabaseReader, DatabaseWriter, MutationCtx } from "../../_generated/server.ts";
import { getWindowId, type FixedWindowState } from "../core/algorithms/fixedWindow.ts";
import type { CounterKey } from "../core/counter.ts";
import { MINUTE_MS } from "../core/duration.ts";
import { createPolicy } from "../core/policy.ts";
import { openCounter, refundDocumentCharges, type SavedHead } from "./counterHandle.ts";
import { readMergedCounter, type Head } from "./counters.ts";
import { findCreditHead, isCreditCounter } from "./credits.ts";
import type { ResolvedRequest } from "./request.ts";
import { findWindowId } from "./usageEvents.ts";

/** With more open holds than this on a key, the settled overage is taken to be 0. */
const MAX_OPEN_HOLDS = 1000;

export type SettledOverage = { amount: number; lastWriteTime: number };

/** The settled overages that one transaction has read, so that it scans the open holds of each key once. */
export type OverageCache = Map<Id<"overages">, SettledOverage>;

function findOverage(
  db: DatabaseReader,
  { tenantId, key }: CounterKey,
  name: string | undefined,
): Promise<Doc<"overages"> | null> {
  return db
    .query("overages")
    .withIndex("by_key", (q) => q.eq("tenantId", tenantId).eq("key", key).eq("name", name))
    .unique();
}

/** Records where the overage of `window` starts, unless it has already. `cost` is what this transaction has added. */
export async function startOverage(
  db: DatabaseWriter,
  counterKey: CounterKey,
  name: string | undefined,
  window: SavedHead,
  cost: number,
): Promise<void> {
  const [counterId, windowId] = [window.id, findWindowId(window.counter)!];
  const previous = await findOverage(db, counterKey, name);
  if (previous?.counterId === counterId && previous.windowId === windowId) return;
  if (previous) await db.delete("overages", previous._id);
  const { used } = (await readMergedCounter(db, (await findCreditHead(db, counterKey, name))!)) as FixedWindowState;
  await db.insert("overages", { ...counterKey, name, counterId, windowId, usedBefore: used - cost, returned: 0 });
}

export function getHeldCredits({ charges }: Doc<"holds">): number {
  const portions = charges.find(({ policy }) => isCreditCounter(policy))?.portions ?? [];
  return portions.reduce((sum, { amount }) => sum + amount, 0);
}

function isInWindow({ charges, windowId }: Doc<"holds">, overage: Doc<"overages">): boolean {
  return charges[0]!.head === overage.counterId && windowId === overage.windowId;
}

/**
 * Accounts for the settlement of `hold`, of whose credits `creditRefund` were refunded. In the latest window, the rest
 * becomes settled overage. A refund to a hold from an earlier window is kept out of the latest window's overage.
 */
export async function settleHeldCredits(
  db: DatabaseWriter,
  hold: Doc<"holds">,
  creditRefund: number,
  cache: OverageCache,
): Promise<void> {
  const heldCredits = getHeldCredits(hold);
  const overage = heldCredits > 0 ? await findOverage(db, hold, hold.charges[0]!.policy.name) : null;
  if (!overage) return;
  if (isInWindow(hold, overage)) {
    const settled = cache.get(overage._id);
    if (settled) settled.amount += heldCredits - creditRefund;
  } else if (creditRefund > 0) {
    await db.patch("overages", overage._id, { usedBefore: overage.usedBefore - creditRefund });
  }
}

/** Includes what has been returned, so the amount never decreases and a stale one is a lower bound. */
export async function readSettledOverage(db: DatabaseReader, overageId: Id<"overages">): Promise<SettledOverage> {
  const overage = await db.get("overages", overageId);
  const creditHead = overage && (await findCreditHead(db, overage, overage.name));
  if (!creditHead) return { amount: 0, lastWriteTime: 0 };
  const { tenantId, key, _creationTime, usedBefore, returned } = overage;
  const { used, at } = (await readMergedCounter(db, creditHead)) as FixedWindowState;
  // All of the overage has been returned, so no open hold has any of it.
  if (used <= usedBefore) return { amount: used + returned - usedBefore, lastWriteTime: at };
  const holds = await db
    .query("holds")
    .withIndex("by_key", (q) =>
      q
        .eq("tenantId", tenantId)
        .eq("key", key)
        .gte("_creationTime", _creationTime - MINUTE_MS),
    )
    .take(MAX_OPEN_HOLDS);
  const heldCredits = holds
    .filter((hold) => isInWindow(hold, overage))
    .reduce((sum, hold) => sum + getHeldCredits(hold), 0);
  return { amount: holds.length < MAX_OPEN_HOLDS ? used + returned - usedBefore - heldCredits : 0, lastWriteTime: at };
}

/** Returns up to `maxAmount` of the settled overage of the window of `hold` to the credits, and returns how much. */
export async function returnOverage(
  ctx: MutationCtx,
  hold: Doc<"holds">,
  maxAmount: number,
  cache: OverageCache,
): Promise<number> {
  const { policy } = hold.charges[0]!;
  const overage = await findOverage(ctx.db, hold, policy.name);
  if (!overage || !isInWindow(hold, overage)) return 0;
  const head = await findCreditHead(ctx.db, hold, policy.name);
  if (!head) return 0;
  const settled: SettledOverage =
    cache.get(overage._id) ??
    (await ctx.runQuery(
      internal.metering.getSettledOverage,
      { overageId: overage._id },
      // Under concurrent load, reading every shard and hold in this transaction would conflict.
      { useStaleSnapshot: head.lease !== undefined },
    ));
  cache.set(overage._id, settled);
  const amount = Math.min(maxAmount, settled.amount - overage.returned);
  if (amount <= 0) return 0;
  await ctx.db.patch("overages", overage._id, { returned: overage.returned + amount });
  const charge = { amount, receipt: getWindowId(head.state as FixedWindowState), time: settled.lastWriteTime };
  await refundDocumentCharges(ctx, head, [charge], amount, 0, policy.shards);
  return amount;
}

/** Consumes up to `maxAmount` of the free quota in the window of `hold`, if that is still open. Returns how much. */
export async function consumeFreeQuota(
  ctx: MutationCtx,
  hold: Doc<"holds">,
  { counterKey, enforced }: ResolvedRequest,
  maxAmount: number,
  now: number,
): Promise<number> {
  const window = await findOpenWindow(ctx.db, hold, now);
  if (!window) return 0;
  const policy = createPolicy({ ...enforced, blockedUntil: 0 });
  const handle = await openCounter(ctx, window.head, { counterKey, policies: [policy], cost: maxAmount }, now);
  const amount = handle.getRefusal(policy, maxAmount)?.remaining ?? maxAmount;
  handle.consume(policy, amount);
  await handle.save();
  return amount;
}

/** Returns the fixed window that `hold` was charged to, unless it has ended or been reset. */
export async function findOpenWindow(
  db: DatabaseReader,
  { charges: [charge], windowId }: Doc<"holds">,
  now: number,
): Promise<{ head: Head; endsAt: number } | undefined> {
  const head = windowId === undefined || !charge?.head ? null : await db.get("counters", charge.head);
  const state = head?.state as FixedWindowState | undefined;
  return head && state && getWindowId(state) === windowId && now < state.endsAt
    ? { head, endsAt: state.endsAt }
    : undefined;
}
