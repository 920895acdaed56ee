// The invariant: the capacity that the head leaves free is divided among the shards, and no charge takes a shard above
// its part. So the total stays within the limit, although a request reads only the head and the shards that it writes.
import { findIndexAfterTime, getPrefixSum } from "../algorithms/cumulativeLog.ts";
import { getWindowId } from "../algorithms/fixedWindow.ts";
import { getAlgorithm } from "../algorithms/index.ts";
import { clampTime, createCounter, getUsage, type Counter } from "../counter.ts";
import type { Policy } from "../policy.ts";
import { sumAmounts, type ShardEvent } from "./shardLog.ts";

/** What stays constant between two merges of a sharded counter. */
export type Epoch = { head: Counter; policy: Policy; shardCount: number; startedAt: number };

export const MAX_EPOCH_MS = 10_000;
const MIN_SLIDING_EPOCH_MS = 3000;

/** Returns whether capacity returns a unit at a time, rather than at the end of a window or refill interval. */
export function hasContinuousRefill({ algorithm, stepped }: Policy): boolean {
  return algorithm !== "fixed-window" && !stepped;
}

/** Returns the time from which shards accept no charges: at the latest, when a window or refill interval ends. */
export function getEpochEnd({ head, policy, startedAt }: Epoch): number {
  const maxEnd = startedAt + MAX_EPOCH_MS;
  if ("endsAt" in head) return Math.min(maxEnd, head.endsAt);
  // A refund frees capacity in its shard only if the charge outlasts the epoch.
  if ("hits" in head) return Math.min(maxEnd, startedAt + Math.max(MIN_SLIDING_EPOCH_MS, policy.window / 2));
  if (!policy.stepped) return maxEnd;
  return Math.min(maxEnd, head.used > 0 ? head.at - head.part + policy.window : head.at);
}

/**
 * Returns the capacity of all shards together, which never decreases within an epoch. It is negative after an overdraft.
 * Without continuous refill it excludes one unit, so the request that exhausts the limit must merge the shards.
 */
export function getAllocatableUnits({ head, policy }: Epoch, now: number): number {
  return policy.capacity - getUsage(head, policy, now) - (hasContinuousRefill(policy) ? 0 : 1);
}

/** Returns the units that the shard at `index`, which has `log`, can still consume at `now`. */
export function getFreeUnits(epoch: Epoch, index: number, log: readonly ShardEvent[], now: number): number {
  const { head, policy, shardCount } = epoch;
  const allocatableUnits = getAllocatableUnits(epoch, now);
  if (allocatableUnits < 0) return 0;
  // The parts differ by at most 1, sum to `units`, and never decrease as it grows.
  const getShardUnits = (units: number): number => Math.ceil((units - index) / shardCount);
  const charges = log.filter(({ receipt }) => receipt === undefined);
  // A refund counts from the next millisecond, so that the requests of one transaction fill shards in one order.
  const refunds = log.filter(({ time, receipt }) => receipt !== undefined && time < now);

  if (!("part" in head) || policy.stepped) {
    const usage = sumAmounts(charges.filter(({ time }) => !("hits" in head) || time + policy.window > now));
    const refundedUnits = sumAmounts(refunds.filter(({ receipt }) => outlastsEpoch(epoch, receipt!)));
    return Math.max(0, getShardUnits(allocatableUnits) + refundedUnits - usage);
  }
  const shardPolicy = getShardPolicy(head, policy, shardCount);
  const shard = createCounter(policy, head.at);
  for (const { time, amount } of charges)
    getAlgorithm(policy).consume(shard, shardPolicy, clampTime(shard, time), amount);
  // A refund to a full bucket is lost, so the refunds of all shards together count only up to the usage of the head,
  // both now and at its lowest since each refunded charge.
  const lowWaterMarks = refunds.map(({ receipt }) =>
    receipt! > head.at ? head.used : getPrefixSum(head.lows ?? [], findIndexAfterTime(head.lows ?? [], receipt!)),
  );
  const refundedUnits = Math.min(sumAmounts(refunds), Math.floor(Math.min(...lowWaterMarks) / shardCount));
  const shardCapacity = Math.min(getShardUnits(policy.capacity), getShardUnits(allocatableUnits) + refundedUnits);
  return Math.max(0, shardCapacity - getUsage(shard, shardPolicy, now));
}

/** Returns whether the charge with `receipt` would count in full until the epoch ends, unless it was refunded. */
function outlastsEpoch(epoch: Epoch, receipt: number): boolean {
  const { head, policy } = epoch;
  if ("endsAt" in head) return receipt === getWindowId(head);
  return "hits" in head ? receipt + policy.window >= getEpochEnd(epoch) : receipt >= head.at - head.part;
}

/** The head of a bucket gets the whole refill until it is full. From then on each shard gets an equal fraction. */
export function getShardPolicy(head: Counter, policy: Policy, shardCount: number): Policy {
  return { ...policy, window: policy.window * shardCount, refillFrom: getAlgorithm(policy).getExpiry(head, policy) };
}
