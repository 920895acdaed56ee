import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { countAllowed, createArray, runSequentially } from "../support/collections.ts";
import { createReferenceCounter } from "../support/reference.ts";
import { DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS } from "../support/time.ts";
import { runTimeline, TIMELINES } from "./timelines.ts";

export function defineCountingTests(openHost) {
  test.for(TIMELINES.map((timeline) => [timeline.title, timeline]))("%s", async ([, timeline]) => {
    const { check, clock } = await openHost();
    await runTimeline(timeline, (request, now) => {
      clock.time = now;
      return check(request);
    });
  });

  test.for(ALGORITHM_NAMES)("%s allows 10 of 12 parallel requests, each with its own remaining", async (algorithm) => {
    const { check } = await openHost();
    const results = await Promise.all(createArray(12, () => check({ key: "key", limit: 10, window: "1h", algorithm })));
    const remainingValues = results.filter(({ allowed }) => allowed).map(({ remaining }) => remaining);
    expect(remainingValues.toSorted((a, b) => a - b)).toEqual([0, 1, 2, 3, 4, 5, 6, 7, 8, 9]);
  });

  test.for([
    { algorithm: "fixed-window", lockout: [HOUR_MS, 3 * HOUR_MS] },
    { algorithm: "sliding-window" },
    { algorithm: "token-bucket", capacity: 15, maxWait: 20 * MINUTE_MS },
    { algorithm: "token-bucket", capacity: 15, refill: "interval" },
  ])("%j returns the reference model's results while the limit changes", async (options) => {
    const { check, clock } = await openHost();
    const config = { limit: 10, window: HOUR_MS, ...options };
    const reference = createReferenceCounter(config);
    // ConvexStorage may return a cached result for a second after a refusal.
    const step = fc.tuple(
      fc.integer({ min: SECOND_MS, max: 20 * MINUTE_MS }),
      fc.nat(12),
      fc.constantFrom(10, 10, 3, 25),
    );
    for (const [elapsedMs, cost, limit] of await fc.sample(step, { seed: 1, numRuns: 120, unbiased: true })) {
      clock.time += elapsedMs;
      const {
        resetAt,
        window: _window,
        nextUnitAt: _nextUnitAt,
        ...expected
      } = reference.check(clock.time, cost, limit);
      expect(await check({ ...config, key: "key", cost, limit })).toEqual({
        ...expected,
        resetIn: resetAt - clock.time,
      });
    }
  });

  test("requests share a counter only if key, name, tenant, rule, algorithm and window are equal", async () => {
    const { check } = await openHost();
    const baseRequest = { key: "a", limit: 1, window: "1m" };
    const variants = [
      {},
      { key: "A" },
      { key: "a " },
      { key: "é" },
      { key: "e\u0301" },
      { key: "a:a" },
      { key: "aa" },
      { name: "a" },
      { name: "a:b", key: "c" },
      { name: "a", key: "b:c" },
      { tenantId: "a" },
      { tenantId: "a", name: "a" },
      { tenantId: "__proto__" },
      { tenantId: "constructor" },
      { window: "1h" },
      { window: { every: "hour" } },
      { window: { every: "hour", timeZone: "Asia/Kolkata" } },
      { algorithm: "sliding-window" },
      { algorithm: "token-bucket" },
      { rules: [{}] },
      { rules: [{ id: "[]" }] },
    ];
    const checkVariants = () =>
      runSequentially(variants.length, (index) => check({ ...baseRequest, ...variants[index] }));
    expect(countAllowed(await checkVariants())).toBe(variants.length);
    expect(countAllowed(await checkVariants())).toBe(0);
    expect(await check({ ...baseRequest, window: 60_000 })).toMatchObject({ allowed: false });
  });

  test.for([
    [{ every: "month" }, "2027-02-01T00:00Z", "2027-03-01T00:00Z"],
    [{ every: "year", timeZone: "Asia/Tokyo" }, "2028-01-01T00:00+09:00", "2029-01-01T00:00+09:00"],
    [{ every: "year", anchor: Date.UTC(2024, 1, 29) }, "2027-02-28T00:00Z", "2028-02-29T00:00Z"],
  ])("the calendar window %j resets at %s and then at %s", async ([window, firstEnd, secondEnd]) => {
    const { check, clock } = await openHost();
    const request = { key: "key", limit: 1, window };
    expect(await check(request)).toMatchObject({ allowed: true, resetIn: Date.parse(firstEnd) - clock.time });
    clock.time = Date.parse(firstEnd) - 1;
    expect(await check(request)).toMatchObject({ allowed: false, retryAfter: 1 });
    clock.time += 1;
    expect(await check(request)).toMatchObject({ allowed: true, resetIn: Date.parse(secondEnd) - clock.time });
  });

  test.for([
    [{ window: { every: "day", timeZone: "CST" } }, /timeZone .*CST.* is ambiguous.*America\/Chicago/],
    [{ window: { every: "month", anchor: 28 } }, /anchor must be a timestamp in milliseconds.*received 28/],
    // The component's functions reject a wrong type in their argument validators, before the core can.
    [{ limit: "250" }, /limit must be an integer.*received the string .*250|Expected `number`/],
    [{ cost: 1.5 }, /cost must be an integer.*received 1\.5/],
  ])("%j is rejected with its cause, and consumes nothing", async ([invalidOptions, messagePattern]) => {
    const { check, getRemaining } = await openHost();
    const request = { key: "key", limit: 5, window: "1m" };
    await expect(check({ ...request, ...invalidOptions })).rejects.toThrow(messagePattern);
    expect(await getRemaining(request)).toBe(5);
  });

  describe("token-bucket", () => {
    const bucket = { key: "key", algorithm: "token-bucket" };

    test("refills at a raised limit at once, even if it is empty", async () => {
      const { check, clock } = await openHost();
      const request = { ...bucket, limit: 10, window: "1d", capacity: 50, cost: 50 };
      await check(request);
      clock.time += SECOND_MS;
      // 50 tokens take 43.2 s at the raised limit, and five days at the previous one.
      expect(await check({ ...request, limit: 100_000 })).toMatchObject({ allowed: false, retryAfter: 42_200 });
      clock.time += 42_200;
      expect(await check({ ...request, limit: 100_000 })).toMatchObject({ allowed: true });
    });

    test("refills at a lowered limit from the first request that consumes under it", async () => {
      const { check, clock } = await openHost();
      const request = { ...bucket, limit: 24, window: "1d", capacity: 50 };
      await check({ ...request, cost: 50 });
      clock.time += HOUR_MS;
      expect(await check({ ...request, limit: 1 })).toMatchObject({ allowed: true, remaining: 0 });
      expect(await check({ ...request, limit: 1 })).toMatchObject({ allowed: false, retryAfter: DAY_MS });
    });

    test("with interval refill gains its limit at the end of each window, up to the capacity", async () => {
      const { check, clock, getRemaining } = await openHost();
      const request = { ...bucket, limit: 100, capacity: 250, window: "1h", refill: "interval" };
      await check({ ...request, cost: 250 });
      const remainingValues = await runSequentially(4, (index) => {
        clock.time += [HOUR_MS - 1, 1, HOUR_MS, HOUR_MS][index];
        return getRemaining(request);
      });
      expect(remainingValues).toEqual([0, 100, 200, 250]);
    });

    test.for([
      { intervalMs: 72_000, minAllowed: 200, maxAllowed: 200 },
      // The 200 requests span 24.875 minutes, in which the bucket provides 10 + 24.875 tokens.
      { intervalMs: 7500, minAllowed: 33, maxAllowed: 34 },
    ])(
      "with alternating refill modes allows $minAllowed to $maxAllowed of 200 requests that are $intervalMs ms apart",
      async ({ intervalMs, minAllowed, maxAllowed }) => {
        const { check, clock } = await openHost();
        const results = await runSequentially(200, (index) => {
          clock.time += intervalMs;
          return check({ ...bucket, limit: 10, window: "10m", refill: index % 2 === 0 ? "continuous" : "interval" });
        });
        expect(countAllowed(results)).toBeGreaterThanOrEqual(minAllowed);
        expect(countAllowed(results)).toBeLessThanOrEqual(maxAllowed);
      },
    );

    const pacedRequest = { ...bucket, limit: 10, window: "10m", capacity: 1, maxWait: "150s" };

    test("with maxWait delays each request by one token, and refuses a longer delay", async () => {
      const { check, clock } = await openHost();
      for (const delay of [0, MINUTE_MS, 2 * MINUTE_MS]) {
        expect(await check(pacedRequest)).toMatchObject({ allowed: true, delay, remaining: 0 });
      }
      expect(await check(pacedRequest)).toMatchObject({ allowed: false, reason: "limit", retryAfter: 30_000 });
      clock.time += 30_000;
      expect(await check(pacedRequest)).toMatchObject({ allowed: true, delay: 150_000 });
      expect(await check({ ...pacedRequest, cost: 0 })).toMatchObject({ allowed: true, delay: 0 });
    });

    test("refuses a request without maxWait until the delayed requests have their tokens", async () => {
      const { check } = await openHost();
      await runSequentially(3, () => check(pacedRequest));
      expect(await check({ ...pacedRequest, maxWait: undefined })).toMatchObject({ retryAfter: 3 * MINUTE_MS });
    });

    test("with maxWait still refuses a cost above the capacity", async () => {
      const { check } = await openHost();
      expect(await check({ ...pacedRequest, cost: 2 })).toMatchObject({ allowed: false, reason: "too-large" });
    });
  });
}
