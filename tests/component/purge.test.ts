import { describe, expect, test } from "vitest";
import crons from "../../crons.ts";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { openComponent } from "../support/component.ts";
import { advanceTime, runAtInterval, useFrozenClock } from "../support/fakeTimers.ts";
import { DAY_MS, HOUR_MS, MINUTE_MS } from "../support/time.ts";

useFrozenClock();

test("the cron runs the purge once a day", () => {
  expect(Object.values(JSON.parse(crons.export()))).toMatchObject([
    { name: "purge:run", schedule: { cron: expect.stringMatching(/^\d+ \d+ \* \* \*$/) } },
  ]);
});

describe.for(ALGORITHM_NAMES)("%s", (algorithm) => {
  test("the purge keeps a counter with a 30-day window until that window ends", async () => {
    const { check, purge, countDocuments } = openComponent();
    const limit = { key: "key", limit: 1, window: "30d", algorithm };
    await check(limit);
    advanceTime(9 * DAY_MS);
    await purge();
    expect(await check(limit)).toMatchObject({ allowed: false });
    advanceTime(21 * DAY_MS - 1);
    await purge();
    expect(await countDocuments()).toEqual({ counters: 1 });
    advanceTime(1);
    await purge();
    expect(await countDocuments()).toEqual({});
  });

  test("the purge keeps a sharded counter until the usage in its shards expires", async () => {
    const { check, peek, purge, countDocuments } = openComponent();
    const limit = { key: "key", limit: 1000, window: "1000h", algorithm, shards: 8 };
    await runAtInterval(100, 1, () => check(limit));
    advanceTime(50 * HOUR_MS);
    const status = await peek(limit);
    await purge();
    expect(await peek(limit)).toEqual(status);
    expect(await countDocuments()).toMatchObject({ counters: 1 });
    advanceTime(951 * HOUR_MS);
    await purge();
    expect(await countDocuments()).toEqual({});
  });
});

test("the purge keeps a counter until its lock history expires", async () => {
  const { check, purge, countDocuments } = openComponent();
  await check({ key: "key", limit: 1, window: "1s", lockout: "1m" });
  advanceTime(MINUTE_MS + DAY_MS - 1);
  await purge();
  expect(await countDocuments()).toEqual({ counters: 1 });
  advanceTime(1);
  await purge();
  expect(await countDocuments()).toEqual({});
});

test("the purge deletes expired holds, blocks and tenant settings, and keeps the others", async () => {
  const { admin, check, purge, countDocuments } = openComponent();
  for (const [key, window] of [
    ["short", "1m"],
    ["long", "3h"],
  ]) {
    await check({ key, limit: 1, window, hold: true });
    await admin.block({ name: "api", key, duration: window });
  }
  await admin.setTenant({ tenantId: "trial", multiplier: 2, expiresAt: Date.now() + HOUR_MS });
  await admin.setTenant({ tenantId: "paid", multiplier: 2 });
  await admin.setRules({ name: "api", rules: [{ limit: 5 }] });
  advanceTime(2 * HOUR_MS);
  await purge();
  expect(await countDocuments()).toEqual({ counters: 1, holds: 1, blocks: 1, tenants: 1, rules: 1 });
});

test("the purge continues past live counters, over several batches", async () => {
  const { checkAll, purge, listDocuments } = openComponent();
  for (let batch = 0; batch < 20; batch++) {
    const window = batch % 2 === 0 ? "30d" : "1m";
    await checkAll(
      ...Array.from({ length: 60 }, (_, index) => ({ key: `${window} ${batch} ${index}`, limit: 1, window })),
    );
  }
  advanceTime(DAY_MS);
  await purge();
  expect((await listDocuments("counters")).map(({ key }) => key.split(" ")[0])).toEqual(
    Array.from({ length: 600 }, () => "30d"),
  );
});
