import { makeFunctionReference } from "convex/server";
import { describe, expect, test } from "vitest";
import { countAllowed, runSequentially } from "../support/collections.ts";
import { openComponent } from "../support/component.ts";
import { advanceTime, runAtInterval, useFrozenClock } from "../support/fakeTimers.ts";
import { LIMIT_VARIANTS } from "../support/simulator/variants.ts";
import { DAY_MS, MINUTE_MS } from "../support/time.ts";

useFrozenClock();

describe.for(LIMIT_VARIANTS)("%j", (variant) => {
  const limit = { ...variant, key: "key", limit: 1000, window: "400d" };

  test.for([
    [undefined, 0],
    [undefined, 1],
    [30, 0],
    [30, 1],
  ])("check with shards %s, every %d ms, returns the results of shards 1", async ([shards, intervalMs]) => {
    const { check } = openComponent();
    await runAtInterval(70, intervalMs, async () => {
      const expected = await check({ ...limit, limit: 60, key: "unsharded", shards: 1 });
      expect(await check({ ...limit, limit: 60, shards })).toEqual(expected);
    });
  });

  test("each batch in one parent mutation sees the writes of the batches before it", async () => {
    const { checkAll, t } = openComponent();
    const limits = ["first", "second", "third"].map((key) => ({ ...limit, key }));
    await runAtInterval(6, 1, () => checkAll(...limits));
    const batches = await t.run((ctx) =>
      runSequentially(4, () =>
        ctx.runMutation(makeFunctionReference("rateLimits:checkRateLimits"), {
          limits: limits.map((request) => ({ ...request, cost: 10 })),
        }),
      ),
    );
    expect(batches.map(({ results }) => results.map(({ remaining }) => remaining))).toEqual(
      [984, 974, 964, 954].map((remaining) => [remaining, remaining, remaining]),
    );
  });

  test("check allows any cost within the remaining capacity of a sharded counter", async () => {
    const { check } = openComponent();
    const sharded = { ...limit, limit: 40_000, shards: 10 };
    await runAtInterval(3, 1, () => check(sharded));
    expect(await check({ ...sharded, cost: 9000 })).toMatchObject({ allowed: true, remaining: 30_997 });
    expect(await check({ ...sharded, cost: 30_998 })).toMatchObject({ allowed: false, remaining: 30_997 });
    expect(await check({ ...sharded, cost: 30_997 })).toMatchObject({ allowed: true, remaining: 0 });
  });

  test("changing shards keeps the usage", async () => {
    const { check } = openComponent();
    const getShards = (index) => [4, 64, 1, undefined, 2][Math.floor(index / 9) % 5];
    const results = await runAtInterval(110, 1, (index) => check({ ...limit, cost: 10, shards: getShards(index) }));
    expect(countAllowed(results)).toBe(100);
  });

  test("a new limit applies at once to a sharded counter", async () => {
    const { check } = openComponent();
    await runAtInterval(50, 1, () => check(limit));
    expect(countAllowed(await runAtInterval(20, 1, () => check({ ...limit, limit: 50 })))).toBe(0);
    expect(countAllowed(await runAtInterval(20, 1, () => check({ ...limit, limit: 60 })))).toBe(10);
  });

  test("peek and reset cover every shard, whatever their shards option", async () => {
    const { check, countDocuments, peek, reset, runScheduledFunctions } = openComponent();
    await runAtInterval(37, 1, () => check({ ...limit, shards: 8 }));
    for (const shards of [undefined, 1, 3]) expect(await peek({ ...limit, shards })).toMatchObject({ remaining: 963 });
    await reset({ ...limit, shards: 1 });
    expect(await peek(limit)).toEqual({ remaining: 1000, resetAt: null, limit: 1000 });
    await runScheduledFunctions();
    expect(await countDocuments()).toEqual({});
  });

  test("a refused batch consumes from no shard", async () => {
    const { check, checkAll, peek } = openComponent();
    await runAtInterval(10, 1, () => check(limit));
    const batches = await runAtInterval(10, 1, () => checkAll(limit, limit, { key: "other", limit: 3, window: "1h" }));
    expect(countAllowed(batches)).toBe(3);
    expect(await peek(limit)).toMatchObject({ remaining: 984 });
  });

  test("a counter shards under load, and returns to its unsharded form when idle", async () => {
    const { check, countDocuments, listDocuments } = openComponent();
    await check(limit);
    const [unsharded] = await listDocuments("counters");
    await runAtInterval(29, 15, () => check(limit));
    expect(await countDocuments()).toHaveProperty("shards");
    advanceTime(MINUTE_MS);
    expect(await check(limit)).toMatchObject({ remaining: 969 });
    expect(await countDocuments()).toEqual({ counters: 1 });
    expect(Object.keys((await listDocuments("counters"))[0])).toEqual(Object.keys(unsharded));
  });

  test("a refusal unshards an idle counter, so that the next refusal reads one document", async () => {
    const { check, countDocuments } = openComponent();
    await runAtInterval(30, 15, () => check(limit));
    advanceTime(MINUTE_MS);
    expect(await check({ ...limit, cost: 1000 })).toMatchObject({ allowed: false, remaining: 970 });
    expect(await countDocuments()).toEqual({ counters: 1 });
  });

  test.for([{ shards: 1 }, { lockout: "1h" }])("checks and refunds never shard a limit with %j", async (options) => {
    const { check, countDocuments, settle } = openComponent();
    const holds = await runAtInterval(20, 1, () => check({ ...limit, ...options, hold: true }));
    await runAtInterval(20, 1, (index) => settle(holds[index], 0));
    expect(await countDocuments()).toEqual({ counters: 1 });
  });
});

test("a sharded fixed window ends when an unsharded one would", async () => {
  const { check } = openComponent();
  const limit = { key: "key", limit: 100, window: "1m", shards: 4 };
  await runAtInterval(50, 1000, () => check(limit));
  advanceTime(9999);
  expect(await check({ ...limit, cost: 51 })).toMatchObject({ allowed: false, retryAfter: 1 });
  advanceTime(1);
  expect(countAllowed(await runSequentially(110, () => check(limit)))).toBe(100);
});

test("a refund just after the boundary keeps the refill of a sharded interval bucket", async () => {
  const { check, peek, settle } = openComponent();
  const limit = { key: "key", algorithm: "token-bucket", refill: "interval", limit: 1000, window: "1d", shards: 4 };
  await check({ ...limit, cost: 10 });
  advanceTime(DAY_MS - 1080);
  await runAtInterval(80, 1, () => check({ ...limit, cost: 10 }));
  const hold = await check({ ...limit, cost: 10, hold: true });
  advanceTime(2000);
  await settle(hold, 9);
  expect(await peek(limit)).toMatchObject({ remaining: 1000 });
});

test("a settle does not shard a locked counter, which would hide its lock", async () => {
  const { check, settle } = openComponent();
  const limit = { key: "key", limit: 100, window: "1s" };
  const hold = await check({ ...limit, shards: 4, hold: true });
  await check({ ...limit, cost: 99, lockout: "1h" });
  advanceTime(MINUTE_MS);
  await settle(hold, 2);
  expect(await check({ ...limit, shards: 4 })).toMatchObject({ reason: "lockout" });
});
