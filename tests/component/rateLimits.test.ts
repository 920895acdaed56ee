// What the functions of rateLimits.ts add to the behaviour in tests/contract.
import { getConvexSize } from "convex/values";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { countAllowed, createArray, runSequentially } from "../support/collections.ts";
import { openComponent } from "../support/component.ts";
import { advanceTime, runAtInterval, useFrozenClock } from "../support/fakeTimers.ts";
import { matchConvexConfigError, matchErrorCode } from "../support/matchers.ts";
import { createReferenceCounter } from "../support/reference.ts";
import { DAY_MS, HOUR_MS, MINUTE_MS, START_TIME } from "../support/time.ts";

useFrozenClock();

describe.for(ALGORITHM_NAMES)("with %s", (algorithm) => {
  const request = { key: "key", limit: 10, window: MINUTE_MS, algorithm };

  test("checkRateLimit and peek return the reference model's results, even if the clock steps back", async () => {
    const step = fc.tuple(fc.integer({ min: -500, max: 20_000 }), fc.nat(12), fc.constantFrom(10, 10, 3, 25));
    const property = fc.asyncProperty(fc.array(step, { maxLength: 30, size: "max" }), async (steps) => {
      const { check, peek } = openComponent();
      const reference = createReferenceCounter(request);
      for (const [elapsedMs, cost, limit] of steps) {
        advanceTime(elapsedMs);
        const expected = reference.check(Date.now(), cost, limit);
        expect(await check({ ...request, cost, limit })).toEqual(expected);
        const resetAt = expected.resetAt > Date.now() ? expected.resetAt : null;
        expect(await peek({ ...request, limit })).toEqual({ remaining: expected.remaining, resetAt, limit });
      }
    });
    await fc.assert(property, { seed: 1, numRuns: 25 });
  });

  test("checkRateLimit writes no document for a cost of 0", async () => {
    const { check, countDocuments } = openComponent();
    expect(await check({ ...request, cost: 0 })).toMatchObject({ allowed: true, remaining: 10, resetAt: START_TIME });
    expect(await countDocuments()).toEqual({});
  });
});

test("enforceRateLimit throws the refusal as RATE_LIMITED", async () => {
  const { enforce } = openComponent();
  const request = { key: "key", limit: 1, window: HOUR_MS, name: "login" };
  const status = { remaining: 0, resetAt: START_TIME + HOUR_MS, limit: 1, window: HOUR_MS, name: "login" };
  expect(await enforce(request)).toEqual({ allowed: true, ...status });
  const { data } = await enforce(request).catch((error) => error);
  expect(data).toEqual({ code: "RATE_LIMITED", allowed: false, reason: "limit", retryAfter: HOUR_MS, ...status });
});

describe("checkRateLimits", () => {
  const user = { name: "user", key: "alice", limit: 10, window: "1m" };
  const organization = { name: "organization", key: "acme", limit: 3, window: "1h" };

  test("consumes from every limit or none, and returns the longest retryAfter", async () => {
    const { checkAll, peek } = openComponent();
    expect(countAllowed(await runSequentially(10, () => checkAll(user, organization)))).toBe(3);
    expect(await peek(user)).toMatchObject({ remaining: 7 });
    expect(await checkAll(user, organization)).toMatchObject({
      allowed: false,
      retryAfter: HOUR_MS,
      results: [
        { allowed: true, remaining: 7 },
        { allowed: false, remaining: 0 },
      ],
    });
  });

  test("enforces two windows on one key and name", async () => {
    const { checkAll } = openComponent();
    const results = await runAtInterval(360, 10_000, () => checkAll(user, { ...user, limit: 20, window: "1h" }));
    expect(countAllowed(results)).toBe(20);
  });

  test("omits retryAfter if one cost exceeds its capacity", async () => {
    const { check, checkAll } = openComponent();
    await check({ ...organization, cost: 3 });
    expect(await checkAll(organization, { ...user, cost: 11 })).not.toHaveProperty("retryAfter");
  });

  test("requires the sum of the costs of items that share a counter", async () => {
    const { check, checkAll } = openComponent();
    const bucket = { ...user, algorithm: "token-bucket" };
    await check({ ...bucket, cost: 9 });
    const checkBatch = () => checkAll(...[2, 3, 0].map((cost) => ({ ...bucket, cost })));
    expect(await checkBatch()).toMatchObject({ retryAfter: 24_000, results: [{}, {}, { allowed: true }] });
    advanceTime(23_999);
    expect(await checkBatch()).toMatchObject({ allowed: false });
    advanceTime(1);
    expect((await checkBatch()).results).toMatchObject([3, 0, 0].map((remaining) => ({ allowed: true, remaining })));
  });

  test("accepts 64 items, and consumes nothing if there are more or one is invalid", async () => {
    const { checkAll, countDocuments } = openComponent();
    const createItems = (count) => createArray(count, (index) => ({ ...user, key: `user${index}` }));
    await expect(checkAll(...createItems(65))).rejects.toEqual(matchConvexConfigError(/0 to 64/));
    await expect(checkAll(user, { ...organization, limit: 0 })).rejects.toEqual(matchConvexConfigError(/limit /));
    expect(await countDocuments()).toEqual({});
    expect(await checkAll(...createItems(64))).toMatchObject({ allowed: true });
  });

  test("as enforceRateLimits, throws the refusal with the longest retryAfter", async () => {
    const { enforceAll } = openComponent();
    const enforceBatch = () => enforceAll({ ...user, cost: 10 }, { ...organization, cost: 3 });
    expect(await enforceBatch()).toMatchObject({
      allowed: true,
      results: [{ name: "user" }, { name: "organization" }],
    });
    await expect(enforceBatch()).rejects.toMatchObject({
      data: { code: "RATE_LIMITED", name: "organization", retryAfter: HOUR_MS },
    });
  });
});

describe("a stored sliding window", () => {
  const slidingWindow = { key: "key", algorithm: "sliding-window" };

  test("is exact with 128 live hits", async () => {
    const { check } = openComponent();
    const request = { ...slidingWindow, limit: 128, window: HOUR_MS };
    await runAtInterval(128, 1, () => check(request));
    expect(await check(request)).toMatchObject({ retryAfter: HOUR_MS - 128 });
    expect(await check({ ...request, cost: 60 })).toMatchObject({ retryAfter: HOUR_MS - 128 + 59 });
  });

  test("with more than 128 live hits expires each one at most 1% late, and never early", async () => {
    const { check, peek } = openComponent();
    const request = { ...slidingWindow, limit: 1000, window: 100_000 };
    const exactReference = createReferenceCounter(request);
    const lateReference = createReferenceCounter({ ...request, window: 101_000 });
    for (let index = 0; index < 900; index++) {
      advanceTime(37 + (index % 11) * 41);
      if (index < 600) {
        await check(request);
        for (const reference of [exactReference, lateReference]) reference.consume(Date.now(), 1);
      }
      const usage = 1000 - (await peek(request)).remaining;
      expect(usage).toBeGreaterThanOrEqual(exactReference.getUsage(Date.now()));
      expect(usage).toBeLessThanOrEqual(lateReference.getUsage(Date.now()));
    }
  });

  test("is smaller than 4 KB with the longest names and the largest numbers", async () => {
    const { check, listDocuments } = openComponent();
    const request = {
      ...slidingWindow,
      key: "k".repeat(2048),
      name: "n".repeat(128),
      tenantId: "t".repeat(128),
      rules: [{ id: "r".repeat(64) }],
      limit: 1e12,
      window: 400 * DAY_MS,
      cost: 7e9,
    };
    expect(countAllowed(await runAtInterval(128, 2 ** 28, () => check(request)))).toBe(128);
    expect(getConvexSize((await listDocuments("counters"))[0])).toBeLessThan(4000);
  });
});

describe("checkRateLimit and peek", () => {
  const request = { key: "secret@example.com", limit: 1, window: "1m" };

  test.for([
    [{ cost: NaN }, /^cost must be an integer/],
    [{ cost: -100 }, /^cost /],
    [{ cost: Infinity }, /^cost /],
    [{ limit: NaN }, /^limit /],
    [{ window: "1M" }, /^window "1M" is ambiguous/],
    [{ key: "é".repeat(1025) }, /^key must be a well-formed string of 1 to 2048 UTF-8 bytes; received 2050 bytes$/],
    [{ key: "secret\ud800" }, /^key /],
    [{ tenantId: "" }, /^tenantId /],
    [{ tenantId: "secret".repeat(22) }, /^tenantId /],
    [{ multiplier: -1 }, /^multiplier /],
    [{ context: { path: "secret".repeat(1400) } }, /^context is too large/],
    [{ rules: [{ capacity: 5 }] }, /^rules\[0\].capacity requires/],
    [{ rules: [{ conditions: [{ field: "key", operator: "matches", value: "(" }] }] }, /^rules.* RE2 /],
  ])("reject invalid input %$ without showing the key or writing", async ([invalidOptions, messagePattern]) => {
    const { check, listDocuments, peek } = openComponent();
    await check(request);
    const documentsBefore = await listDocuments("counters");
    for (const callFunction of [check, peek]) {
      const error = await callFunction({ ...request, ...invalidOptions }).catch((error) => error);
      expect(error).toEqual(matchConvexConfigError(messagePattern));
      expect(error.message).not.toContain("secret");
    }
    expect(await listDocuments("counters")).toEqual(documentsBefore);
  });

  test("reject an empty key as RATE_KEY_MISSING", async () => {
    const { check, peek } = openComponent();
    for (const callFunction of [check, peek]) {
      await expect(callFunction({ ...request, key: "" })).rejects.toMatchObject({
        data: matchErrorCode("RATE_KEY_MISSING"),
      });
    }
  });

  test("accept the longest key and the largest numbers", async () => {
    const { check, peek } = openComponent();
    const largest = { algorithm: "token-bucket", key: "é".repeat(1024), limit: 1e12, window: "400d", shards: 256 };
    expect(await check({ ...largest, cost: 1e12 })).toMatchObject({ allowed: true, remaining: 0 });
    expect(await peek(largest)).toMatchObject({ remaining: 0 });
  });
});
