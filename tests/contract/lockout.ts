import { describe, expect, test } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { runSequentially } from "../support/collections.ts";
import { DAY_MS, HOUR_MS, MINUTE_MS } from "../support/time.ts";

export function defineLockoutTests(openHost) {
  describe.for(ALGORITHM_NAMES)("%s", (algorithm) => {
    const request = { key: "key", limit: 2, window: "1m", lockout: "4m", algorithm };

    test("the request that exhausts the quota starts a lock that outlasts the window", async () => {
      const { check, clock } = await openHost();
      const lockedUntil = clock.time + 4 * MINUTE_MS;
      expect(await check(request)).not.toHaveProperty("lockedUntil");
      expect(await check(request)).toMatchObject({ allowed: true, lockedUntil, resetIn: 4 * MINUTE_MS });
      clock.time += 2 * MINUTE_MS;
      const refusal = { allowed: false, reason: "lockout", retryAfter: 2 * MINUTE_MS, remaining: 0, lockedUntil };
      expect(await check(request)).toMatchObject(refusal);
      expect(await check({ ...request, lockout: undefined, limit: 100 })).toMatchObject(refusal);
      clock.time = lockedUntil;
      expect(await check(request)).toMatchObject({ allowed: true, remaining: 1 });
    });

    test("retryAfter covers the window if the lock ends first", async () => {
      const { check, clock } = await openHost();
      const hourlyRequest = { ...request, limit: 1, window: "1h" };
      await check(hourlyRequest);
      expect(await check(hourlyRequest)).toMatchObject({ reason: "lockout", retryAfter: HOUR_MS });
      clock.time += 4 * MINUTE_MS;
      expect(await check(hourlyRequest)).toMatchObject({ reason: "limit", retryAfter: 56 * MINUTE_MS });
    });

    test("with limit 5 and cost 2, the second request starts the lock", async () => {
      const { check } = await openHost();
      const costlyRequest = { ...request, limit: 5, cost: 2 };
      expect(await check(costlyRequest)).not.toHaveProperty("lockedUntil");
      expect(await check(costlyRequest)).toHaveProperty("lockedUntil");
      expect(await check(costlyRequest)).toMatchObject({ reason: "lockout", retryAfter: 4 * MINUTE_MS });
    });

    test.for([0, 4])("of five overlapping holds, refunding all but index %d leaves no lock", async (failedIndex) => {
      const { check, hold } = await openHost();
      const loginRequest = { ...request, limit: 5 };
      const holds = await runSequentially(5, () => hold(loginRequest));
      for (const { refund } of holds.toSpliced(failedIndex, 1)) await refund();
      expect(await check(loginRequest)).toMatchObject({ allowed: true, remaining: 3 });
    });

    test("a refund keeps the lock if the cost that started it still exceeds the remaining capacity", async () => {
      const { check, hold } = await openHost();
      const { refund } = await hold({ ...request, limit: 10 });
      await check({ ...request, limit: 10, cost: 6 });
      await refund();
      expect(await check({ ...request, limit: 10 })).toMatchObject({ reason: "lockout" });
    });
  });

  describe("with several durations", () => {
    const request = { key: "key", limit: 1, window: "30s", lockout: ["1m", "15m", "24h"] };

    test("each lock uses the next duration, the last repeats, and a day without a lock restarts them", async () => {
      const { check, clock } = await openHost();
      const durations = [];
      for (const idleMs of [0, 0, 0, DAY_MS - 1, DAY_MS, 0]) {
        const { lockedUntil } = await check(request);
        durations.push(lockedUntil - clock.time);
        clock.time = lockedUntil + idleMs;
      }
      expect(durations).toEqual([MINUTE_MS, 15 * MINUTE_MS, DAY_MS, DAY_MS, DAY_MS, MINUTE_MS]);
    });

    test("a lock that a refund removed does not count, and the lock before it still does", async () => {
      const { check, clock, hold } = await openHost();
      clock.time = (await check(request)).lockedUntil;
      await (await hold(request)).refund();
      expect(await check(request)).toMatchObject({ allowed: true, lockedUntil: clock.time + 15 * MINUTE_MS });
    });

    test("the refund of an expired charge does not remove a later lock", async () => {
      const { check, clock, hold } = await openHost();
      const { refund } = await hold(request);
      clock.time += MINUTE_MS;
      await check(request);
      await refund();
      expect(await check(request)).toMatchObject({ reason: "lockout", retryAfter: 15 * MINUTE_MS });
    });
  });
}
