// Plans, billing periods, recorded usage, previews and credits, through the typed client.
import * as fc from "fast-check";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { RateLimiter } from "../../src/index.ts";
import { declarationsKey } from "../../src/client/declarations.ts";
import { openApp } from "../support/app.ts";
import { createArray, runSequentially, sum } from "../support/collections.ts";
import { advanceTime, useFrozenClock } from "../support/fakeTimers.ts";
import { matchConvexConfigError } from "../support/matchers.ts";
import { DAY_MS, HOUR_MS } from "../support/time.ts";

useFrozenClock();

const tenantId = "acme";
const org = { tenantId, key: "org" };
const plans = { free: {}, pro: { tokens: { limit: 1000 } }, small: { tokens: { limit: 10 } } };

/** Runs an app with one limit of 100 an hour, and binds each client method to it and to `org`. */
function openMeter(options = {}, limiterOptions = { plans }) {
  const app = openApp({ tokens: { limit: 100, window: "1h", ...options } }, limiterOptions);
  const bindMethod = (method) => (args) => app.callFromAction(method, "tokens", { ...org, ...args });
  let grantCount = 0;
  return {
    ...app,
    ...Object.fromEntries(
      ["check", "peek", "previewCheck", "recordUsage", "reset"].map((name) => [name, bindMethod(name)]),
    ),
    grantCredits: (amount, idempotencyKey = `order${grantCount++}`) =>
      bindMethod("grantCredits")({ amount, idempotencyKey }),
    setTenant: (update) => app.callFromAction("setTenant", { tenantId, ...update }),
    settle: ({ holdId }, cost) => app.callFromAction("settle", { holdId, cost }),
  };
}

describe("plans", () => {
  test("a plan change keeps the usage", async () => {
    const { check, setTenant } = openMeter();
    await check({ cost: 100 });
    await setTenant({ plan: "pro" });
    expect(await check()).toMatchObject({ allowed: true, limit: 1000, remaining: 899 });
    await setTenant({ plan: "small" });
    expect(await check()).toMatchObject({ allowed: false, limit: 10 });
  });

  test("a plan change keeps a lock", async () => {
    const { check, setTenant } = openMeter({ lockout: "1d" });
    await check({ cost: 100 });
    await setTenant({ plan: "pro" });
    expect(await check()).toMatchObject({ reason: "lockout" });
  });

  test("a plan sets the capacity of a bucket", async () => {
    const { peek, setTenant } = openMeter(
      { algorithm: "token-bucket", capacity: 5 },
      { plans: { pro: { tokens: { capacity: 50 } } } },
    );
    await setTenant({ plan: "pro" });
    expect(await peek()).toMatchObject({ limit: 100, remaining: 50 });
  });

  const limits = [{ name: "tokens", limit: 7 }];
  const rule = { id: "all", limit: 30 };

  test.for([
    [{ plan: "free" }, {}, [], { limit: 100, source: "default", plan: "free" }],
    [{ plan: "pro" }, {}, [], { limit: 1000, source: "plan", plan: "pro" }],
    [{ plan: "pro" }, { limit: 40 }, [], { limit: 40, source: "call" }],
    [{ plan: "pro", multiplier: 2 }, {}, [], { limit: 2000, source: "tenant" }],
    [{ plan: "pro", multiplier: 2 }, { limit: 40 }, [], { limit: 80, source: "tenant" }],
    [{ plan: "pro", multiplier: 2, limits }, { limit: 40 }, [], { limit: 7, source: "tenant" }],
    [{ plan: "pro", limits }, {}, [rule], { limit: 30, source: "rule", ruleId: "all" }],
    [{ plan: "pro" }, {}, [{ block: true }], { reason: "blocked", source: "rule" }],
    [{ plan: "pro", multiplier: 0 }, {}, [rule], { reason: "blocked", source: "suspension" }],
  ])("the settings %j, request %j and rules %j preview as %j", async ([settings, request, rules, expected]) => {
    const { previewCheck, setTenant } = openMeter({ rules });
    await setTenant(settings);
    expect(await previewCheck(request)).toMatchObject(expected);
  });

  test("setTenant rejects an undeclared plan and changes nothing", async () => {
    const { callFromAction, setTenant } = openMeter();
    await expect(setTenant({ plan: "gold", multiplier: 2 })).rejects.toEqual(
      matchConvexConfigError(/^plan must be one of "free", "pro", "small"; received the string "gold"$/),
    );
    expect(await callFromAction("getTenant", { tenantId })).toBeNull();
  });

  test.for([{ billingAnchor: "2027-01-01" }, { limits: { tokens: 5 } }, { multiplier: "2" }, { expiresAt: null }])(
    "setTenant rejects %j with the field's name",
    async (update) => {
      await expect(openMeter().setTenant(update)).rejects.toEqual(
        matchConvexConfigError(new RegExp(`^${Object.keys(update)[0]} `)),
      );
    },
  );

  test("a stored plan that is no longer declared gets the declared limit and a warning", async () => {
    const warn = vi.spyOn(console, "warn").mockImplementation(() => {});
    onTestFinished(() => warn.mockRestore());
    const { limiter, setTenant, t } = openMeter();
    await setTenant({ plan: "pro" });
    const redeployed = new RateLimiter(limiter[declarationsKey].component, { tokens: { limit: 100, window: "1h" } });
    expect(await t.mutation((ctx) => redeployed.check(ctx, "tokens", org))).toMatchObject({ limit: 100 });
    expect(warn).toHaveBeenCalledExactlyOnceWith(expect.stringContaining('the plan "pro", which is not declared'));
  });
});

describe('a window with anchor: "tenant"', () => {
  // The clock starts on 4 January 2027.
  const window = { every: "month", anchor: "tenant" };
  const getDate = (day, month = 0) => Date.UTC(2027, month, day);

  test.for([
    [{}, "month", getDate(1, 1)],
    [{ billingAnchor: Date.UTC(2026, 2, 20) }, "month", getDate(20)],
    [{ billingAnchor: Date.UTC(2026, 2, 20) }, "year", getDate(20, 2)],
  ])("with the settings %j ends its %s at %d", async ([settings, every, resetAt]) => {
    const { check, peek, setTenant } = openMeter({ window: { ...window, every } });
    await setTenant(settings);
    expect([await check(), await peek()]).toMatchObject([{ resetAt }, { resetAt, remaining: 99 }]);
  });

  test.for([10, 25])("keeps its usage and holds when the anchor moves from the 20th to day %d", async (day) => {
    const { check, peek, setTenant, settle } = openMeter({ window });
    await setTenant({ billingAnchor: getDate(20) });
    const hold = await check({ cost: 60, hold: true });
    await setTenant({ billingAnchor: getDate(day) });
    await settle(hold, 40);
    vi.setSystemTime(getDate(day) - 1);
    expect(await peek()).toEqual({ limit: 100, remaining: 60, resetAt: getDate(day) });
    advanceTime(1);
    expect(await check()).toMatchObject({ remaining: 99, resetAt: getDate(day, 1) });
  });

  test("ends by the permanent anchor after a temporary one expires", async () => {
    const { check, peek, setTenant, t } = openMeter({ window });
    await setTenant({ billingAnchor: getDate(20) });
    await check();
    await setTenant({ billingAnchor: getDate(28), expiresAt: getDate(6) });
    expect(await peek()).toMatchObject({ resetAt: getDate(28) });
    await t.finishAllScheduledFunctions(vi.runAllTimers);
    expect(await peek()).toMatchObject({ remaining: 99, resetAt: getDate(20) });
  });

  test("moves for every key of a tenant that has more counters than one batch", async () => {
    const { callFromAction, peek, setTenant, t } = openMeter({ window });
    for (let batch = 0; batch < 10; batch++) {
      await callFromAction(
        "checkAll",
        createArray(60, (index) => ({ name: "tokens", tenantId, key: `${batch} ${index}` })),
      );
    }
    await setTenant({ billingAnchor: getDate(10) });
    await t.finishAllScheduledFunctions(vi.runAllTimers);
    expect([await peek({ key: "0 0" }), await peek({ key: "9 9" })]).toMatchObject([
      { resetAt: getDate(10) },
      { resetAt: getDate(10) },
    ]);
  });
});

describe("recordUsage", () => {
  test.for(ALGORITHM_NAMES)(
    "records a cost above the capacity of a %s, and returns what peek does",
    async (algorithm) => {
      const { peek, previewCheck, recordUsage } = openMeter({ algorithm });
      expect(await recordUsage({ cost: 120 })).toEqual(await peek());
      expect(await previewCheck()).toMatchObject({ allowed: false, remaining: 0, used: 120 });
    },
  );

  test("records the excess on a bucket as an overdraft", async () => {
    const { check, recordUsage } = openMeter({ algorithm: "token-bucket" });
    await recordUsage({ cost: 149 });
    expect(await check()).toMatchObject({ allowed: false, retryAfter: HOUR_MS / 2 });
  });

  test("records under a block, from the window's quota before credits", async () => {
    const { callFromAction, grantCredits, previewCheck, recordUsage } = openMeter({ credits: true });
    await grantCredits(50);
    await callFromAction("block", { ...org, name: "tokens", duration: "1m" });
    expect(await recordUsage({ cost: 30 })).toMatchObject({ remaining: 0, credits: 50 });
    expect(await previewCheck()).toMatchObject({ reason: "blocked", source: "block", used: 30 });
  });

  test("ignores an idempotencyKey that repeats for the same key within 30 days", async () => {
    const { recordUsage } = openMeter({ window: "90d" });
    const usage = { cost: 10, idempotencyKey: "event" };
    await recordUsage(usage);
    advanceTime(30 * DAY_MS);
    expect([await recordUsage(usage), await recordUsage({ ...usage, key: "other" })]).toMatchObject([
      { remaining: 90 },
      { remaining: 90 },
    ]);
    advanceTime(1);
    expect(await recordUsage(usage)).toMatchObject({ remaining: 80 });
  });

  test.for([{}, { cost: 1.5 }, { cost: -1 }, { cost: 1, idempotencyKey: "" }, { cost: 1, hold: true }])(
    "rejects %j",
    async (args) => {
      const { peek, recordUsage } = openMeter();
      await expect(recordUsage(args)).rejects.toEqual(matchConvexConfigError(/cost|idempotencyKey/));
      expect(await peek()).toMatchObject({ remaining: 100 });
    },
  );
});

test("settleAll settles each open hold of a batch once", async () => {
  const { callFromAction, peek } = openMeter();
  const batch = ["org", "seat"].map((key) => ({ name: "tokens", tenantId, key, cost: 50, hold: true }));
  const holdIds = (await callFromAction("enforceAll", batch)).results.map(({ holdId }) => holdId);
  const { results } = await callFromAction("settleAll", { holdIds: [...holdIds, holdIds[0], "unknown"], cost: 20 });
  expect(results.map(({ settled }) => settled)).toEqual([true, true, false, false]);
  expect([await peek(), await peek({ key: "seat" })]).toMatchObject([{ remaining: 80 }, { remaining: 80 }]);
});

test.for([{ holdId: "id" }, { cost: 1 }])("settle rejects %j with a code", async (args) => {
  await expect(openMeter().callFromAction("settle", args)).rejects.toEqual(matchConvexConfigError(/^(cost|holdId) /));
});

describe("credits", () => {
  test("settle returns the credits that its own mutation consumed from a sharded balance", async () => {
    const { t, limiter, check, grantCredits, peek } = openMeter({ credits: true, shards: 8 });
    await grantCredits(10_000);
    const { holdId } = await check({ cost: 100, hold: true });
    await check();
    advanceTime(1);
    await t.mutation(async (ctx) => {
      await limiter.check(ctx, "tokens", { ...org, cost: 50 });
      await limiter.settle(ctx, { holdId, cost: 0 });
    });
    expect(await peek()).toMatchObject({ credits: 10_000, remaining: 10_049 });
  });

  test("settleAll returns an overage within the read limit, with 640 open holds", async () => {
    const { callFromAction, check, grantCredits, peek } = openMeter({ limit: 64_000, credits: true, shards: 1 });
    await grantCredits(1000);
    const batch = createArray(64, () => ({ name: "tokens", ...org, cost: 100, hold: true }));
    const [{ results }] = await runSequentially(10, () => callFromAction("checkAll", batch));
    await check({ cost: 500 });
    await callFromAction("settleAll", { holdIds: results.map(({ holdId }) => holdId), cost: 40 });
    expect(await peek()).toMatchObject({ credits: 1000, remaining: 1000 + 64 * 60 - 500 });
  });

  async function openWithCredits(amount, options) {
    const meter = openMeter({ credits: true, ...options });
    await meter.grantCredits(amount);
    return meter;
  }

  test("are consumed after the window's quota, and carry over to the next window", async () => {
    const { check, peek } = await openWithCredits(50);
    expect(await check({ cost: 90 })).toMatchObject({ remaining: 60, credits: 50 });
    expect(await check({ cost: 30 })).toMatchObject({ remaining: 30, credits: 30 });
    advanceTime(HOUR_MS);
    expect(await peek()).toEqual({ limit: 100, remaining: 130, credits: 30, resetAt: null });
  });

  test.for([
    [51, { allowed: false, reason: "limit", retryAfter: HOUR_MS, remaining: 50 }],
    [150, { allowed: false, reason: "limit", retryAfter: HOUR_MS }],
    [151, { allowed: false, reason: "too-large" }],
    [50, { allowed: true, remaining: 0, credits: 0 }],
  ])("with an exhausted window and a balance of 50, a cost of %d gets %j", async ([cost, expected]) => {
    const { check } = await openWithCredits(50);
    await check({ cost: 100 });
    expect(await check({ cost })).toMatchObject(expected);
  });

  test("a batch is tested against the quota and credits by its total", async () => {
    const { callFromAction, peek } = await openWithCredits(50);
    const checkCosts = (costs) =>
      callFromAction(
        "checkAll",
        costs.map((cost) => ({ name: "tokens", ...org, cost })),
      );
    expect(await checkCosts([80, 40, 31])).toMatchObject({ allowed: false });
    expect(await checkCosts([80, 40, 29])).toMatchObject({
      allowed: true,
      results: [{ credits: 50 }, { credits: 30 }, { credits: 1 }],
    });
    expect(await peek()).toMatchObject({ remaining: 1 });
  });

  test("a downgrade below the usage, a reset and another window do not reduce the balance", async () => {
    const { check, peek, reset, setTenant } = await openWithCredits(50);
    await check({ cost: 80 });
    await setTenant({ plan: "small" });
    expect(await check({ cost: 5 })).toMatchObject({ allowed: true, remaining: 45, credits: 45 });
    await reset();
    expect([await peek(), await peek({ window: "1d" })]).toMatchObject([{ remaining: 55 }, { credits: 45 }]);
  });

  test("a refund returns credits first, even after the window has ended", async () => {
    const { check, peek, settle } = await openWithCredits(50, { window: "1m" });
    const hold = await check({ cost: 140, hold: true });
    advanceTime(120_000);
    await settle(hold, 110);
    expect(await peek()).toMatchObject({ credits: 40, remaining: 140 });
  });

  test("settling above the estimate uses the quota of the current plan, then credits, then an overdraft", async () => {
    const { check, previewCheck, setTenant, settle } = await openWithCredits(50);
    const holds = [await check({ cost: 50, hold: true }), await check({ cost: 50, hold: true })];
    await setTenant({ plan: "pro" });
    await settle(holds[0], 900);
    expect(await previewCheck()).toMatchObject({ used: 950, credits: 50 });
    await settle(holds[1], 200);
    expect(await previewCheck()).toMatchObject({ used: 1050, credits: 0, remaining: 0 });
  });

  test.for([
    ["before", [0, 1]],
    ["after", [1, 0]],
  ])(
    "are returned when the hold that exhausted the quota is settled %s the one that consumed them",
    async ([, order]) => {
      const { check, previewCheck, settle } = await openWithCredits(500);
      const holds = [await check({ cost: 100, hold: true }), await check({ cost: 50, hold: true })];
      await check({ cost: 20 });
      for (const index of order) await settle(holds[index], [10, 50][index]);
      expect(await previewCheck()).toMatchObject({ used: 80, credits: 500 });
    },
  );

  test("of an earlier window are not returned by a refund", async () => {
    const { check, previewCheck, settle } = await openWithCredits(500);
    await check({ cost: 300 });
    advanceTime(HOUR_MS);
    const hold = await check({ cost: 100, hold: true });
    await check({ cost: 30 });
    await settle(hold, 0);
    expect(await previewCheck()).toMatchObject({ used: 30, credits: 300 });
  });

  test.for([1, 4, "auto"])(
    "with shards %s pay for exactly the settled usage above the quota, in any order of settling",
    async (shards) => {
      const step = fc.record({
        estimate: fc.integer({ min: 1, max: 60 }),
        cost: fc.nat(60),
        settleIndex: fc.option(fc.nat(9), { freq: 2 }),
      });
      const property = fc.asyncProperty(fc.array(step, { minLength: 3, maxLength: 12 }), async (steps) => {
        const { check, previewCheck, settle } = await openWithCredits(1000, { shards });
        const openHolds = [];
        for (const { estimate, cost, settleIndex } of steps) {
          openHolds.push([await check({ cost: estimate, hold: true }), cost]);
          advanceTime(5);
          if (settleIndex !== null) await settle(...openHolds.splice(settleIndex % openHolds.length, 1)[0]);
        }
        for (const openHold of openHolds) await settle(...openHold);
        const total = sum(steps.map(({ cost }) => cost));
        expect(await previewCheck()).toMatchObject({
          used: Math.min(100, total),
          credits: 1000 - Math.max(0, total - 100),
        });
      });
      await fc.assert(property, { seed: 1, numRuns: 40 });
    },
  );

  test("do not extend the limit of a rule", async () => {
    const { check, grantCredits } = await openWithCredits(50, { rules: [{ id: "slow", limit: 5, window: "1m" }] });
    expect(await check({ cost: 6 })).toMatchObject({ allowed: false });
    expect(await grantCredits(0)).toEqual({ credits: 50 });
  });

  test("are not consumed during a temporary suspension while the multiplied quota has remaining capacity", async () => {
    const { recordUsage, setTenant } = await openWithCredits(50);
    await setTenant({ multiplier: 10 });
    await setTenant({ multiplier: 0, expiresAt: Date.now() + 1000 });
    expect(await recordUsage({ cost: 300 })).toMatchObject({ remaining: 0, credits: 50 });
  });

  test("are not consumed by a settle after a deploy that raised the limit", async () => {
    const { check, grantCredits, limiter, t } = await openWithCredits(50);
    const { holdId } = await check({ cost: 50, hold: true });
    const redeployed = new RateLimiter(limiter[declarationsKey].component, {
      tokens: { limit: 5000, window: "1h", credits: true },
    });
    await t.mutation((ctx) => redeployed.settle(ctx, { holdId, cost: 150 }));
    expect(await grantCredits(0)).toEqual({ credits: 50 });
  });

  test("a repeated grant changes nothing, and a negative one stops at 0", async () => {
    const { check, grantCredits } = openMeter({ credits: true });
    expect([await grantCredits(50, "order"), await grantCredits(50, "order")]).toEqual([
      { credits: 50 },
      { credits: 50 },
    ]);
    await check({ cost: 120 });
    expect([await grantCredits(-100), await grantCredits(5)]).toEqual([{ credits: 0 }, { credits: 5 }]);
  });

  test("a shadow limit consumes no credits", async () => {
    const { check, grantCredits } = await openWithCredits(50, { shadow: true });
    await check({ cost: 120 });
    expect(await grantCredits(0)).toEqual({ credits: 50 });
  });

  test("list omits the balance, and erase deletes it", async () => {
    const { callFromAction, peek } = await openWithCredits(50);
    expect((await callFromAction("list", { tenantId })).counters).toEqual([]);
    await callFromAction("erase", org);
    expect(await peek()).toMatchObject({ credits: 0 });
  });

  test.for([
    [{ credits: true }, 1.5, "order", /^amount must be an integer .*; received 1.5$/],
    [{ credits: true }, 5, null, /^idempotencyKey must be/],
    [{}, 5, "order", /requires a fixed-window limit with credits: true/],
  ])(
    "grantCredits on a limit with %j rejects the amount %d with the idempotencyKey %j",
    async ([options, amount, idempotencyKey, message]) => {
      const { grantCredits, peek } = openMeter(options);
      await expect(grantCredits(amount, idempotencyKey)).rejects.toEqual(matchConvexConfigError(message));
      expect(await peek()).toMatchObject({ remaining: 100 });
    },
  );
});
