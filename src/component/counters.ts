// Reads, writes and deletes whole counters: a head document and its shards.
import { internal } from "../../_generated/api.ts";
import type { Doc, Id } from "../../_generated/dataModel.ts";
import type { DatabaseReader, DatabaseWriter, MutationCtx } from "../../_generated/server.ts";
import { getWindowId, type FixedWindowState } from "../core/algorithms/fixedWindow.ts";
import type { Counter, CounterKey } from "../core/counter.ts";
import { createPolicy, decodeKind, encodeKind, type Policy } from "../core/policy.ts";
import { getCountedPolicies, type Policies } from "../core/resolve.ts";
import { mergeShardStates } from "../core/sharding/format1.ts";
import { replayEvents, sortEvents, type ShardEvent } from "../core/sharding/shardLog.ts";
import { decodeEvents, decodeState, encodeState } from "./encoding.ts";

export type Head = Doc<"counters">;
export type ShardedHead = Head & { width: number; epoch: number };
export type Shard = Doc<"shards">;

/** Keeps a batch of 64 counters within Convex's limit of 4,096 index ranges in a transaction. */
export const MAX_SHARD_WRITES = 24;

export function isSharded(head: Head | null): head is ShardedHead {
  return head?.width !== undefined;
}

/** Returns whether the shards of `head` store states instead of logs. */
export function isFormat1(head: ShardedHead): boolean {
  return head.shards !== undefined;
}

export function findHead(db: DatabaseReader, { tenantId, key }: CounterKey, policy: Policy): Promise<Head | null> {
  return db
    .query("counters")
    .withIndex("by_key", (q) =>
      q
        .eq("tenantId", tenantId)
        .eq("key", key)
        .eq("name", policy.name)
        .eq("rule", policy.rule)
        .eq("kind", encodeKind(policy)),
    )
    .unique();
}

export function findShard(db: DatabaseReader, head: Head, index: number): Promise<Shard | null> {
  return db
    .query("shards")
    .withIndex("by_head", (q) => q.eq("head", head._id).eq("slot", index))
    .unique();
}

/** Returns at most 256 documents, of any epoch. */
function findShards(db: DatabaseReader, headId: Id<"counters">, endIndex = Infinity): Promise<Shard[]> {
  return db
    .query("shards")
    .withIndex("by_head", (q) => q.eq("head", headId).lt("slot", endIndex))
    .collect();
}

/** Returns the state in `head`, without the events in its shards. */
export function decodeCounter({ state, limit, lock }: Head): Counter {
  return { ...decodeState(state, limit), lock };
}

/** A whole counter. If it is sharded, also its shard documents of any epoch, and the sorted events of the current one. */
export type MergedCounter = { counter: Counter; shards?: Shard[]; events: ShardEvent[] };

/**
 * Reads every shard of `head`, so the transaction conflicts with a write to any of them. Without `endIndex` it also
 * reads the surplus shards of earlier epochs, which `writeCounter` needs.
 */
export async function mergeShards(db: DatabaseReader, head: Head, endIndex?: number): Promise<MergedCounter> {
  const counter = decodeCounter(head);
  if (!isSharded(head)) return { counter, events: [] };
  const policy = getStoredPolicy(head);
  const shards = await findShards(db, head._id, endIndex);
  const currentShards = shards.filter(({ epoch }) => epoch === head.epoch);
  if (isFormat1(head)) {
    const states = currentShards.map(({ state }) => decodeState(state!, head.limit));
    return { counter: mergeShardStates(counter, states, policy, head.width), shards, events: [] };
  }
  const events = sortEvents(currentShards.map(({ log }) => decodeEvents(log!, head.state.at)));
  return { counter: replayEvents(counter, events, policy), shards, events };
}

/** Returns the exact state of the whole counter. */
export async function readMergedCounter(db: DatabaseReader, head: Head): Promise<Counter> {
  return (await mergeShards(db, head, head.width)).counter;
}

/** Returns the whole counter that `policy` consumes from, or null if there is none. */
export async function readCounter(db: DatabaseReader, counterKey: CounterKey, policy: Policy): Promise<Counter | null> {
  const head = policy.bypass ? null : await findHead(db, counterKey, policy);
  return head && readMergedCounter(db, head);
}

/** Returns the limits that `head` was last written with. */
export function getStoredLimits({
  limit,
  capacity = limit,
  state,
}: Head): Pick<Policy, "limit" | "capacity" | "stepped"> {
  return { limit, capacity, stepped: "batch" in state };
}

/** Returns a policy that suffices to interpret the state of `head`, for a caller that has no request. */
export function getStoredPolicy(head: Head): Policy {
  return createPolicy({ name: head.name, rule: head.rule, ...decodeKind(head.kind), ...getStoredLimits(head) });
}

/** How a counter is stored from `now` on. */
export type Layout = { shardCount: number; now: number } & Pick<Head, "heat" | "run" | "lease" | "transactionMs">;

/**
 * Stores a merged counter in its head document. That ends the epoch, which empties every shard. Without a `layout` the
 * counter is left unsharded. Surplus shards are deleted, up to `MAX_SHARD_WRITES` at a time.
 */
export async function writeCounter(
  db: DatabaseWriter,
  head: Head | null,
  { tenantId, key }: CounterKey,
  policy: Policy,
  { counter, shards }: MergedCounter,
  { shardCount, now, heat, run, lease, transactionMs }: Layout = { shardCount: 1, now: 0 },
): Promise<Id<"counters">> {
  const width = shardCount > 1 ? shardCount : undefined;
  const surplusShards = shards?.filter(({ slot }) => slot >= (width ?? 0)) ?? [];
  for (const { _id } of surplusShards.slice(0, MAX_SHARD_WRITES)) await db.delete("shards", _id);
  const lastEpoch = shards && !width && surplusShards.length <= MAX_SHARD_WRITES ? undefined : head?.epoch;

  const { name, rule, limit, capacity } = policy;
  const document = {
    tenantId,
    key,
    name,
    rule,
    kind: encodeKind(policy),
    limit,
    capacity: capacity === limit ? undefined : capacity,
    state: encodeState(counter, policy),
    lock: counter.lock,
    ...(width
      ? { width, epoch: Math.max(now, (lastEpoch ?? 0) + 1), lease, transactionMs }
      : { epoch: lastEpoch, heat, run }),
  };
  if (!head) return db.insert("counters", document);
  await db.replace("counters", head._id, document);
  return head._id;
}

/** Stores the `merged` state of a counter in its head, and leaves it unsharded. */
export async function unshardCounter(db: DatabaseWriter, head: Head, merged: MergedCounter): Promise<void> {
  await writeCounter(db, head, head, getStoredPolicy(head), merged);
}

/** Raises the stored limit of a fixed window. That only adds to the capacity of each shard, so it reads none. */
export async function raiseLimit(db: DatabaseWriter, head: Head, limit: number): Promise<void> {
  await db.patch("counters", head._id, { limit });
}

/** Moves the end of a fixed window to `endsAt`, and keeps its usage and its id. Reads no shard. */
export async function moveWindowEnd(db: DatabaseWriter, head: Head, endsAt: number): Promise<void> {
  const state = head.state as FixedWindowState;
  await db.patch("counters", head._id, { state: { ...state, endsAt, originalEndsAt: getWindowId(state) } });
}

export async function deleteShards(db: DatabaseWriter, headId: Id<"counters">): Promise<void> {
  const shards = await findShards(db, headId);
  for (const { _id } of shards) await db.delete("shards", _id);
}

/** Deletes the head now and its shards in a scheduled function, because reading them would conflict with requests. */
export async function deleteCounter(ctx: MutationCtx, head: Head): Promise<void> {
  await ctx.db.delete("counters", head._id);
  if (head.epoch !== undefined) await ctx.scheduler.runAfter(0, internal.purge.dropShards, { head: head._id });
}

/** Deletes the counters that a request consumes from. */
export async function resetCounters(ctx: MutationCtx, request: Policies & { counterKey: CounterKey }): Promise<void> {
  for (const policy of getCountedPolicies(request)) {
    const head = await findHead(ctx.db, request.counterKey, policy);
    if (head) await deleteCounter(ctx, head);
  }
}
