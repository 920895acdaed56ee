import * as fc from "fast-check";
import { expect, test } from "vitest";
import { createCounter, createReceipt, getCounterExpiry, getUsage, refundCharge } from "../../../src/core/counter.ts";
import { consume } from "../../../src/core/decision.ts";
import { createArray } from "../../support/collections.ts";
import { parsePolicy } from "../../support/policy.ts";
import { createReferenceCounter } from "../../support/reference.ts";

const algorithm = "token-bucket";

test("a refund keeps the refill remainder, unless it fills the bucket", () => {
  const policy = parsePolicy({ algorithm, limit: 10, window: 1000 });
  const counter = createCounter(policy, 0);
  consume(counter, policy, 0, 4);
  const firstReceipt = createReceipt(counter, policy);
  consume(counter, policy, 60, 1);
  const secondReceipt = createReceipt(counter, policy);
  refundCharge(counter, policy, 1, secondReceipt);
  expect(getCounterExpiry(counter, policy)).toBe(400);
  refundCharge(counter, policy, 4, firstReceipt);
  expect(consume(counter, policy, 70, 1).resetAt).toBe(170);
});

test("a bucket with 500 open holds stores 128 low-water marks, and refunds a part of each hold exactly", () => {
  const policy = parsePolicy({ algorithm, limit: 1, capacity: 1e6, window: "1d" });
  const counter = createCounter(policy, 0);
  const receipts = createArray(500, (now) => {
    consume(counter, policy, now, 10);
    return createReceipt(counter, policy);
  });
  expect(counter.lows).toHaveLength(2 * 128);
  for (const receipt of receipts.toReversed()) refundCharge(counter, policy, 4, receipt, 6);
  expect(getUsage(counter, policy, 500)).toBe(3000);
});

/**
 * Sends random requests under a continuous and an interval policy, as during a rolling deploy. After each one, calls
 * `inspect` with the bucket's usage minus that of a continuous bucket with the higher of the two limits.
 */
function runModeSwitches(continuousLimit, intervalLimit, inspect) {
  const window = 10_000;
  const maxLimit = Math.max(continuousLimit, intervalLimit);
  const step = fc.record({
    elapsedMs: fc.oneof({ weight: 4, arbitrary: fc.nat(200) }, { weight: 1, arbitrary: fc.nat(window) }),
    cost: fc.integer({ min: 1, max: maxLimit }),
    policy: fc.constantFrom(
      parsePolicy({ algorithm, window, limit: continuousLimit }),
      parsePolicy({ algorithm, window, limit: intervalLimit, refill: "interval" }),
    ),
  });
  const property = fc.property(fc.array(step, { minLength: 1, maxLength: 60, size: "max" }), (steps) => {
    const counter = createCounter(steps[0].policy, 0);
    const reference = createReferenceCounter({ algorithm, limit: maxLimit, window });
    let now = 0;
    for (const { elapsedMs, cost, policy } of steps) {
      now += elapsedMs;
      consume(counter, policy, now, cost);
      reference.consume(now, cost);
      inspect(getUsage(counter, policy, now) - reference.getUsage(now));
    }
  });
  return fc.assert(property, { seed: 1, numRuns: 300 });
}

// An interval refill also returns the tokens that were consumed just before it, so it can lead by one window.
test.for([
  [60, 60],
  [1000, 1],
  [1, 1000],
])(
  "alternating a continuous limit of %d and an interval limit of %d refills at most one window ahead",
  async ([continuousLimit, intervalLimit]) => {
    await runModeSwitches(continuousLimit, intervalLimit, (excessUsage) => {
      expect(excessUsage + intervalLimit).toBeGreaterThanOrEqual(0);
    });
  },
);

test("alternating refill modes at a limit of 60 refills at most one window and one token behind", async () => {
  await runModeSwitches(60, 60, (excessUsage) => expect(excessUsage).toBeLessThanOrEqual(61));
});
