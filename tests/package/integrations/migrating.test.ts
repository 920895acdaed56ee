// Runs the recipe in docs/guides/migrating.md with both components mounted.
import { DAY } from "@convex-dev/rate-limiter";
import peerTest from "@convex-dev/rate-limiter/test";
import { describe, expect, test } from "vitest";
import { countAllowed, createArray, runSequentially } from "../../support/collections.ts";
import { advanceTime, useFrozenClock } from "../../support/fakeTimers.ts";
import { createPageApp } from "../pageApp.ts";

const app = await createPageApp("docs/guides/migrating.md", {
  "harness.ts": `
    import { register as registerComponent } from "convex-rate-limiter/test";
    export const register = (t) => registerComponent(t, "limiter");`,
});
const { limiter, oldLimiter, carryOverUsage } = await app.importModule("convex/limits.ts");
const BUCKET = oldLimiter.limits.messages;
const key = "user";

useFrozenClock();

/** Returns an app whose old `messages` limit is `config`. */
function openMigration(config = BUCKET) {
  const t = app.createBackend();
  peerTest.register(t);
  oldLimiter.limits.messages = config;
  const runAfterCarryOver = (method) =>
    t.mutation(async (ctx) => {
      await carryOverUsage(ctx, "messages", key);
      return limiter[method](ctx, "messages", { key });
    });
  return {
    t,
    consumeOld: (args) => t.mutation((ctx) => oldLimiter.limit(ctx, "messages", { key, ...args })),
    runAfterCarryOver,
    getRemaining: async () => (await runAfterCarryOver("peek")).remaining,
  };
}

describe("carryOverUsage", () => {
  test("carries a key over once under 50 parallel first calls", async () => {
    const { consumeOld, runAfterCarryOver } = openMigration();
    await consumeOld({ count: 70 });
    expect(countAllowed(await Promise.all(createArray(50, () => runAfterCarryOver("check"))))).toBe(30);
  });

  test("does not carry a key over again after 31 days of a 90-day window", async () => {
    const { consumeOld, getRemaining } = openMigration({
      kind: "fixed window",
      rate: 100,
      period: 90 * DAY,
      start: Date.now(),
    });
    await consumeOld({ count: 70 });
    expect(await getRemaining()).toBe(30);
    advanceTime(31 * DAY);
    expect(await getRemaining()).toBe(100);
  });

  test("carries usage over to a tenant's counter, under the tenant's limit", async () => {
    const { t, consumeOld } = openMigration();
    await consumeOld({ count: 70 });
    const { remaining } = await t.mutation(async (ctx) => {
      await limiter.setTenant(ctx, { tenantId: "acme", multiplier: 2 });
      await carryOverUsage(ctx, "messages", key, "acme");
      return limiter.peek(ctx, "messages", { tenantId: "acme", key });
    });
    expect(remaining).toBe(130);
  });

  test("carries nothing over for a key that the old component never saw", async () => {
    expect(await openMigration().getRemaining()).toBe(100);
  });

  test("deducts what the old bucket has refilled, and rounds a fractional count", async () => {
    const { consumeOld, getRemaining } = openMigration();
    await consumeOld({ count: 70.25 });
    advanceTime(DAY / 2);
    expect(await getRemaining()).toBe(80);
  });

  test("carries a reservation over as an overdraft, even when a refusal rolls the first call back", async () => {
    const { consumeOld, runAfterCarryOver } = openMigration();
    await consumeOld({ count: 149, reserve: true });
    const refusal = { retryAfter: DAY / 2 };
    await expect(runAfterCarryOver("enforce")).rejects.toMatchObject({ data: refusal });
    expect(await runAfterCarryOver("check")).toMatchObject(refusal);
  });

  test("carries over the usage of an exhausted sharded limit", async () => {
    const { consumeOld, getRemaining } = openMigration({ ...BUCKET, shards: 4 });
    await runSequentially(300, () => consumeOld());
    expect(await getRemaining()).toBe(0);
  });
});
