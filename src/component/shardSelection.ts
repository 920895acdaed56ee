// Finds shards with capacity for a request, and appends to them. Only those shards enter the transaction's read set.
import { internal } from "../../_generated/api.ts";
import type { DatabaseWriter, MutationCtx } from "../../_generated/server.ts";
import { modulo } from "../core/arithmetic.ts";
import { clampTime, getUsage, type Counter } from "../core/counter.ts";
import { MAX_SHARDS } from "../core/limit.ts";
import type { Policy } from "../core/policy.ts";
import { getEpochEnd, getFreeUnits, MAX_EPOCH_MS, type Epoch } from "../core/sharding/allocation.ts";
import {
  areLogsFull,
  getReserve,
  isOverdrawn,
  isSaturated,
  MAX_LEASE_MS,
  limitShardCount,
  measureLoad,
  selectShardIndex,
} from "../core/sharding/autoscaling.ts";
import { replayEvents, sortEvents, type ShardEvent } from "../core/sharding/shardLog.ts";
import {
  decodeCounter,
  findShard,
  MAX_SHARD_WRITES,
  readMergedCounter,
  isFormat1,
  isSharded,
  getStoredPolicy,
  type Head,
  type Shard,
  type ShardedHead,
} from "./counters.ts";
import { decodeEvents, encodeEvents } from "./encoding.ts";

/** A shard that the transaction has read. */
type LoadedShard = {
  index: number;
  document: Shard | null;
  log: ShardEvent[];
  freeUnits: number;
  newEvents: ShardEvent[];
};

export type ShardSelection = {
  shards: LoadedShard[];
  /** The whole counter, from a snapshot or from the lease. */
  counter: Counter;
  isApproximate: boolean;
  /** The sequence of new events. */
  sequence: number;
  /** Set if `shards` lack capacity and the counter is below its reserve: when they will have capacity. */
  retryTime?: number;
  /** Stored together with the new events. */
  headPatch?: Pick<Head, "lease" | "nextShardCount">;
};

/** `cost` is 0 for a refund. */
export type ShardRequest = { policy: Policy; cost: number; now: number; isForced?: boolean };

export function getEpoch(head: ShardedHead, policy: Policy): Epoch {
  return { head: decodeCounter(head), policy, shardCount: head.width, startedAt: head.epoch };
}

/** Returns the lease of `head` if it is in force. One from a clock that has since stepped back is not. */
export function getActiveLease({ lease }: Head, now: number): Head["lease"] {
  return lease && now < lease.until && now > lease.until - 2 * MAX_LEASE_MS ? lease : undefined;
}

/** The state of one call to `selectShards`. */
type ShardSearch = ShardRequest & {
  ctx: MutationCtx;
  head: ShardedHead;
  epoch: Epoch;
  lease: Head["lease"];
  shards: LoadedShard[];
  /** No shard has capacity, so a forced cost can go to any of them. */
  isOverdraft: boolean;
};

/** Returns undefined if the request must merge the shards instead. */
export async function selectShards(
  ctx: MutationCtx,
  head: ShardedHead,
  request: ShardRequest,
): Promise<ShardSelection | undefined> {
  const { policy, cost, now, isForced = false } = request;
  if (isFormat1(head) || head.nextShardCount || policy.shards === 1) return undefined;
  const epoch = getEpoch(head, policy);
  if (clampTime(epoch.head, now) >= (cost > 0 ? getEpochEnd(epoch) : head.epoch + MAX_EPOCH_MS)) return undefined;

  const lease = getActiveLease(head, now);
  const search: ShardSearch = {
    ...request,
    ctx,
    head,
    epoch,
    lease,
    shards: [],
    isOverdraft: isForced && isOverdrawn(epoch),
  };
  // Without a lease the clock alone selects the first shard. It is frozen within a transaction, so a request reads
  // the writes of earlier requests in its transaction, which no snapshot shows.
  const shard = await openShard(
    search,
    lease ? selectShardIndex(head.width, now, Math.random()) : modulo(now, head.width),
  );
  if (search.isOverdraft) shard.freeUnits = cost;

  const canGrow = head.width < (policy.shards === "auto" ? MAX_SHARDS : policy.shards);
  const needsSnapshot = !lease || (canGrow && isSaturated(shard.log, 1, now, head));
  return (!needsSnapshot && (await selectWithoutSnapshot(search, lease.used))) || selectFromSnapshot(search);
}

/** Tries a second shard if the first lacks capacity. `usage` is the lease's estimate. */
async function selectWithoutSnapshot(search: ShardSearch, usage: number): Promise<ShardSelection | undefined> {
  const { epoch, shards, policy, cost, now } = search;
  if (sumFreeUnits(shards) < cost) {
    await openShard(search, (shards[0]!.index + 1 + getRandomIndex(epoch.shardCount - 1)) % epoch.shardCount);
  }
  const retryTime = findRetryTime(search, usage);
  if (!retryTime && sumFreeUnits(shards) < cost) return undefined;
  const maxUsage = search.isOverdraft ? usage : policy.capacity - sumFreeUnits(shards);
  const counter = withUsage(epoch.head, Math.min(usage, maxUsage), now);
  return { shards, counter, isApproximate: true, sequence: 0, retryTime };
}

async function selectFromSnapshot(search: ShardSearch): Promise<ShardSelection | undefined> {
  const { ctx, head, epoch, lease, shards, policy, cost, now } = search;
  const logs = await readCommittedLogs(ctx, head, shards[0]!.index);
  const mergeLogs = (): { events: ShardEvent[]; counter: Counter } => {
    for (const { index, log } of shards) logs[index] = log;
    const events = sortEvents(logs);
    return { events, counter: replayEvents(decodeCounter(head), events, policy) };
  };
  let { events, counter } = mergeLogs();
  const retryTime = findRetryTime(search, getUsage(counter, policy, now));
  if (retryTime) return { shards, counter, isApproximate: true, sequence: 0, retryTime };

  // Under a lease other requests go on writing, and a merge would conflict with them. So a routine merge waits until
  // the lease ends, when every request attempts it, and one that adds shards is announced in the head.
  const { targetShardCount = head.width, hasOverlap, leaseEnd, refundedUnits } = measureLoad(epoch, events, now, head);
  const targetCount = lease ? Math.max(targetShardCount, head.width) : targetShardCount;
  const sizingRequest = { now, cost: search.isOverdraft ? 0 : cost, refundedUnits };
  const shardCount = limitShardCount(targetCount, head.width, counter, policy, sizingRequest);
  if (lease ? shardCount < head.width : shardCount !== head.width || areLogsFull(events.length, head.width)) {
    return undefined;
  }

  const openCount = shards.length;
  if (!(await openFreeShards(search, logs))) return undefined;
  if (shards.length > openCount) ({ events, counter } = mergeLogs());
  const used = getUsage(counter, policy, now);
  // The compacted log of a sliding window can show more usage than the shards do.
  if (!search.isForced && cost > 0 && used + cost > policy.capacity) return undefined;

  const sequence = events.reduce((max, event) => Math.max(max, event.sequence), 0) + 1;
  const selection: ShardSelection = { shards, counter, isApproximate: hasOverlap || lease !== undefined, sequence };
  if (shardCount > head.width) selection.headPatch = { nextShardCount: shardCount };
  else if (leaseEnd && !lease) selection.headPatch = { lease: { until: leaseEnd, used } };
  return selection;
}

/** Opens shards that have capacity according to the snapshot `logs`. Returns whether they cover the cost. */
async function openFreeShards(search: ShardSearch, logs: readonly ShardEvent[][]): Promise<boolean> {
  const { epoch, lease, shards, cost, now } = search;
  // Earlier requests of this transaction filled shards in the same order, so their writes end at the first free unit.
  const requiredUnits = lease ? cost : Math.max(1, cost);
  if (sumFreeUnits(shards) >= requiredUnits) return true;

  const freeShards = Array.from({ length: epoch.shardCount }, (_, index) => ({
    index,
    freeUnits: getFreeUnits(epoch, index, logs[index] ?? [], now),
  })).filter(({ index, freeUnits }) => freeUnits > 0 && shards.every((shard) => shard.index !== index));
  const offset = lease ? getRandomIndex(freeShards.length) : modulo(now, freeShards.length);
  const candidates = [...freeShards.slice(offset), ...freeShards.slice(0, offset)].slice(0, MAX_SHARD_WRITES);
  if (sumFreeUnits([...shards, ...candidates]) < cost) return false;
  for (const { index } of candidates) if (sumFreeUnits(shards) < requiredUnits) await openShard(search, index);
  return sumFreeUnits(shards) >= cost;
}

/**
 * Returns when to retry a request that the open shards lack capacity for, if it is to be refused because a counter with
 * `usage` is below its reserve. That requires one of them to have capacity within a second.
 */
function findRetryTime(
  { epoch, lease, shards, policy, cost, now, isForced }: ShardSearch,
  usage: number,
): number | undefined {
  if (!lease || isForced || sumFreeUnits(shards) >= cost || policy.capacity - usage >= getReserve(epoch, cost)) {
    return undefined;
  }
  return [lease.until, now + 1000].find((time) =>
    shards.some(({ index, log }) => getFreeUnits(epoch, index, log, time) >= cost),
  );
}

/** Reads a shard within the transaction, and adds it to the search. */
async function openShard({ ctx, head, epoch, shards, now }: ShardSearch, index: number): Promise<LoadedShard> {
  const { document, log } = await readShard(ctx, head, index);
  const shard = { index, document, log, freeUnits: getFreeUnits(epoch, index, log, now), newEvents: [] };
  shards.push(shard);
  return shard;
}

/** Writes the new events of `selection`, and its `headPatch` if there are any. */
export async function saveShards(db: DatabaseWriter, head: ShardedHead, selection: ShardSelection): Promise<void> {
  const changedShards = selection.shards.filter(({ newEvents }) => newEvents.length > 0);
  for (const { index, document, log, newEvents } of changedShards) {
    const bytes = encodeEvents([...log, ...newEvents], head.state.at);
    const shard = { head: head._id, slot: index, epoch: head.epoch, log: bytes };
    await (document ? db.replace("shards", document._id, shard) : db.insert("shards", shard));
  }
  if (selection.headPatch && changedShards.length > 0) await db.patch("counters", head._id, selection.headPatch);
}

/** Returns the whole counter without the writes in flight. It conflicts with no more writes than a check does. */
export async function estimateCounter(ctx: MutationCtx, head: Head): Promise<Counter> {
  if (!isSharded(head) || isFormat1(head)) return readMergedCounter(ctx.db, head);
  const index = modulo(Date.now(), head.width);
  const logs = await readCommittedLogs(ctx, head, index);
  logs[index] = (await readShard(ctx, head, index)).log;
  return replayEvents(decodeCounter(head), sortEvents(logs), getStoredPolicy(head));
}

export function sumFreeUnits(shards: readonly { freeUnits: number }[]): number {
  return shards.reduce((sum, { freeUnits }) => sum + freeUnits, 0);
}

async function readShard(
  { db }: MutationCtx,
  head: ShardedHead,
  index: number,
): Promise<Pick<LoadedShard, "document" | "log">> {
  const document = await findShard(db, head, index);
  return { document, log: document?.epoch === head.epoch ? decodeEvents(document.log!, head.state.at) : [] };
}

/** Returns the committed logs by shard index, except at `skippedIndex`, and adds nothing to the read set. */
async function readCommittedLogs(ctx: MutationCtx, head: ShardedHead, skippedIndex: number): Promise<ShardEvent[][]> {
  const args = { head: head._id, epoch: head.epoch, shardCount: head.width, skippedIndex };
  const logs: ShardEvent[][] = [];
  for (const { index, log } of await ctx.runQuery(internal.shards.readLogs, args, { useStaleSnapshot: true })) {
    logs[index] = decodeEvents(log, head.state.at);
  }
  return logs;
}

/** Returns a counter in the same window or refill interval as `head`, with `usage` at `now`. */
function withUsage(head: Counter, usage: number, now: number): Counter {
  const at = Math.max(now, head.at);
  if ("hits" in head) return { at, start: 0, hits: usage > 0 ? [at, usage] : [] };
  return "part" in head && head.batch === undefined
    ? { at, used: usage, part: 0, rate: head.rate }
    : { ...head, used: usage };
}

function getRandomIndex(count: number): number {
  return Math.floor(Math.random() * count);
}
