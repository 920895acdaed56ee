import { describe, expect, test, vi } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { openComponent } from "../support/component.ts";
import { advanceTime, runAtInterval, useFrozenClock } from "../support/fakeTimers.ts";
import { matchConvexConfigError } from "../support/matchers.ts";
import { DAY_MS, HOUR_MS, MINUTE_MS } from "../support/time.ts";

useFrozenClock();

const monthlyRequest = { key: "key", limit: 100_000, window: { every: "month" } };
const bucketRequest = { key: "key", limit: 100, window: "100s", algorithm: "token-bucket" };

describe.for(ALGORITHM_NAMES.flatMap((algorithm) => [1, 4].map((shards) => ({ algorithm, shards }))))(
  "settle with $algorithm and shards: $shards",
  (options) => {
    const request = { key: "key", limit: 100_000, window: "400d", ...options };

    /** Consumes 50,000 units, in enough requests to shard the counter. */
    async function openHalfConsumedCounter() {
      const component = openComponent();
      await runAtInterval(10, 1, () => component.check({ ...request, cost: 100 }));
      await component.check({ ...request, cost: 49_000 });
      return { ...component, getRemaining: async () => (await component.peek(request)).remaining };
    }

    test("corrects a hold once, and deletes its document", async () => {
      const { check, getRemaining, listDocuments, settle } = await openHalfConsumedCounter();
      const hold = await check({ ...request, cost: 8000, hold: true });
      expect(await getRemaining()).toBe(42_000);
      expect(await settle(hold, 1000)).toEqual({ settled: true });
      expect(await settle(hold, 1000)).toEqual({ settled: false });
      expect(await getRemaining()).toBe(49_000);
      expect(await listDocuments("holds")).toEqual([]);
    });

    test("records a higher cost even above the limit", async () => {
      const { admin, check, getRemaining, settle } = await openHalfConsumedCounter();
      await check({ ...request, cost: 49_000 });
      await settle(await check({ ...request, cost: 1000, hold: true }), 4000);
      expect(await getRemaining()).toBe(0);
      expect((await admin.list({})).counters).toMatchObject([{ used: 103_000 }]);
    });

    test("refunds nothing after a reset", async () => {
      const { check, getRemaining, reset, settle } = await openHalfConsumedCounter();
      const hold = await check({ ...request, cost: 8000, hold: true });
      await reset(request);
      await check({ ...request, cost: 20_000, hold: true });
      await settle(hold, 0);
      expect(await getRemaining()).toBe(80_000);
    });

    test("refunds a charge after the shard count has changed", async () => {
      const { check, getRemaining, settle } = await openHalfConsumedCounter();
      await runAtInterval(6, 1, () => check(request));
      const hold = await check({ ...request, cost: 16_000, hold: true });
      await runAtInterval(6, 1, () => check({ ...request, shards: 7 }));
      await settle(hold, 988);
      expect(await getRemaining()).toBe(49_000);
    });

    test("records the true cost of a hold of cost 0", async () => {
      const { check, getRemaining, settle } = await openHalfConsumedCounter();
      await settle(await check({ ...request, cost: 0, hold: true }), 700);
      expect(await getRemaining()).toBe(49_300);
    });

    test("takes one holdId per item of an allowed batch, and a refused batch has none", async () => {
      const { checkAll, getRemaining, listDocuments, settle } = await openHalfConsumedCounter();
      const holdAll = async (...costs) =>
        (await checkAll(...costs.map((cost) => ({ ...request, cost, hold: true })))).results;
      expect((await holdAll(10, 50_000)).map(({ holdId }) => holdId)).toEqual([undefined, undefined]);
      expect(await listDocuments("holds")).toEqual([]);
      const [firstHold, secondHold] = await holdAll(100, 200);
      await settle(firstHold, 1);
      await settle(secondHold, 2);
      expect(await getRemaining()).toBe(49_997);
    });
  },
);

test("settle refunds only to the month that was charged, and records an extra cost in the current month", async () => {
  const { check, peek, settle } = openComponent();
  vi.setSystemTime(Date.UTC(2027, 0, 31, 23, 59));
  const overestimate = await check({ ...monthlyRequest, cost: 8000, hold: true });
  const underestimate = await check({ ...monthlyRequest, cost: 10, hold: true });
  expect(overestimate).toMatchObject({ resetAt: Date.UTC(2027, 1, 1), window: 31 * DAY_MS });
  advanceTime(2 * MINUTE_MS);
  expect(await check({ ...monthlyRequest, cost: 20_000 })).toMatchObject({ window: 28 * DAY_MS });
  await settle(overestimate, 1000);
  expect(await peek(monthlyRequest)).toMatchObject({ remaining: 80_000 });
  await settle(underestimate, 510);
  expect(await peek(monthlyRequest)).toMatchObject({ remaining: 79_500 });
});

test("settle keeps the refill interval of a sharded bucket when the refund empties its head document", async () => {
  const { check, peek, settle } = openComponent();
  const request = { ...bucketRequest, window: "1d", refill: "interval", shards: 4 };
  const hold = await check({ ...request, hold: true });
  await runAtInterval(20, 1, () => check(request));
  advanceTime(23 * HOUR_MS);
  await settle(hold, 0);
  expect(await peek(request)).toMatchObject({ remaining: 80 });
  advanceTime(HOUR_MS);
  expect(await peek(request)).toMatchObject({ remaining: 100 });
});

test("settle keeps the refill rate of a limit that changed after the hold", async () => {
  const { check, peek, settle } = openComponent();
  const hold = await check({ ...bucketRequest, cost: 10, hold: true });
  await check({ ...bucketRequest, limit: 1000, cost: 80 });
  await settle(hold, 20);
  expect(await peek(bucketRequest)).toMatchObject({ resetAt: Date.now() + 10_000 });
});

test.for([
  [{ window: "1m" }, HOUR_MS],
  [{ window: "3d" }, 3 * DAY_MS],
])("settle accepts a hold under %j for %d ms", async ([options, lifetimeMs]) => {
  const { check, settle } = openComponent();
  const request = { key: "key", limit: 10, hold: true, ...options };
  const [firstHold, secondHold] = [await check(request), await check(request)];
  advanceTime(lifetimeMs);
  expect(await settle(firstHold, 2)).toEqual({ settled: true });
  advanceTime(1);
  expect(await settle(secondHold, 2)).toEqual({ settled: false });
});

test("settle accepts a delayed hold for an hour after its delay", async () => {
  const { check, settle } = openComponent();
  const request = { ...bucketRequest, limit: 1, window: "30m", maxWait: "1h" };
  await check(request);
  const hold = await check({ ...request, hold: true });
  advanceTime(hold.delay + HOUR_MS);
  expect(await settle(hold, 1)).toEqual({ settled: true });
});

test("settle changes nothing for an unknown holdId or an invalid cost", async () => {
  const { check, listDocuments, settle } = openComponent();
  const hold = await check({ ...monthlyRequest, hold: true });
  for (const holdId of ["", "not an id", (await listDocuments("counters"))[0]._id]) {
    expect(await settle({ holdId }, 0)).toEqual({ settled: false });
  }
  for (const cost of [NaN, -1, 0.5]) await expect(settle(hold, cost)).rejects.toEqual(matchConvexConfigError(/^cost /));
  expect(await settle(hold, 1)).toEqual({ settled: true });
});
