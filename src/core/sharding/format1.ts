// In format 1 a shard stored an algorithm state instead of a log. The first write to such a counter merges it.
import { fromEntries, toEntries } from "../algorithms/cumulativeLog.ts";
import type { FixedWindowState } from "../algorithms/fixedWindow.ts";
import type { SlidingWindowState } from "../algorithms/slidingWindow.ts";
import { applyRefill, trimLowWaterMarks, type TokenBucketState } from "../algorithms/tokenBucket.ts";
import type { Counter } from "../counter.ts";
import type { Policy } from "../policy.ts";
import { getShardPolicy } from "./allocation.ts";

/** Returns one counter with the usage of `head` and `shards`. May modify `head`. */
export function mergeShardStates(head: Counter, shards: Counter[], policy: Policy, shardCount: number): Counter {
  const at = Math.max(head.at, ...shards.map((shard) => shard.at));
  if ("endsAt" in head) {
    return { ...head, at, used: (shards as FixedWindowState[]).reduce((sum, { used }) => sum + used, head.used) };
  }
  if ("hits" in head) {
    const entries = [head, ...(shards as SlidingWindowState[])].flatMap(({ hits }) => toEntries(hits));
    return { ...head, at, hits: fromEntries(entries) };
  }
  const buckets = (shards as TokenBucketState[]).toSorted((a, b) => a.at - b.at);
  const shardPolicy = getShardPolicy(head, policy, shardCount);
  if (at <= shardPolicy.refillFrom || policy.stepped) {
    // No shard has refilled yet, so the sum is exact.
    applyRefill(head, policy, at);
    for (const bucket of buckets) addBucket(head, bucket, policy.window);
    return head;
  }
  // From its last write on, each shard adds its usage and its fraction of the refill rate to the total.
  const total: TokenBucketState = { at: 0, used: 0, part: 0, rate: 0 };
  buckets.forEach((bucket, index) => {
    total.rate = head.rate * (shardCount - buckets.length + index);
    applyRefill(total, { ...shardPolicy, limit: total.rate }, bucket.at);
    addBucket(total, bucket, shardPolicy.window);
  });
  return { ...total, part: Math.floor(total.part / shardCount), rate: head.rate, lock: head.lock };
}

function addBucket(total: TokenBucketState, bucket: TokenBucketState, window: number): void {
  const part = total.part + bucket.part;
  total.used += bucket.used - Math.floor(part / window);
  total.part = part % window;
  if (!bucket.lows) return;
  total.lows = trimLowWaterMarks(fromEntries([...toEntries(total.lows ?? []), ...toEntries(bucket.lows)]));
}
