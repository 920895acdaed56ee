import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { createCounter, getCounterExpiry, getUsage } from "../../src/core/counter.ts";
import { consume, decide, getRefusal } from "../../src/core/decision.ts";
import { MAX_DURATION_MS } from "../../src/core/duration.ts";
import { MAX_LIMIT } from "../../src/core/validation.ts";
import { parsePolicy } from "../support/policy.ts";
import { createReferenceCounter } from "../support/reference.ts";
import { START_TIME } from "../support/time.ts";

/** `capacity` is a multiple of the limit, and `maxWait` and `lockout` are fractions of the window. */
const VARIANTS = [
  { algorithm: "fixed-window" },
  { algorithm: "fixed-window", lockout: [0.5, 1] },
  { algorithm: "sliding-window" },
  { algorithm: "sliding-window", lockout: [0.5, 1] },
  { algorithm: "token-bucket" },
  { algorithm: "token-bucket", capacity: 2.5, lockout: [0.5, 1] },
  { algorithm: "token-bucket", capacity: 0.5, maxWait: 0.7 },
  { algorithm: "token-bucket", capacity: 2.5, refill: "interval" },
  { algorithm: "token-bucket", refill: "interval", maxWait: 0.7 },
];

const integerUpTo = (max) => fc.oneof(fc.integer({ min: 1, max: 20 }), fc.integer({ min: 1, max }), fc.constant(max));
const createFractionArbitrary = (min, max) => fc.integer({ min, max }).map((value) => value / 1000);

/** Generates limits and windows over their whole range, with intervals and costs in proportion to them. */
function createScenarios({ capacity, maxWait, lockout, ...options }) {
  const step = fc.tuple(
    createFractionArbitrary(-100, 700),
    createFractionArbitrary(0, 1100),
    createFractionArbitrary(500, 1000),
    fc.boolean(),
  );
  const steps = fc.array(step, { maxLength: 40, size: "max" });
  return fc
    .tuple(integerUpTo(MAX_LIMIT / Math.max(1, capacity ?? 1)), integerUpTo(MAX_DURATION_MS), steps)
    .map(([limit, window, steps]) => {
      let now = START_TIME;
      return {
        config: {
          ...options,
          limit,
          window,
          capacity: capacity && Math.ceil(limit * capacity),
          maxWait: maxWait && Math.ceil(window * maxWait),
          lockout: lockout?.map((fraction) => Math.ceil(window * fraction)),
        },
        steps: steps.map(([elapsedFraction, costFraction, limitFraction, isLimitChanged]) => ({
          now: (now += Math.round(elapsedFraction * window)),
          cost: Math.round(costFraction ** 3 * limit),
          limit: isLimitChanged ? Math.ceil(limit * limitFraction) : limit,
        })),
      };
    });
}

describe.for(VARIANTS)("decide under %j", (variant) => {
  const assertProperty = (predicate) =>
    fc.assert(fc.property(createScenarios(variant), predicate), { seed: 1, numRuns: 120 });

  test("returns the reference model's results while the limit changes and the clock steps back", async () => {
    await assertProperty(({ config, steps }) => {
      const [counter, reference] = [createCounter(parsePolicy(config), 0), createReferenceCounter(config)];
      for (const { now, cost, limit } of steps) {
        const policy = parsePolicy({ ...config, limit });
        const expected = reference.check(now, cost, limit);
        const consumed = expected.allowed ? cost : 0;
        expect(decide(counter, policy, now, cost)).toEqual({ ...expected, now, policy, consumed });
      }
    });
  });

  test("leaves the counter unchanged by a refusal, which ends after exactly retryAfter", async () => {
    await assertProperty(({ config, steps }) => {
      const counter = createCounter(parsePolicy(config), 0);
      for (const { now, cost, limit } of steps) {
        const policy = parsePolicy({ ...config, limit });
        const counterBefore = structuredClone(counter);
        const { retryAfter } = decide(counter, policy, now, cost);
        if (retryAfter === undefined) continue;
        expect(counter).toEqual(counterBefore);
        expect(getRefusal(counter, policy, now + retryAfter - 1, cost)).toMatchObject({ retryAfter: 1 });
        expect(getRefusal(counter, policy, now + retryAfter, cost)).toBeUndefined();
      }
    });
  });

  test("treats a counter as a new one from getCounterExpiry on, under any limit", async () => {
    await assertProperty(({ config, steps }) => {
      const basePolicy = parsePolicy(config);
      const counter = createCounter(basePolicy, 0);
      consume(counter, basePolicy, START_TIME, 1);
      for (const { now, cost } of steps) decide(counter, basePolicy, now, cost);
      const expiry = getCounterExpiry(counter, basePolicy);
      expect(counter.lock !== undefined || getUsage(counter, basePolicy, expiry - 1) > 0).toBe(true);
      const newCounter = createCounter(basePolicy, expiry);
      for (const { now, cost, limit } of steps) {
        const [policy, time] = [parsePolicy({ ...config, limit }), expiry + Math.max(0, now - START_TIME)];
        expect(decide(counter, policy, time, cost)).toEqual(decide(newCounter, policy, time, cost));
      }
    });
  });
});

test("decide refuses until the millisecond before blockedUntil, and counts from then on", () => {
  const policy = { ...parsePolicy({ limit: 2, window: 1000 }), blockedUntil: 100 };
  const counter = createCounter(policy, 0);
  const decisions = [99, 100, 100, 100].map((now) => decide(counter, policy, now, 1));
  expect(decisions.map(({ reason, remaining }) => reason ?? remaining)).toEqual(["blocked", 1, 0, "limit"]);
});
