import * as fc from "fast-check";
import { expect, test } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { createRateLimiter, MemoryStorage, SlidingWindow, TokenBucket } from "../../src/standalone/index.ts";
import { createJsonAdapter } from "../support/adapters.ts";
import { createManualClock } from "../support/time.ts";

const RUN_OPTIONS = { seed: 1, numRuns: 200 };
const integerUpTo = (max) => fc.integer({ min: 1, max });

test("TokenBucket has from 0 to capacity tokens, and allows a refused request after exactly retryAfter", async () => {
  const refillRates = fc.double({ min: 1e-7, max: 100, noNaN: true });
  const step = fc.record({ elapsedMs: fc.nat(5000), tokens: fc.nat(60), isRefill: fc.boolean() });
  const property = fc.property(integerUpTo(50), refillRates, fc.array(step), (capacity, refillRate, steps) => {
    const clock = createManualClock();
    const bucket = new TokenBucket({ capacity, refillRate, clock });
    for (const { elapsedMs, tokens, isRefill } of steps) {
      clock.time += elapsedMs;
      if (isRefill) bucket.refill(tokens);
      const retryAfter = isRefill ? undefined : bucket.consume(tokens).retryAfter;
      expect(bucket.available).toSatisfy((available) => available >= 0 && available <= capacity);
      if (retryAfter === undefined) continue;
      clock.time += retryAfter - 1;
      expect(bucket.available).toBeLessThan(tokens);
      clock.time += 1;
      expect(bucket.available).toBeGreaterThanOrEqual(tokens);
    }
  });
  await fc.assert(property, RUN_OPTIONS);
});

test("SlidingWindow's remaining does not rise before a hit expires", async () => {
  const intervals = fc.array(fc.nat(99), { maxLength: 100, size: "max" });
  const property = fc.property(integerUpTo(20), intervals, (limit, intervalsMs) => {
    const clock = createManualClock();
    const window = new SlidingWindow({ limit, windowMs: 10_000, clock });
    for (const [index, intervalMs] of intervalsMs.entries()) {
      clock.time += intervalMs;
      expect(window.check("key").remaining).toBe(Math.max(0, limit - 1 - index));
    }
  });
  await fc.assert(property, RUN_OPTIONS);
});

test("MemoryStorage.get returns a state until its ttl ends", async () => {
  const property = fc.asyncProperty(fc.string(), fc.nat(), integerUpTo(1e9), async (key, used, ttl) => {
    const clock = createManualClock();
    const storage = new MemoryStorage({ clock });
    const config = { limit: 1, window: 1 };
    const state = { key, algorithm: "fixed-window", state: { at: 1, used, endsAt: 2 }, config, updatedAt: 1 };
    await storage.set(key, structuredClone(state), ttl);
    clock.time += ttl - 1;
    expect(await storage.get(key)).toEqual(state);
    clock.time += 1;
    expect(await storage.get(key)).toBeNull();
  });
  await fc.assert(property, RUN_OPTIONS);
});

test("createRateLimiter returns the same results and states in memory and on an adapter", async () => {
  const step = fc.record({
    elapsedMs: fc.nat(600),
    cost: fc.nat(4),
    method: fc.constantFrom("check", "check", "check", "getState", "reset"),
    context: fc.record({
      key: fc.constantFrom("a", "b"),
      tenantId: fc.constantFrom(undefined, "acme"),
      path: fc.constantFrom("/", "/export"),
    }),
  });
  const conditions = [{ field: "path", operator: "eq", value: "/export" }];
  const rules = [
    { conditions, limit: 3 },
    { conditions, limit: 2, shadow: true },
  ];
  const property = fc.asyncProperty(
    fc.constantFrom(...ALGORITHM_NAMES),
    fc.constantFrom(undefined, 1500),
    fc.array(step, { maxLength: 40, size: "max" }),
    async (algorithm, lockout, steps) => {
      const clock = createManualClock();
      const defaultConfig = { limit: 5, window: 1000, algorithm, lockout };
      const options = { defaultConfig, rules, tenantMultipliers: { acme: 2 }, clock };
      const memoryLimiter = createRateLimiter(options);
      const adapterLimiter = createRateLimiter({ ...options, storage: createJsonAdapter() });
      for (const { elapsedMs, cost, method, context } of steps) {
        clock.time += elapsedMs;
        const args = [context, method === "check" ? { cost } : {}];
        expect(await adapterLimiter[method](...args)).toEqual(await memoryLimiter[method](...args));
      }
    },
  );
  await fc.assert(property, { ...RUN_OPTIONS, numRuns: 60 });
});
