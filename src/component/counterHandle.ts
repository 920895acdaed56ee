// Stages 3 and 5, load and save, for one counter: either merged in its head document, or through a few of its shards.
import type { Infer } from "convex/values";
import type { Id } from "../../_generated/dataModel.ts";
import type { DatabaseWriter, MutationCtx } from "../../_generated/server.ts";
import {
  clampTime,
  createCounter,
  createReceipt,
  getUsage,
  refundCharge,
  type Counter,
  type CounterKey,
} from "../core/counter.ts";
import { consume, createDecision, getRefusal, type Decision } from "../core/decision.ts";
import type { Policy } from "../core/policy.ts";
import { MAX_EPOCH_MS } from "../core/sharding/allocation.ts";
import {
  getInitialShardCount,
  isOverdrawn,
  limitShardCount,
  measureLoad,
  updateContention,
} from "../core/sharding/autoscaling.ts";
import {
  getStoredLimits,
  getStoredPolicy,
  isSharded,
  mergeShards,
  unshardCounter,
  writeCounter,
  type Head,
  type Layout,
  type MergedCounter,
  type ShardedHead,
} from "./counters.ts";
import type { vDocumentCharge } from "./counterTables.ts";
import {
  getActiveLease,
  getEpoch,
  saveShards,
  selectShards,
  sumFreeUnits,
  type ShardRequest,
  type ShardSelection,
} from "./shardSelection.ts";

export type DocumentCharge = Infer<typeof vDocumentCharge>;

/** A counter that a transaction has read. Charges stay in memory until `save`, so that many become one write. */
export interface CounterHandle {
  getRefusal(policy: Policy, cost: number): Decision | undefined;
  /** Consumes `cost`, even above the capacity. For a hold, appends to `charges` what a refund will need. */
  consume(policy: Policy, cost: number, charges?: DocumentCharge[]): Decision;
  /** Writes what was consumed, if anything. Returns the id of the head document and the state, if there is one. */
  save(): Promise<SavedHead | undefined>;
}

export type SavedHead = { id: Id<"counters">; counter: Counter };

/** All requests of one transaction to one counter. */
export type CounterRequest = {
  counterKey: CounterKey;
  policies: [Policy, ...Policy[]];
  /** The total cost. */
  cost: number;
  /** All of `cost` will be consumed, even above the capacity. */
  isForced?: boolean;
};

export async function openCounter(
  ctx: MutationCtx,
  head: Head | null,
  request: CounterRequest,
  now: number,
): Promise<CounterHandle> {
  const { policies, cost, isForced } = request;
  if (isSharded(head) && policies.every((policy) => matchesShardLayout(head, policy))) {
    const selection = await selectShards(ctx, head, { policy: policies[0], cost, now, isForced });
    if (selection) return createShardHandle(ctx, head, request, selection, now);
  }
  const merged = head ? await mergeShards(ctx.db, head) : { counter: createCounter(policies[0], now), events: [] };
  return createMergedHandle(ctx.db, head, request, merged, now);
}

/** The shard capacities sum to the limit only if every request derives them from the same limits. */
function matchesShardLayout(head: ShardedHead, policy: Policy): boolean {
  const { limit, capacity, stepped } = getStoredLimits(head);
  return (
    policy.blockedUntil === 0 &&
    policy.shards !== 1 &&
    policy.limit === limit &&
    policy.capacity === capacity &&
    policy.stepped === stepped
  );
}

function createMergedHandle(
  db: DatabaseWriter,
  head: Head | null,
  { counterKey, isForced }: CounterRequest,
  merged: MergedCounter,
  now: number,
): CounterHandle {
  const { counter } = merged;
  let lastCharge: ShardRequest | undefined;
  return {
    getRefusal: (policy, cost) => getRefusal(counter, policy, now, cost),

    consume(policy, cost, charges) {
      const decision = consume(counter, policy, now, cost);
      if (cost > 0) {
        lastCharge = { policy, cost, now, isForced };
        charges?.push({ amount: cost, receipt: createReceipt(counter, policy) });
      }
      return decision;
    },

    async save() {
      if (lastCharge) {
        const layout = selectLayout(head, merged, lastCharge);
        return { id: await writeCounter(db, head, counterKey, lastCharge.policy, merged, layout), counter };
      }
      // An idle counter that only refuses would otherwise stay sharded, and each refusal would read every shard.
      if (isSharded(head) && now >= counter.at + MAX_EPOCH_MS) await unshardCounter(db, head, merged);
      return head ? { id: head._id, counter } : undefined;
    },
  };
}

/** Chooses the shard count of a counter that `request` has just changed. */
function selectLayout(head: Head | null, { counter, events }: MergedCounter, request: ShardRequest): Layout {
  const { policy, now, isForced } = request;
  const isOverdraft = isForced && isOverdrawn({ head: counter, policy, shardCount: 1, startedAt: now });
  const cost = isOverdraft ? 0 : request.cost;
  if (!isSharded(head)) {
    const contention = head && policy.shards === "auto" ? updateContention(head, now - head.state.at) : undefined;
    const targetCount = getInitialShardCount(policy, contention);
    const shardCount = limitShardCount(targetCount, 1, counter, policy, { now, cost, refundedUnits: 0 });
    // A refund does not advance `counter.at`, from which the next gap is measured.
    const heat = contention && contention.heat + Math.max(0, now - counter.at);
    return { shardCount, now, heat: heat || undefined, run: contention?.run || undefined };
  }
  const load = measureLoad(getEpoch(head, policy), events, now, head);
  const targetCount = head.nextShardCount ?? load.targetShardCount ?? head.width;
  const until = load.leaseEnd ?? getActiveLease(head, now)?.until;
  return {
    shardCount: limitShardCount(targetCount, head.width, counter, policy, { ...load, now, cost }),
    now,
    transactionMs: load.transactionMs,
    lease: until === undefined ? undefined : { until, used: getUsage(counter, policy, now) },
  };
}

function createShardHandle(
  ctx: MutationCtx,
  head: ShardedHead,
  request: CounterRequest,
  selection: ShardSelection,
  now: number,
): CounterHandle {
  const { shards, counter, sequence, retryTime } = selection;
  const time = clampTime(counter, now);
  /** An overdraft that `shards` have no capacity for. */
  let excessCost = 0;
  return {
    getRefusal(policy, cost) {
      const remaining = sumFreeUnits(shards);
      if (retryTime === undefined || cost <= remaining) return undefined;
      const decision = createDecision(counter, policy, now, false);
      return { ...decision, remaining, reason: "limit", retryAfter: retryTime - now, approximate: true };
    },

    consume(policy, cost, charges) {
      const decision = consume(counter, policy, now, cost);
      if (selection.isApproximate) decision.approximate = true;
      if (cost > 0) charges?.push({ amount: cost, receipt: createReceipt(counter, policy), time });
      const isHeld = charges !== undefined;
      let unassignedCost = cost;
      for (const shard of shards) {
        const amount = Math.min(unassignedCost, shard.freeUnits);
        if (amount === 0) continue;
        const lastEvent = shard.newEvents.at(-1);
        if (lastEvent?.isHeld === isHeld) lastEvent.amount += amount;
        else shard.newEvents.push({ time, amount, sequence, isHeld });
        shard.freeUnits -= amount;
        unassignedCost -= amount;
      }
      excessCost += unassignedCost;
      return decision;
    },

    async save() {
      await saveShards(ctx.db, head, selection);
      if (excessCost === 0) return { id: head._id, counter };
      const handle = await openCounter(ctx, head, { ...request, cost: excessCost, isForced: true }, now);
      handle.consume(request.policies[0], excessCost);
      return handle.save();
    },
  };
}

/**
 * Refunds `amount` of a hold with `charges`, of which `retainedCost` stays consumed. `shards` is the option of the
 * hold's limit. On a sharded counter the refund can go to any shard, so it conflicts no more than a check does.
 */
export async function refundDocumentCharges(
  ctx: MutationCtx,
  head: Head,
  charges: readonly DocumentCharge[],
  amount: number,
  retainedCost: number,
  shards: Policy["shards"],
): Promise<void> {
  const now = Date.now();
  const request = { policy: { ...getStoredPolicy(head), shards }, cost: 0, now };
  let remainingRefund = amount;
  const refunds = charges.flatMap((charge) => {
    const refund = { ...charge, amount: Math.min(remainingRefund, charge.amount) };
    remainingRefund -= refund.amount;
    return refund.amount > 0 ? refund : [];
  });

  const selection = isSharded(head) && (await selectShards(ctx, head, request));
  if (selection) {
    const { counter, sequence, isApproximate } = selection;
    for (const { amount, receipt, time: chargeTime = 0 } of refunds) {
      // The refund must sort after its charge, whatever the clocks. Without a snapshot `sequence` cannot ensure that.
      const time = Math.max(clampTime(counter, now), chargeTime + Number(isApproximate));
      selection.shards[0]!.newEvents.push({ time, amount, sequence, receipt });
    }
    return saveShards(ctx.db, head, selection);
  }
  const merged = await mergeShards(ctx.db, head);
  const appliedRefunds = refunds.filter(({ amount, receipt }) =>
    refundCharge(merged.counter, request.policy, amount, receipt, retainedCost),
  );
  if (appliedRefunds.length === 0) return;
  await writeCounter(ctx.db, head, head, request.policy, merged, selectLayout(head, merged, request));
}
