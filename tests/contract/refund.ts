import { describe, expect, test } from "vitest";
import { runSequentially } from "../support/collections.ts";
import { HOUR_MS, MINUTE_MS } from "../support/time.ts";

const LIMIT_VARIANTS = [
  { algorithm: "fixed-window" },
  { window: { every: "hour" } },
  { algorithm: "sliding-window" },
  { algorithm: "token-bucket" },
  { algorithm: "token-bucket", refill: "interval" },
];

export function defineRefundTests(openHost) {
  describe.for(LIMIT_VARIANTS)("%j", (options) => {
    const request = { key: "key", limit: 10, window: "1h", ...options };

    test("a refund returns the cost of its own charge only", async () => {
      const { check, getRemaining, hold } = await openHost();
      await check({ ...request, cost: 2 });
      const { refund } = await hold({ ...request, cost: 3 });
      await check({ ...request, cost: 4 });
      await refund();
      expect(await getRemaining(request)).toBe(4);
    });

    test("a request that was refused is allowed right after a refund", async () => {
      const { check, hold } = await openHost();
      const { refund } = await hold({ ...request, cost: 10 });
      expect(await check(request)).toMatchObject({ allowed: false });
      await refund();
      expect(await check(request)).toMatchObject({ allowed: true, remaining: 9 });
    });

    test.for([0, 1000])(
      "a refund returns nothing if the counter was reset %d ms after the charge",
      async (elapsedMs) => {
        const { clock, getRemaining, hold, reset } = await openHost();
        const { refund } = await hold({ ...request, cost: 5 });
        clock.time += elapsedMs;
        await reset(request);
        await hold({ ...request, cost: 7 });
        await refund();
        expect(await getRemaining(request)).toBe(3);
      },
    );

    test("a refund returns nothing if the charge has expired", async () => {
      const { check, clock, getRemaining, hold } = await openHost();
      const { refund } = await hold({ ...request, cost: 6 });
      clock.time += HOUR_MS;
      await check({ ...request, cost: 7 });
      await refund();
      expect(await getRemaining(request)).toBe(3);
    });
  });

  test("a refund also returns the charge of a shadow rule", async () => {
    const { check, hold } = await openHost();
    const request = { key: "key", limit: 10, window: "1h", rules: [{ id: "trial", shadow: true, limit: 1 }] };
    await (await hold(request)).refund();
    expect(await check(request)).toEqual({ allowed: true, remaining: 9, limit: 10, resetIn: HOUR_MS });
  });

  test("a refund returns nothing for a request that a shadow limit did not count", async () => {
    const { check, getRemaining, hold } = await openHost();
    const request = { key: "key", limit: 10, window: "1h", shadow: true };
    await check({ ...request, cost: 8 });
    await (await hold({ ...request, cost: 5 })).refund();
    expect(await getRemaining(request)).toBe(2);
  });

  describe("token-bucket", () => {
    const request = { key: "key", limit: 100, window: "50m", algorithm: "token-bucket" };

    test("a refund excludes the part of the charge that has been refilled", async () => {
      const { check, clock, getRemaining, hold } = await openHost();
      const { refund } = await hold({ ...request, cost: 100 });
      clock.time += 45 * MINUTE_MS;
      await check({ ...request, cost: 90 });
      await refund();
      expect(await getRemaining(request)).toBe(10);
    });

    test("a refund is complete if other charges absorbed the refill", async () => {
      const { check, clock, getRemaining, hold } = await openHost();
      const { refund } = await hold({ ...request, cost: 10 });
      await check({ ...request, cost: 80 });
      clock.time += 15 * MINUTE_MS;
      await refund();
      expect(await getRemaining(request)).toBe(50);
    });

    test("a refund returns nothing for a charge that was refilled before the limit was lowered", async () => {
      const { check, clock, getRemaining, hold } = await openHost();
      const { refund } = await hold({ ...request, limit: 1000, cost: 100 });
      clock.time += 5 * MINUTE_MS;
      await check(request);
      await hold({ ...request, cost: 79 });
      await refund();
      expect(await getRemaining(request)).toBe(20);
    });

    test.for(["oldest", "newest"])("refunding 1,280 open holds, %s first, leaves no usage", async (order) => {
      const { clock, getRemaining, hold } = await openHost();
      const slowRequest = { ...request, limit: 1, window: "1d", capacity: 2_000_000, cost: 1000 };
      const holds = await runSequentially(1280, () => {
        clock.time += 1;
        return hold(slowRequest);
      });
      for (const { refund } of order === "oldest" ? holds : holds.toReversed()) await refund();
      expect(await getRemaining(slowRequest)).toBe(2_000_000);
    });
  });
}
