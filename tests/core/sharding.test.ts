import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { createCounter, createReceipt, getUsage, refundCharge } from "../../src/core/counter.ts";
import { consume, getStatus } from "../../src/core/decision.ts";
import { getAllocatableUnits, getEpochEnd, getFreeUnits } from "../../src/core/sharding/allocation.ts";
import { mergeShardStates } from "../../src/core/sharding/format1.ts";
import { findOverlaps, replayEvents, sortEvents } from "../../src/core/sharding/shardLog.ts";
import { createArray, sum } from "../support/collections.ts";
import { parsePolicy } from "../support/policy.ts";
import { LIMIT_VARIANTS } from "../support/simulator/variants.ts";
import { START_TIME } from "../support/time.ts";

const createSteps = (maxLength) =>
  fc.array(
    fc.record({
      waitMs: fc.oneof(fc.nat(3), fc.nat(400)),
      index: fc.nat(7),
      cost: fc.integer({ min: 1, max: 40 }),
      refundedHold: fc.option(fc.nat(), { freq: 2 }),
    }),
    { minLength: 1, maxLength, size: "max" },
  );
const scenario = fc.record({
  limit: fc.integer({ min: 10, max: 200 }),
  window: fc.constantFrom(500, 4000, 60_000),
  shardCount: fc.integer({ min: 2, max: 8 }),
  headSteps: createSteps(12),
  shardSteps: createSteps(80),
});

/**
 * Applies `headSteps` to a head, which may overdraw it, then `shardSteps` to its shards, each within its free units.
 * Applies all of them to an unsharded counter too, and calls `verify` after each shard step.
 */
function runEpoch(variant, { limit, window, shardCount, headSteps, shardSteps }, verify) {
  const policy = parsePolicy({ ...variant, limit, window });
  const unsharded = createCounter(policy, START_TIME);
  const holds = [];
  let now = START_TIME;
  function applyStep({ refundedHold }, cost) {
    if (refundedHold !== null && holds.length > 0) {
      const [hold] = holds.splice(refundedHold % holds.length, 1);
      refundCharge(unsharded, policy, hold.amount, hold.receipt);
      return hold;
    }
    if (cost === 0) return undefined;
    consume(unsharded, policy, now, cost);
    holds.push({ amount: cost, receipt: createReceipt(unsharded, policy) });
    return { amount: cost, isHeld: true };
  }
  for (const step of headSteps) {
    now += step.waitMs;
    applyStep(step, step.cost);
  }

  const epoch = { head: structuredClone(unsharded), policy, shardCount, startedAt: now };
  const logs = createArray(shardCount, () => []);
  for (const [stepIndex, step] of shardSteps.entries()) {
    now += step.waitMs;
    if (now >= getEpochEnd(epoch)) return;
    const index = step.index % shardCount;
    const event = applyStep(step, Math.min(step.cost, getFreeUnits(epoch, index, logs[index], now)));
    if (event) logs[index].push({ ...event, time: now, sequence: stepIndex + 1 });
    verify({ epoch, logs, unsharded, now });
  }
}

describe.for(LIMIT_VARIANTS)("%j", (variant) => {
  test("getFreeUnits of all shards never sums to more than the remaining capacity", async () => {
    const property = fc.property(scenario, (input) =>
      runEpoch(variant, input, ({ epoch, logs, unsharded, now }) => {
        const freeUnits = sum(logs.map((log, index) => getFreeUnits(epoch, index, log, now)));
        expect(freeUnits).toBeLessThanOrEqual(getStatus(unsharded, epoch.policy, now).remaining);
      }),
    );
    await fc.assert(property, { seed: 1, numRuns: Number(process.env.SCENARIOS ?? 300) });
  });

  test("replayEvents gives the status of an unsharded counter", async () => {
    const property = fc.property(scenario, (input) =>
      runEpoch(variant, input, ({ epoch: { head, policy }, logs, unsharded, now }) => {
        const merged = replayEvents(structuredClone(head), sortEvents(logs), policy);
        expect(getStatus(merged, policy, now)).toEqual(getStatus(unsharded, policy, now));
      }),
    );
    await fc.assert(property, { seed: 1, numRuns: 100 });
  });

  test("getFreeUnits of empty shards sums to the allocatable units", async () => {
    const limits = fc.oneof(fc.integer({ min: 2, max: 600 }), fc.integer({ min: 2, max: 1e12 }));
    const property = fc.property(limits, fc.integer({ min: 2, max: 256 }), (limit, shardCount) => {
      const policy = parsePolicy({ ...variant, limit, window: "1h" });
      const epoch = { head: createCounter(policy, START_TIME), policy, shardCount, startedAt: START_TIME };
      consume(epoch.head, policy, START_TIME, 1);
      const freeUnits = createArray(shardCount, (index) => getFreeUnits(epoch, index, [], START_TIME));
      expect(sum(freeUnits)).toBe(getAllocatableUnits(epoch, START_TIME));
    });
    await fc.assert(property, { seed: 1, numRuns: 50 });
  });
});

test("findOverlaps reports equal sequences, except within one transaction and among writes without a snapshot", () => {
  const events = [
    [0, 1],
    [10, 2],
    [10, 2],
    [20, 0],
    [21, 0],
    [30, 3],
    [37, 3],
  ].map(([time, sequence]) => ({ time, sequence, amount: 1 }));
  expect(findOverlaps(events)).toEqual([{ startTime: 30, endTime: 37, count: 2 }]);
});

describe("mergeShardStates", () => {
  const policy = parsePolicy({ algorithm: "token-bucket", limit: 1000, window: 70_000 });
  const createBucket = (at, used, part = 0) => ({ at, used, part, rate: 1000 });

  test("sums the shards of a bucket whose head has not refilled", () => {
    const merged = mergeShardStates(createBucket(0, 50), [createBucket(70, 7), createBucket(140, 9)], policy, 4);
    expect(getUsage(merged, policy, 140)).toBe(64);
  });

  test("gives the refill of a bucket's idle shards to the others", () => {
    const merged = mergeShardStates(createBucket(0, 1), [createBucket(70, 40), createBucket(1470, 1)], policy, 4);
    // Three of the four shards refill 15 tokens in 1.4 s, and from then on the whole rate applies.
    expect(getStatus(merged, policy, 1470)).toMatchObject({ remaining: 974, resetAt: 1470 + 26 * 70 });
  });

  test("rounds the refill remainder down", () => {
    const merged = mergeShardStates(createBucket(0, 1), [createBucket(500, 1, 5)], policy, 4);
    expect(merged).toMatchObject({ used: 1, part: 1 });
  });

  test("interleaves the hits of a sliding window", () => {
    const sliding = parsePolicy({ algorithm: "sliding-window", limit: 100, window: 1000 });
    const createLog = (...hits) => ({ at: hits.at(-2), start: 0, hits });
    const merged = mergeShardStates(createLog(0, 1), [createLog(10, 2, 30, 6), createLog(20, 8)], sliding, 2);
    expect([999, 1000, 1010, 1020, 1030].map((time) => getUsage(merged, sliding, time))).toEqual([15, 14, 12, 4, 0]);
  });
});
