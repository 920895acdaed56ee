// History, threshold alerts and the list of throttled keys, through the typed client.
import { convexTest } from "convex-test";
import { anyApi, componentsGeneric, httpRouter, internalMutationGeneric } from "convex/server";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { RateLimiter, registerRoutes, thresholdEventValidator } from "../../src/index.ts";
import { ConvexStorage, createRateLimiter } from "../../src/standalone/index.ts";
import { createArray, runSequentially, sum } from "../support/collections.ts";
import { openComponent } from "../support/component.ts";
import { SECRET } from "../support/deployment.ts";
import { advanceTime, useFrozenClock } from "../support/fakeTimers.ts";
import { matchConvexConfigError } from "../support/matchers.ts";
import { testComponent } from "../support/testComponent.ts";
import { DAY_MS, HOUR_MS, START_TIME } from "../support/time.ts";

useFrozenClock();

const tenantId = "acme";
const org = { tenantId, key: "org" };
const alertOptions = { thresholds: [0.8, 1], onThreshold: anyApi.billing.notify };

/** Runs an app with a limit of 100 a day that keeps history, and binds each client method to it and to `org`. */
function openMeter(options = {}) {
  const alerts = [];
  const limiter = new RateLimiter(
    componentsGeneric().rateLimiter,
    { tokens: { limit: 100, window: "1d", history: "30d", ...options }, plain: { limit: 1, window: "1d" } },
    {
      plans: { pro: { tokens: { limit: 1000 } }, small: { tokens: { limit: 10 } } },
      tenantMultipliers: { suspended: 0 },
    },
  );
  const http = httpRouter();
  registerRoutes(http, limiter, { secret: SECRET });
  const billing = {
    notify: internalMutationGeneric({
      args: thresholdEventValidator,
      handler: (_ctx, event) => void alerts.push(event),
    }),
    fail: internalMutationGeneric({
      args: thresholdEventValidator,
      handler: () => Promise.reject(new Error("failed")),
    }),
  };
  const modules = {
    "./_generated/api.js": async () => ({}),
    "./billing.js": async () => billing,
    "./http.js": async () => ({ default: http }),
  };
  const t = convexTest({ modules, transactionLimits: true });
  testComponent.register(t, "rateLimiter");
  const callFromAction = (method, ...args) => t.action((ctx) => limiter[method](ctx, ...args));
  const bindMethod = (method) => (args) => callFromAction(method, "tokens", { ...org, ...args });
  const getUsageHistory = bindMethod("getUsageHistory");

  /** Runs the scheduled functions that are due within `seconds`; 10 is the documented lag. */
  async function waitForAggregator(seconds = 10) {
    for (let second = 0; second <= seconds; second++) {
      vi.advanceTimersByTime(second && 1000);
      await t.finishInProgressScheduledFunctions();
    }
  }

  return {
    t,
    limiter,
    alerts,
    callFromAction,
    waitForAggregator,
    getUsageHistory,
    ...Object.fromEntries(["check", "recordUsage", "reset", "grantCredits"].map((name) => [name, bindMethod(name)])),
    setTenant: (update) => callFromAction("setTenant", { tenantId, ...update }),
    settle: ({ holdId }, cost) => callFromAction("settle", { holdId, cost }),
    getTotalUsage: async () => {
      await waitForAggregator();
      const days = await getUsageHistory({ from: START_TIME, to: Date.now() + 1, interval: "day" });
      return sum(days.map(({ used }) => used));
    },
    getThresholds: async () => {
      await waitForAggregator();
      return alerts.map(({ threshold }) => threshold);
    },
    listThrottled: async (args) => {
      await waitForAggregator();
      return (await callFromAction("listThrottled", args)).entries;
    },
  };
}

describe("history", () => {
  test("sums checks, batches, settled holds, recorded usage and credits, but no refusal or rollback", async () => {
    const { callFromAction, check, getTotalUsage, grantCredits, limiter, recordUsage, settle, t } = openMeter({
      credits: true,
    });
    await grantCredits({ amount: 500, idempotencyKey: "order" });
    await check({ cost: 1 });
    await callFromAction(
      "checkAll",
      createArray(2, () => ({ name: "tokens", ...org, cost: 2 })),
    );
    await settle(await check({ cost: 50, hold: true }), 10);
    await settle(await check({ cost: 5, hold: true }), 20);
    await recordUsage({ cost: 200 });
    await check({ cost: 1000 });
    const rolledBack = t.mutation(async (ctx) => {
      await limiter.check(ctx, "tokens", org);
      throw new Error("rolled back");
    });
    await expect(rolledBack).rejects.toThrow("rolled back");
    expect(await getTotalUsage()).toBe(235);
  });

  test("excludes an open hold, and includes its estimate once it expires", async () => {
    const { check, getTotalUsage } = openMeter({ window: "1m" });
    await check({ cost: 30, hold: true });
    expect(await getTotalUsage()).toBe(0);
    vi.advanceTimersByTime(HOUR_MS);
    expect(await getTotalUsage()).toBe(30);
  });

  test("of a shadow limit includes the requests that it would have refused", async () => {
    const { check, getTotalUsage, settle } = openMeter({ shadow: true });
    await runSequentially(2, () => check({ cost: 60 }));
    await settle(await check({ cost: 80, hold: true }), 7);
    expect(await getTotalUsage()).toBe(127);
  });

  test("drains a backlog of the largest events within Convex's transaction limits", { timeout: 120_000 }, async () => {
    const { check, countDocuments, listDocuments, runScheduledFunctions, t } = openComponent();
    const plans = createArray(32, (index) => ({ name: String(index).padEnd(128, "p"), limit: 1e6 }));
    await check({ name: "api", tenantId, key: "k".repeat(2048), limit: 1e6, window: "1d", history: "1d", plans });
    const [{ _id, _creationTime, ...event }] = await listDocuments("usageEvents");
    await runSequentially(3, () => t.run((ctx) => runSequentially(500, () => ctx.db.insert("usageEvents", event))));
    await runScheduledFunctions();
    expect(await countDocuments()).not.toHaveProperty("usageEvents");
    expect(sum((await listDocuments("usageHistory"))[0].amounts)).toBe(1501);
  });

  test("includes a failed attempt without waiting for its hold to expire", async () => {
    const { callFromAction, getTotalUsage } = openMeter();
    for (const isSuccess of [true, false]) await callFromAction("attempt", { name: "tokens", ...org }, () => isSuccess);
    expect(await getTotalUsage()).toBe(1);
  });

  test("stays after a reset, and erase deletes it together with pending events", async () => {
    const { callFromAction, check, getTotalUsage, reset } = openMeter();
    await check({ cost: 5 });
    await reset();
    expect(await getTotalUsage()).toBe(5);
    await check({ cost: 5 });
    await callFromAction("erase", org);
    expect(await getTotalUsage()).toBe(0);
  });

  test.for([
    ["Asia/Kathmandu", "hour", "2027-03-13T10:00+05:45", "2027-03-13T11:00+05:45"],
    ["Asia/Kathmandu", "day", "2027-03-13T00:00+05:45", "2027-03-14T00:00+05:45"],
    ["America/New_York", "day", "2027-03-14T00:00-05:00", "2027-03-15T00:00-04:00"],
    ["America/New_York", "hour", "2027-11-07T01:00-04:00", "2027-11-07T01:00-05:00"],
  ])("in %s, the %s from %s ends at %s", async ([timeZone, interval, ...boundaries]) => {
    const { check, getUsageHistory, waitForAggregator } = openMeter();
    const [start, end] = boundaries.map((text) => Date.parse(text));
    for (const [index, time] of [start - 1, start, end - 1, end].entries()) {
      vi.setSystemTime(time);
      await check({ cost: 2 ** index });
    }
    await waitForAggregator();
    expect(await getUsageHistory({ from: start + 1, to: end + 1, interval, timeZone })).toEqual([
      { start, used: 6 },
      { start: end, used: 8 },
    ]);
  });

  test.for([
    ["day", 400, 401],
    ["hour", 90, 2161],
  ])("by %s over %d days is one query, with zeros for idle intervals", async ([interval, days, length]) => {
    const history = await openMeter().getUsageHistory({
      from: START_TIME - days * DAY_MS,
      to: START_TIME,
      interval,
      timeZone: "Europe/Paris",
    });
    expect(history.map(({ used }) => used)).toEqual(createArray(length, () => 0));
  });

  test.for([
    [{ from: START_TIME, to: START_TIME - 1 }, /^to must not be before from/],
    [{ from: 0 }, /^to must be at most 410 days after from/],
    [{ from: START_TIME - 101 * DAY_MS, interval: "hour" }, /^to must be at most 100 days after from/],
    [{ from: 1_798_000_000, to: 1_799_000_000 }, /^to must be a timestamp in milliseconds, not seconds/],
    [{ interval: "week" }, /^interval must be one of "hour", "day"/],
    [{ from: "2027-01-01" }, /^from must be a timestamp/],
    [{ timeZone: "Mars/Olympus" }, /^timeZone must be an IANA time zone/],
  ])("getUsageHistory rejects %j", async ([args, message]) => {
    const promise = openMeter().getUsageHistory({
      from: START_TIME - DAY_MS,
      to: START_TIME,
      interval: "day",
      ...args,
    });
    await expect(promise).rejects.toEqual(matchConvexConfigError(message));
  });

  test("getUsageHistory rejects a limit that keeps no history", async () => {
    const promise = openMeter({ history: undefined }).getUsageHistory({ from: 0, to: 1, interval: "day" });
    await expect(promise).rejects.toEqual(matchConvexConfigError(/requires the history option/));
  });

  test("the aggregator stops when idle, and the purge deletes history after its retention but never credits", async () => {
    const { bindMutation, check, countDocuments, purge, runScheduledFunctions } = openComponent();
    const limit = { name: "tokens", key: "key", limit: 100, window: "1h", history: "30d", credits: true };
    await bindMutation("metering:grantCredits")({ ...limit, amount: 5, idempotencyKey: "order" });
    await runSequentially(20, () => check(limit));
    await runScheduledFunctions();
    expect(await countDocuments()).toMatchObject({ meters: 1, usageHistory: 1 });
    advanceTime(30 * DAY_MS - HOUR_MS);
    await purge();
    expect(await countDocuments()).toEqual({ counters: 1, usageHistory: 1, idempotencyKeys: 1 });
    advanceTime(2 * HOUR_MS);
    await purge();
    expect(await countDocuments()).toEqual({ counters: 1 });
  });

  test("the purge restarts an aggregator whose scheduled function was lost", async () => {
    const { check, countDocuments, purge, t } = openComponent();
    await t.run((ctx) => ctx.db.insert("aggregators", {}));
    await check({ name: "tokens", key: "key", limit: 100, window: "1h", history: "30d" });
    await purge();
    expect(await countDocuments()).toEqual({ counters: 1, meters: 1, usageHistory: 1 });
  });
});

describe("onThreshold", () => {
  test("is scheduled once per threshold and window, with the settled usage", async () => {
    const { alerts, check, getThresholds } = openMeter(alertOptions);
    const { resetAt } = await check({ cost: 79 });
    expect(await getThresholds()).toEqual([]);
    await runSequentially(30, () => check());
    expect(await getThresholds()).toEqual([0.8, 1]);
    expect(alerts[0]).toEqual({ name: "tokens", ...org, threshold: 0.8, used: 80, limit: 100, resetAt });
    advanceTime(DAY_MS);
    await check({ cost: 100 });
    expect(await getThresholds()).toEqual([0.8, 1, 0.8, 1]);
  });

  test("ignores the estimate of an open hold, and counts its true cost", async () => {
    const { check, getThresholds, settle } = openMeter({ ...alertOptions, history: undefined });
    await settle(await check({ cost: 100, hold: true }), 72);
    const hold = await check({ cost: 28, hold: true });
    expect(await getThresholds()).toEqual([]);
    await settle(hold, 8);
    expect(await getThresholds()).toEqual([0.8]);
  });

  test.for([
    ["a reset", ({ reset }) => reset(), 80],
    ["a higher limit", ({ setTenant }) => setTenant({ plan: "pro" }), 720],
  ])("is scheduled again after %s", async ([, rearm, cost]) => {
    const meter = openMeter(alertOptions);
    await meter.check({ cost: 80 });
    await rearm(meter);
    await meter.check({ cost: cost - 1 });
    expect(await meter.getThresholds()).toEqual([0.8]);
    await meter.check();
    expect(await meter.getThresholds()).toEqual([0.8, 0.8]);
  });

  test("is scheduled when a downgrade puts the usage above a threshold", async () => {
    const { alerts, check, getThresholds, setTenant } = openMeter(alertOptions);
    await check({ cost: 9 });
    await setTenant({ plan: "small" });
    expect([await getThresholds(), alerts[0]]).toMatchObject([[0.8], { used: 9, limit: 10 }]);
  });

  test("is not scheduled for the counter of a rule", async () => {
    const { check, getThresholds } = openMeter({ ...alertOptions, rules: [{ limit: 5 }] });
    await check({ cost: 5 });
    expect(await getThresholds()).toEqual([]);
  });

  test("does not repeat when requests alternate between two limits", async () => {
    const { check, getThresholds } = openMeter(alertOptions);
    await check({ cost: 80 });
    await runSequentially(6, (index) => check({ limit: index % 2 === 0 ? 1000 : 100 }));
    expect(await getThresholds()).toEqual([0.8]);
  });

  test("counts usage from before a change of the billing anchor", async () => {
    const { check, getThresholds, setTenant, settle } = openMeter({
      ...alertOptions,
      window: { every: "month", anchor: "tenant" },
    });
    await check({ cost: 40 });
    const hold = await check({ cost: 30, hold: true });
    await setTenant({ billingAnchor: START_TIME + 3 * DAY_MS });
    await settle(hold, 30);
    await check({ cost: 10 });
    expect(await getThresholds()).toEqual([0.8]);
  });

  test.for(["fail", "removed"])("as billing:%s does not stop history", async (functionName) => {
    const logError = vi.spyOn(console, "error").mockImplementation(() => {});
    onTestFinished(() => logError.mockRestore());
    const { check, getTotalUsage } = openMeter({ ...alertOptions, onThreshold: anyApi.billing[functionName] });
    await check({ cost: 90 });
    expect(await getTotalUsage()).toBe(90);
    await check({ cost: 10 });
    expect(await getTotalUsage()).toBe(100);
    expect(logError).toHaveBeenCalled();
  });
});

describe("listThrottled", () => {
  test("lists a temporary suspension that follows a temporary multiplier", async () => {
    const { listThrottled, setTenant } = openMeter();
    await setTenant({ multiplier: 2, expiresAt: START_TIME + DAY_MS });
    await setTenant({ multiplier: 0, expiresAt: START_TIME + HOUR_MS });
    expect(await listThrottled()).toEqual([{ tenantId, reason: "suspended", until: START_TIME + HOUR_MS }]);
  });

  test("lists a permanent suspension after a temporary one has expired", async () => {
    const { listThrottled, setTenant } = openMeter();
    await setTenant({ multiplier: 0 });
    await setTenant({ multiplier: 0, expiresAt: START_TIME + HOUR_MS });
    advanceTime(2 * HOUR_MS);
    expect(await listThrottled()).toEqual([{ tenantId, reason: "suspended" }]);
  });

  test("lists suspensions, blocks, and exhausted and locked keys across tenants, and filters them", async () => {
    const { callFromAction, check, listThrottled, setTenant } = openMeter({
      lockout: "2d",
      rules: [{ id: "open", conditions: [{ field: "key", operator: "eq", value: "light" }], limit: 500 }],
    });
    await setTenant({ tenantId: "suspended", multiplier: 0 });
    await setTenant({ tenantId: "paused", multiplier: 0, expiresAt: START_TIME + HOUR_MS });
    await setTenant({ tenantId: "paid", multiplier: 2 });
    await callFromAction("block", { name: "plain", key: "blocked", duration: "1h" });
    await callFromAction("block", { name: "plain", key: "expired", duration: "1s" });
    await check({ cost: 100 });
    await check({ key: "light", cost: 100 });
    await callFromAction("check", "plain", org);
    const entries = [
      { tenantId: "suspended", reason: "suspended" },
      { tenantId: "paused", reason: "suspended", until: START_TIME + HOUR_MS },
      { key: "blocked", name: "plain", reason: "blocked", until: START_TIME + HOUR_MS },
      { ...org, name: "tokens", reason: "lockout", until: START_TIME + 2 * DAY_MS },
    ];
    expect(await listThrottled()).toEqual(entries);
    expect(await listThrottled({ tenantId })).toEqual(entries.slice(3));
    expect(await listThrottled({ name: "plain" })).toEqual(entries.slice(0, 3));
  });

  test.for([
    ["a reset", ({ reset }) => reset()],
    ["an upgrade", ({ setTenant }) => setTenant({ plan: "pro" })],
    ["a grant of credits", ({ grantCredits }) => grantCredits({ amount: 1, idempotencyKey: "order" })],
    ["a refund", ({ settle }, hold) => settle(hold, 99)],
    ["the end of the window", () => advanceTime(DAY_MS)],
  ])("omits an exhausted key after %s", async ([, restoreQuota]) => {
    const meter = openMeter({ credits: true });
    const hold = await meter.check({ cost: 100, hold: true });
    expect(await meter.listThrottled()).toEqual([
      { ...org, name: "tokens", reason: "limit", until: START_TIME + DAY_MS },
    ]);
    await restoreQuota(meter, hold);
    expect(await meter.listThrottled()).toEqual([]);
  });

  test.for([
    ["a downgrade", () => {}, ({ setTenant }) => setTenant({ plan: "small" })],
    [
      "the expiry of a temporary plan",
      ({ setTenant }) => setTenant({ plan: "pro", expiresAt: START_TIME + HOUR_MS }),
      () => advanceTime(HOUR_MS),
      500,
    ],
    [
      "a negative grant",
      ({ grantCredits }) => grantCredits({ amount: 9, idempotencyKey: "order" }),
      ({ grantCredits }) => grantCredits({ amount: -9, idempotencyKey: "refund" }),
      100,
    ],
  ])("includes a key that %s exhausts without a further request", async ([, arrange, removeQuota, cost = 50]) => {
    const meter = openMeter({ credits: true });
    await arrange(meter);
    await meter.check({ cost });
    expect(await meter.listThrottled()).toEqual([]);
    await removeQuota(meter);
    expect(await meter.listThrottled()).toMatchObject([{ ...org, reason: "limit" }]);
  });

  test("returns a key on its first page among many tenants with temporary settings", async () => {
    const { check, listThrottled, setTenant } = openMeter();
    await runSequentially(110, async (index) => {
      await setTenant({ tenantId: `trial${index}`, plan: "pro", expiresAt: START_TIME + HOUR_MS });
      await check({ tenantId: `trial${index}` });
    });
    await check({ cost: 100 });
    expect(await listThrottled()).toMatchObject([org]);
  });

  test("pages without omitting or repeating an entry", async () => {
    const { callFromAction, waitForAggregator } = openMeter();
    const keys = createArray(230, (index) => `key${index}`);
    for (const key of keys.slice(0, 110)) await callFromAction("block", { name: "plain", key, duration: "1h" });
    for (const key of keys.slice(110)) await callFromAction("check", "tokens", { key, cost: 100 });
    await waitForAggregator();
    const pages = [];
    for (let cursor; cursor !== null; cursor = pages.at(-1).cursor)
      pages.push(await callFromAction("listThrottled", { cursor }));
    expect(pages.flatMap(({ entries }) => entries.map(({ key }) => key))).toEqual(keys);
    expect(pages).toHaveLength(3);
    await expect(callFromAction("listThrottled", { cursor: "[9]" })).rejects.toEqual(
      matchConvexConfigError(/^cursor /),
    );
  });
});

test("a fleet server gets the multiplier, plan, credits, history and thresholds that the app declares", async () => {
  const { getThresholds, getTotalUsage, grantCredits, setTenant, t } = openMeter({ ...alertOptions, credits: true });
  await setTenant({ plan: "pro" });
  await grantCredits({ amount: 50, idempotencyKey: "order" });
  const storage = new ConvexStorage({
    url: "http://localhost",
    secret: SECRET,
    fetch: (url, init) => t.fetch(url.pathname, init),
  });
  const server = createRateLimiter({ defaultConfig: { id: "tokens", limit: 100, window: "1d" }, storage });
  expect(await server.check(org, { cost: 1020 })).toMatchObject({
    allowed: true,
    limit: 1000,
    remaining: 30,
    credits: 30,
  });
  expect([await getTotalUsage(), await getThresholds()]).toEqual([1020, [0.8, 1]]);
  expect(await server.check({ ...org, tenantId: "suspended" })).toMatchObject({ reason: "blocked" });

  const mismatched = createRateLimiter({ defaultConfig: { id: "tokens", limit: 100, window: "1m" }, storage });
  await expect(mismatched.check(org)).rejects.toThrow(
    /^window and algorithm must be 86400000 ms and "fixed-window", .*"tokens".*received 60000 ms and "fixed-window"$/,
  );
});

test("the purge records an expired hold once, also for a fleet request on a monthly quota after an hour", async () => {
  const { bindMutation, bindQuery, countDocuments, purge } = openComponent();
  const item = JSON.stringify({
    name: "api",
    key: "key",
    limit: 100,
    window: { every: "month" },
    history: "90d",
    hold: true,
  });
  const getHistory = () =>
    bindQuery("history:getUsageHistory")({
      name: "api",
      key: "key",
      from: START_TIME,
      to: START_TIME + 1,
      interval: "day",
    });
  await bindMutation("fleet:checkEach")({ limits: [item, item] });
  advanceTime(HOUR_MS + 1000);
  expect(await getHistory()).toMatchObject([{ used: 2 }]);
  await purge();
  expect(await getHistory()).toMatchObject([{ used: 2 }]);
  expect(await countDocuments()).not.toHaveProperty("holds");
});
