// How many shards a counter has, and when requests skip the snapshot of them. The invariant depends on nothing here:
// a poor choice costs conflicts or bytes, but never exceeds the limit.
import { getUsage, type Counter } from "../counter.ts";
import { MAX_SHARDS } from "../limit.ts";
import type { Policy } from "../policy.ts";
import { getAllocatableUnits, getEpochEnd, hasContinuousRefill, type Epoch } from "./allocation.ts";
import { findOverlaps, sumAmounts, type ShardEvent } from "./shardLog.ts";

/** A write sooner than this after the last one raises the contention score by the difference; a later one lowers it. */
const CONTENTION_INTERVAL_MS = 90;
const SHARDING_SCORE = 270;
/** Slow transactions that saturate a document commit at a steady pace: a run of gaps within this range. */
const MIN_RUN_GAP_MS = 60;
const MAX_RUN_GAP_MS = 190;
const SHARDING_RUN_LENGTH = 9;

/** The target is this many shards for each transaction in flight. */
const SHARDS_PER_TRANSACTION = 10;
/** The duration assumed for a transaction, unless overlaps show a longer one. */
const MIN_TRANSACTION_MS = 12;
/** A longer duration shows in overlaps often enough, or is a passing effect of queueing. */
const MAX_STORED_TRANSACTION_MS = 50;
/** The write rate is measured over this long, or over `MIN_RATE_SAMPLES` events if they span longer. */
const RATE_WINDOW_MS = 1500;
const MIN_RATE_SAMPLES = 12;
/** A counter with capacity for fewer requests than this is not sharded, so that a refusal reads one document. */
const MIN_SHARDED_REQUESTS = 4;

/** A lease ends this long after the overlap that justifies it, so a request 1 s after a burst gets an exact result. */
export const MAX_LEASE_MS = 950;
/** The usage stored with a lease does not change, so a lease is this short where that would be noticeable. */
const SHORT_LEASE_MS = 400;

/** The evidence that an unsharded counter is hot. `heat` is the contention score, and `run` the length of a run. */
export type Contention = { heat: number; run: number };

/** Returns the contention after a write `gapMs` after the last. */
export function updateContention({ heat = 0, run = 0 }: Partial<Contention>, gapMs: number): Contention {
  // Writes at the same time are in one transaction, so they cannot conflict.
  if (gapMs <= 0) return { heat, run };
  return {
    heat: Math.min(SHARDING_SCORE, Math.max(0, heat + CONTENTION_INTERVAL_MS - gapMs)),
    run: gapMs >= MIN_RUN_GAP_MS && gapMs <= MAX_RUN_GAP_MS ? run + 1 : 0,
  };
}

/** What a head stores of earlier measurements. */
export type StoredLoad = { lease?: { until: number }; transactionMs?: number };

/** What the events of an epoch show about recent traffic. */
export type Load = {
  /** The shard count that suits the load. Undefined if there are too few events to tell. */
  targetShardCount?: number;
  /** Transactions overlapped recently, so others are probably in flight. */
  hasOverlap: boolean;
  /** The end of the lease that a write may start now, if any. */
  leaseEnd?: number;
  /** The duration of a transaction, if it is much longer than assumed. */
  transactionMs?: number;
  refundedUnits: number;
};

/** Returns whether `events`, which `shardCount` shards received, came at over twice the intended rate. */
export function isSaturated(
  events: readonly ShardEvent[],
  shardCount: number,
  now: number,
  stored: StoredLoad,
): boolean {
  const oldestEvent = events.at(-(2 * shardCount + 2));
  return oldestEvent !== undefined && now - oldestEvent.time < 8 * (stored.transactionMs ?? MIN_TRANSACTION_MS);
}

/** Measures the load from the sorted `events` of `epoch`. */
export function measureLoad(epoch: Epoch, events: readonly ShardEvent[], now: number, stored: StoredLoad): Load {
  const recentEvents = events.filter(({ time }) => time > now - RATE_WINDOW_MS);
  const samples = events.slice(-Math.max(recentEvents.length, MIN_RATE_SAMPLES));
  const overlaps = findOverlaps(samples);
  const overlapMs = Math.max(MIN_TRANSACTION_MS, ...overlaps.map(({ startTime, endTime }) => endTime - startTime));
  const transactionMs = Math.max(overlapMs, 0.95 * (stored.transactionMs ?? 0));
  const isContended = overlaps.length > 0 || (stored.lease?.until ?? 0) > now - RATE_WINDOW_MS;
  const targetShardCount = getTargetShardCount(epoch, {
    sampleCount: samples.length,
    sampledMs: Math.max(1, now - (events.at(-samples.length - 1)?.time ?? epoch.startedAt)),
    transactionMs,
    isContended,
    // While mutations queue, few commit each second, but those that share a snapshot write most shards.
    isOverloaded:
      (isContended && isSaturated(events, epoch.shardCount, now, stored)) ||
      overlaps.some(({ count }) => count >= Math.max(4, epoch.shardCount / 2)),
  });

  const maxLeaseMs = sumAmounts(recentEvents) < epoch.policy.capacity / 1000 ? MAX_LEASE_MS : SHORT_LEASE_MS;
  const leaseEnd = Math.min(now + maxLeaseMs, (overlaps.at(-1)?.endTime ?? -Infinity) + MAX_LEASE_MS);
  const hasOverlap = leaseEnd >= now + SHORT_LEASE_MS;
  return {
    targetShardCount,
    hasOverlap,
    // Writing a lease conflicts with every transaction in flight, which is too many if they are slow.
    leaseEnd: hasOverlap && overlapMs < SHORT_LEASE_MS / 4 ? leaseEnd : undefined,
    transactionMs:
      transactionMs > 2 * MIN_TRANSACTION_MS ? Math.min(MAX_STORED_TRANSACTION_MS, transactionMs) : undefined,
    refundedUnits: sumAmounts(recentEvents.filter(({ receipt }) => receipt !== undefined)),
  };
}

type LoadSample = {
  sampleCount: number;
  sampledMs: number;
  transactionMs: number;
  isContended: boolean;
  isOverloaded: boolean;
};

function getTargetShardCount(
  { shardCount, policy: { shards } }: Epoch,
  { sampleCount, sampledMs, transactionMs, isContended, isOverloaded }: LoadSample,
): number | undefined {
  if (isContended && shards !== "auto") return shards;
  // Overloaded shards hide the load that they fail, and each merge stalls all requests, so grow in one step.
  if (isOverloaded) return MAX_SHARDS;
  // Each event in a shard of its own adds a document to the snapshot, so a wide counter is judged on fewer events.
  const isWide = shardCount > MIN_RATE_SAMPLES;
  if (sampleCount < (isWide ? 4 : MIN_RATE_SAMPLES) && sampledMs < 2 * RATE_WINDOW_MS) return undefined;
  const neededCount = (sampleCount / sampledMs) * transactionMs * SHARDS_PER_TRANSACTION;
  // The threshold is lower for a counter that has settled on a few shards, so that it does not alternate.
  if (shards === "auto" && neededCount < (isWide ? 1.7 : 1.1)) return 1;
  // Two shards suffice to detect when transactions begin to overlap.
  if (!isContended) return 2;
  // A burst can stall in the deployment's queue, so a short sample can understate the load.
  const isTooWide = neededCount < shardCount / 2 && sampledMs > RATE_WINDOW_MS / 2;
  if (!isTooWide && neededCount <= shardCount * 1.5) return shardCount;
  return Math.min(MAX_SHARDS, Math.max(2, Math.round(neededCount)));
}

/** Returns the shard count for an unsharded counter. It starts high, because a shard costs nothing until written. */
export function getInitialShardCount({ shards }: Policy, contention: Contention = { heat: 0, run: 0 }): number {
  if (shards !== "auto") return shards;
  return contention.heat >= SHARDING_SCORE || contention.run >= SHARDING_RUN_LENGTH ? MAX_SHARDS : 1;
}

/**
 * Returns `targetCount`, limited by the number of requests of `cost` that `counter` has capacity for, now or within a
 * short lease. A counter with `currentCount` shards is not reduced for that reason until it is nearly exhausted.
 */
export function limitShardCount(
  targetCount: number,
  currentCount: number,
  counter: Counter,
  policy: Policy,
  { now, cost, refundedUnits }: { now: number; cost: number; refundedUnits: number },
): number {
  if (policy.shards === 1 || policy.blockedUntil > now || (counter.lock?.until ?? 0) > counter.at) return 1;
  if (cost === 0) return targetCount;
  const isContinuous = hasContinuousRefill(policy);
  const freeUnits = policy.capacity - getUsage(counter, policy, isContinuous ? now + SHORT_LEASE_MS : now);
  if (freeUnits <= 0) return 1;
  const requestCount = Math.floor((freeUnits + refundedUnits) / cost);
  return requestCount < MIN_SHARDED_REQUESTS ? 1 : Math.min(targetCount, Math.max(currentCount, requestCount));
}

/** Returns whether the logs of `shardCount` shards cost more to read and rewrite than a merge does. */
export function areLogsFull(eventCount: number, shardCount: number): boolean {
  return eventCount >= shardCount * Math.min(32, shardCount + 4);
}

/** Returns whether no shard has any capacity until `epoch` ends, so that an overdraft can go to any of them. */
export function isOverdrawn(epoch: Epoch): boolean {
  return getAllocatableUnits(epoch, getEpochEnd(epoch) - 1) < -1;
}

/**
 * Returns the remaining capacity below which a request under a lease is refused unless its own shards have capacity.
 * Under overload, units become free one at a time, and requests that searched every shard would all conflict on each.
 */
export function getReserve({ policy, shardCount }: Epoch, cost: number): number {
  const refillPerSecond = (1000 * policy.limit) / policy.window;
  if (!hasContinuousRefill(policy) || policy.maxWait !== undefined || refillPerSecond <= 10 * cost) return 0;
  // A bucket keeps the tokens that it reserves, whereas a sliding window allows that many fewer in each window.
  const maxReserve = policy.capacity * (policy.algorithm === "token-bucket" ? 0.5 : 0.03);
  // On average, each shard has half a request's cost that no request can use.
  return Math.min(maxReserve, refillPerSecond / 4 + (shardCount * (cost - 1)) / 2);
}

/**
 * Returns a shard index for a request under a lease. It rotates with the clock, so that requests which overlap in time
 * rarely collide. `random` is in [0, 1).
 */
export function selectShardIndex(shardCount: number, now: number, random: number): number {
  const rotationMs = Math.min(shardCount, 16);
  return Math.floor((((now % rotationMs) + random) * shardCount) / rotationMs) % shardCount;
}
