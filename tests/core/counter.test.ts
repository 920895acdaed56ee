import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { createCounter, createReceipt, getLockOrBlockExpiry, getUsage, refundCharge } from "../../src/core/counter.ts";
import { consume, decide } from "../../src/core/decision.ts";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { parsePolicy } from "../support/policy.ts";
import { createReferenceCounter } from "../support/reference.ts";
import { START_TIME } from "../support/time.ts";

/**
 * Runs random holds and settles on one counter. After each settle, calls `inspect` with its usage, and with the usage of
 * a reference counter that was charged only the true costs. `minOpenHolds` holds open before the first one settles.
 */
function compareWithTrueCosts({ config, limits = [config.limit], refills = [], minOpenHolds = 0 }, inspect) {
  const step = fc.record({
    // An occasional long pause refills or expires a part of the open holds.
    elapsedMs: fc.oneof({ weight: 30, arbitrary: fc.nat(12) }, { weight: 1, arbitrary: fc.nat(config.window) }),
    cost: fc.integer({ min: 1, max: 30 }),
    limit: fc.constantFrom(...limits),
    refill: fc.constantFrom(undefined, ...refills),
    settleIndex: fc.option(fc.nat(500), { freq: 2 }),
    trueCost: fc.oneof(fc.constant(0), fc.nat(30)),
  });
  const steps = fc.array(step, { minLength: minOpenHolds + 1, maxLength: 2 * minOpenHolds + 60, size: "max" });
  // The reference has no mode switches, so with `refills` it is the fastest of the buckets that they combine.
  const getReferenceLimit = (limit) => (refills.length > 0 ? Math.max(...limits) : limit);

  const property = fc.property(steps, (steps) => {
    const [charges, openCharges] = [[], []];
    let [counter, policy, now] = [undefined, undefined, START_TIME];
    for (const { elapsedMs, cost, limit, refill, settleIndex, trueCost } of steps) {
      now += elapsedMs;
      if (settleIndex === null || openCharges.length === 0 || charges.length < minOpenHolds) {
        policy = parsePolicy({ ...config, limit, refill });
        counter ??= createCounter(policy, now);
        if (decide(counter, policy, now, cost).consumed === 0) continue;
        charges.push({ time: now, cost, limit, policy, receipt: createReceipt(counter, policy) });
        openCharges.push(charges.at(-1));
        continue;
      }
      const [charge] = openCharges.splice(settleIndex % openCharges.length, 1);
      const retainedCost = Math.min(charge.cost, trueCost);
      refundCharge(counter, charge.policy, charge.cost - retainedCost, charge.receipt, retainedCost);
      charge.cost = retainedCost;

      const reference = createReferenceCounter(config);
      for (const { time, cost, limit } of charges) reference.consume(time, cost, getReferenceLimit(limit));
      const lastCharge = charges.at(-1);
      inspect(getUsage(counter, lastCharge.policy, now), reference.getUsage(now, getReferenceLimit(lastCharge.limit)));
    }
  });
  return fc.assert(property, { seed: 1, numRuns: minOpenHolds > 0 ? 25 : 200 });
}

describe("refundCharge", () => {
  // Each limit is a multiple of the window, so every millisecond refills an integer number of tokens.
  const bucket = { algorithm: "token-bucket", limit: 50, window: 50, capacity: 5000 };
  const slidingWindow = { algorithm: "sliding-window", limit: 100, window: 50 };

  test.for([
    { config: slidingWindow },
    { config: slidingWindow, limits: [40, 100, 400] },
    { config: { ...slidingWindow, lockout: 20 } },
    { config: { ...slidingWindow, limit: 5000, window: 2000 }, minOpenHolds: 200 },
    { config: bucket },
    { config: bucket, limits: [50, 100, 400] },
    { config: { ...bucket, capacity: 60, lockout: 20 } },
    { config: { ...bucket, capacity: 30, maxWait: 100 }, limits: [50, 100] },
  ])("leaves exactly the usage of the true costs under %j", async (options) => {
    await compareWithTrueCosts(options, (usage, trueUsage) => expect(usage).toBe(trueUsage));
  });

  test.for([
    { config: bucket, minOpenHolds: 300 },
    { config: bucket, minOpenHolds: 300, limits: [50, 100, 150] },
    { config: { ...bucket, capacity: 30, maxWait: 5000 }, minOpenHolds: 300 },
  ])("never leaves less usage than the true costs after low-water marks were merged, under %j", async (options) => {
    await compareWithTrueCosts(options, (usage, trueUsage) => expect(usage).toBeGreaterThanOrEqual(trueUsage));
  });

  // A refund keeps the refill remainder, which the true costs alone might have started later.
  const slowBucket = { ...bucket, limit: 70, window: 900 };
  test.for([
    { config: slowBucket },
    { config: slowBucket, limits: [7, 70, 1300], minOpenHolds: 200 },
    { config: { ...slowBucket, capacity: 30, maxWait: 5000 }, limits: [7, 70, 1300] },
    { config: { ...slowBucket, capacity: 90, lockout: 50 } },
  ])("advances a fractional refill by less than one token under %j", async (options) => {
    await compareWithTrueCosts(options, (usage, trueUsage) => expect(usage).toBeGreaterThanOrEqual(trueUsage - 1));
  });

  test.for([
    { config: { ...slowBucket, window: 100 }, limits: [20], refills: ["interval"] },
    { config: { ...slowBucket, window: 100 }, limits: [1, 20], refills: ["interval"], minOpenHolds: 200 },
  ])("advances an interval refill by less than one window under %j", async (options) => {
    await compareWithTrueCosts(options, (usage, trueUsage) => expect(usage).toBeGreaterThanOrEqual(trueUsage - 20));
  });

  describe.for(ALGORITHM_NAMES)("with %s and a lockout", (algorithm) => {
    const config = { algorithm, limit: 20, window: 1000, lockout: [5000] };
    const policy = parsePolicy(config);

    /** Holds each cost until a lock starts, settles every hold, and returns whether the counter and reference are locked. */
    function settleOverlappingHolds(requests) {
      const [counter, reference] = [createCounter(policy, 0), createReferenceCounter(config)];
      const holds = requests.flatMap(({ cost, retainedFraction }) => {
        if (!decide(counter, policy, 0, cost).allowed) return [];
        return { cost, trueCost: Math.floor(cost * retainedFraction), receipt: createReceipt(counter, policy) };
      });
      for (const { cost, trueCost, receipt } of holds) {
        refundCharge(counter, policy, cost - trueCost, receipt, trueCost);
        reference.check(0, trueCost);
      }
      return {
        isLocked: getLockOrBlockExpiry(counter, policy, 0) > 0,
        isReferenceLocked: !reference.check(0, 0).allowed,
      };
    }

    // Holds of equal cost are interchangeable, so only distinct costs determine which one started the lock.
    const createRequests = (...fractions) =>
      fc.uniqueArray(
        fc.record({ cost: fc.integer({ min: 1, max: 9 }), retainedFraction: fc.constantFrom(...fractions) }),
        { minLength: 4, selector: ({ cost }) => cost },
      );

    test("removes a lock if and only if the fully refunded holds caused it", async () => {
      const property = fc.property(createRequests(0, 1, 1), (requests) => {
        const { isLocked, isReferenceLocked } = settleOverlappingHolds(requests);
        expect(isLocked).toBe(isReferenceLocked);
      });
      await fc.assert(property, { seed: 1, numRuns: 300 });
    });

    test("keeps a lock that the true costs of partly refunded holds would have started", async () => {
      const property = fc.property(createRequests(0.5, 0.9, 1), (requests) => {
        const { isLocked, isReferenceLocked } = settleOverlappingHolds(requests);
        expect(isLocked || !isReferenceLocked).toBe(true);
      });
      await fc.assert(property, { seed: 1, numRuns: 300 });
    });
  });
});

test("consume does not extend a lock that is in force", () => {
  const policy = parsePolicy({ limit: 1, window: 1000, lockout: [5000, 50_000] });
  const counter = createCounter(policy, 0);
  decide(counter, policy, 0, 1);
  expect(consume(counter, policy, 10, 4).lockedUntil).toBe(5000);
});
