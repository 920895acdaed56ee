import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { createCounter } from "../../src/core/counter.ts";
import { consume } from "../../src/core/decision.ts";
import { MAX_SHARDS } from "../../src/core/limit.ts";
import {
  getInitialShardCount,
  getReserve,
  limitShardCount,
  measureLoad,
  selectShardIndex,
  updateContention,
} from "../../src/core/sharding/autoscaling.ts";
import { createArray } from "../support/collections.ts";
import { parsePolicy } from "../support/policy.ts";

const POLICY = parsePolicy({ limit: 1e6, window: "1h" });
const shardCounts = fc.integer({ min: 2, max: MAX_SHARDS });
const createEpoch = (shardCount, policy = POLICY) => ({
  head: createCounter(policy, 0),
  policy,
  shardCount,
  startedAt: 0,
});

/** Returns 2 s of events, `gapMs` apart, from transactions that each take `transactionMs`. */
const createEvents = (gapMs, transactionMs) =>
  createArray(Math.floor(2000 / gapMs), (index) => {
    const time = Math.floor(index * gapMs);
    return { time, amount: 1, sequence: 1 + Math.floor(time / transactionMs) };
  });
const getTarget = (shardCount, events, policy) =>
  measureLoad(createEpoch(shardCount, policy), events, 2000, {}).targetShardCount;

describe("getInitialShardCount", () => {
  const countShardsAfter = (gaps) => getInitialShardCount(POLICY, gaps.reduce(updateContention, { heat: 0, run: 0 }));

  test.for([1, 15, 40, 80, 150])("shards after back-to-back transactions of %d ms", (transactionMs) => {
    expect(countShardsAfter(createArray(10, () => transactionMs))).toBeGreaterThan(1);
  });

  test("never shards for writes that are in one transaction or 200 ms apart", async () => {
    const gaps = fc.array(fc.oneof(fc.constant(0), fc.integer({ min: 200, max: 1e6 })), { maxLength: 50 });
    await fc.assert(
      fc.property(gaps, (values) => countShardsAfter(values) === 1),
      { seed: 1 },
    );
  });
});

describe("measureLoad", () => {
  test("grants no lease and at most two shards to a sequential caller, however fast", async () => {
    const property = fc.property(shardCounts, fc.integer({ min: 1, max: 150 }), (shardCount, gapMs) => {
      const load = measureLoad(createEpoch(shardCount), createEvents(gapMs, gapMs), 2000, {});
      expect(load.leaseEnd).toBeUndefined();
      expect(load.targetShardCount).toBeLessThanOrEqual(2);
    });
    await fc.assert(property, { seed: 1 });
  });

  test("ends a lease within 1 s of the last overlap", async () => {
    const property = fc.property(fc.integer({ min: 2000, max: 4000 }), (now) => {
      expect(measureLoad(createEpoch(8), createEvents(10, 20), now, {}).leaseEnd ?? 0).toBeLessThan(3000);
    });
    await fc.assert(property, { seed: 1 });
  });

  test("targets more shards for more writes, and for slower transactions", () => {
    const [base, busier, slower] = [createEvents(8, 16), createEvents(2, 16), createEvents(8, 64)].map((events) =>
      getTarget(8, events),
    );
    expect(busier).toBeGreaterThan(base);
    expect(slower).toBeGreaterThan(base);
  });

  test("reaches a stable shard count within four steps under a steady load", async () => {
    const property = fc.property(shardCounts, fc.integer({ min: 1, max: 12 }), (initialCount, gapMs) => {
      const events = createEvents(gapMs, 25);
      const shardCount = createArray(4, () => events).reduce((count) => getTarget(count, events), initialCount);
      expect(getTarget(shardCount, events)).toBe(shardCount);
      expect(shardCount).toBeLessThanOrEqual(MAX_SHARDS);
    });
    await fc.assert(property, { seed: 1 });
  });

  test("unshards an idle counter by default, and keeps two shards of an explicit count", () => {
    const explicit = { ...POLICY, shards: 16 };
    const getIdleTarget = (policy) => measureLoad(createEpoch(16, policy), [], 5000, {}).targetShardCount;
    expect([getIdleTarget(POLICY), getIdleTarget(explicit)]).toEqual([1, 2]);
    expect(getTarget(2, createEvents(1, 25), explicit)).toBe(16);
  });
});

describe("limitShardCount", () => {
  const policy = parsePolicy({ limit: 100, window: "1h" });
  function getShardCount(usage, cost, lock) {
    const counter = { ...createCounter(policy, 0), lock };
    consume(counter, policy, 0, usage);
    return limitShardCount(64, 1, counter, policy, { now: 0, cost, refundedUnits: 0 });
  }

  test("gives each new shard capacity for a request", async () => {
    const property = fc.property(fc.integer({ min: 1, max: 150 }), fc.integer({ min: 1, max: 50 }), (usage, cost) => {
      expect(getShardCount(usage, cost)).toBeLessThanOrEqual(Math.max(1, (100 - usage) / cost));
    });
    await fc.assert(property, { seed: 1 });
  });

  test("does not shard a locked counter", () => {
    expect([getShardCount(1, 1), getShardCount(1, 1, { until: 1, count: 1 })]).toEqual([64, 1]);
  });
});

test.for([
  { algorithm: "fixed-window", limit: 1000 },
  { algorithm: "token-bucket", limit: 1000, refill: "interval" },
  { algorithm: "token-bucket", limit: 1000, maxWait: 100 },
  { algorithm: "token-bucket", limit: 10 },
  { algorithm: "sliding-window", limit: 10 },
])("getReserve is 0 for %j a second", (options) => {
  expect(getReserve(createEpoch(8, parsePolicy({ ...options, window: "1s" })), 1)).toBe(0);
});

test("selectShardIndex returns a valid index, and different ones in consecutive milliseconds", async () => {
  const random = fc.double({ min: 0, max: 1, maxExcluded: true, noNaN: true });
  const property = fc.property(shardCounts, fc.nat(), random, (shardCount, now, value) => {
    const index = selectShardIndex(shardCount, now, value);
    expect(createArray(shardCount, (item) => item)).toContain(index);
    expect(selectShardIndex(shardCount, now + 1, 0.5)).not.toBe(selectShardIndex(shardCount, now, 0.5));
  });
  await fc.assert(property, { seed: 1 });
});
