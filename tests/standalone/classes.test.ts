import { describe, expect, test } from "vitest";
import { FixedWindow, SlidingWindow, TokenBucket } from "../../src/standalone/index.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { createManualClock } from "../support/time.ts";

describe("TokenBucket", () => {
  test("with a refillRate of 7 / 3_600_000 refills exactly 7 tokens per hour", () => {
    const clock = createManualClock();
    const bucket = new TokenBucket({ capacity: 7, refillRate: 7 / 3_600_000, initialTokens: 0, clock });
    expect(bucket.consume(7)).toEqual({
      allowed: false,
      remaining: 0,
      limit: 7,
      resetIn: 3_600_000,
      retryAfter: 3_600_000,
      reason: "limit",
    });
    clock.time += 3_599_999;
    expect(bucket.available).toBe(6);
    clock.time += 1;
    expect(bucket.available).toBe(7);
  });

  test("refill adds tokens up to the capacity, and by default fills the bucket", () => {
    const bucket = new TokenBucket({ capacity: 10, refillRate: 0.001, initialTokens: 2, clock: createManualClock() });
    const refillAndRead = (tokens) => (bucket.refill(tokens), bucket.available);
    expect([refillAndRead(3), refillAndRead(100)]).toEqual([5, 10]);
    bucket.consume(9);
    expect([bucket.capacity, bucket.available, refillAndRead(undefined)]).toEqual([10, 1, 10]);
  });

  test("consume and refill reject an invalid amount and change nothing", () => {
    const bucket = new TokenBucket({ capacity: 2, refillRate: 0.001, initialTokens: 1, clock: createManualClock() });
    for (const tokens of [NaN, -1, 0.5, Infinity, "1", null]) {
      expect(() => bucket.consume(tokens)).toThrow(matchErrorCode("RATE_INVALID_CONFIG"));
      expect(() => bucket.refill(tokens)).toThrow(matchErrorCode("RATE_INVALID_CONFIG"));
    }
    expect(bucket.available).toBe(1);
  });
});

describe.for([FixedWindow, SlidingWindow])("$name", (Window) => {
  test("counts each key separately, and reset deletes one counter", () => {
    const window = new Window({ limit: 1, windowMs: "1m", clock: createManualClock() });
    expect(window.check("a")).toEqual({ allowed: true, remaining: 0, limit: 1, resetIn: 60_000 });
    window.check("b");
    window.reset("a");
    expect([window.check("a").allowed, window.check("b").allowed]).toEqual([true, false]);
  });

  test("check throws RATE_KEY_MISSING for a missing key", () => {
    const window = new Window({ limit: 1, windowMs: 1000 });
    for (const key of [undefined, null, ""])
      expect(() => window.check(key)).toThrow(matchErrorCode("RATE_KEY_MISSING"));
  });

  test("check accepts a fractional time and rejects NaN", () => {
    const clock = createManualClock(0.75);
    const window = new Window({ limit: 1, windowMs: 1000, clock });
    expect(window.check("a").resetIn).toBe(1000);
    clock.time = NaN;
    expect(() => window.check("a")).toThrow(matchErrorCode("RATE_INVALID_CONFIG", /^clock\.now/));
  });
});
