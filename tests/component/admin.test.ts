import { describe, expect, test } from "vitest";
import { createArray, runSequentially } from "../support/collections.ts";
import { openComponent } from "../support/component.ts";
import { advanceTime, runAtInterval, useFrozenClock } from "../support/fakeTimers.ts";
import { matchConvexConfigError } from "../support/matchers.ts";
import { DAY_MS, HOUR_MS } from "../support/time.ts";

useFrozenClock();

const api = { name: "api", tenantId: "acme", key: "key", limit: 100, window: "30d" };

describe("setTenant", () => {
  test("a temporary limit applies to the next request, keeps the usage, and expires", async () => {
    const { admin, check, peek } = openComponent();
    await check({ ...api, cost: 100 });
    const raise = { tenantId: "acme", limits: [{ name: "api", limit: 1000 }], expiresAt: Date.now() + 7 * DAY_MS };
    await admin.setTenant(raise);
    expect(await check(api)).toMatchObject({ allowed: true, limit: 1000, remaining: 899 });
    advanceTime(7 * DAY_MS - 1);
    expect(await peek(api)).toMatchObject({ limit: 1000, remaining: 899 });
    expect(await admin.getTenant({ tenantId: "acme" })).toEqual(raise);
    advanceTime(1);
    expect(await check(api)).toMatchObject({ allowed: false, limit: 100 });
    expect(await admin.getTenant({ tenantId: "acme" })).toBeNull();
  });

  const bucket = { algorithm: "token-bucket", capacity: 20 };
  const limits = [
    { name: "other", limit: 1 },
    { name: "api", limit: 500 },
  ];

  test.for([
    [{ multiplier: 0.29 }, {}, 29, 29],
    [{ multiplier: 0.001 }, {}, 1, 1],
    [{ multiplier: 2.5 }, bucket, 250, 50],
    [{ multiplier: 2 }, { multiplier: 0 }, 200, 200],
    [{ limits: limits.slice(0, 1) }, { multiplier: 3 }, 300, 300],
    [{ multiplier: 2, limits }, bucket, 500, 100],
    [{ limits }, { rules: [{ window: "1m" }] }, 500, 500],
    [{ limits }, { rules: [{ limit: 7 }] }, 7, 7],
    [{ multiplier: 2, limits }, { rules: [{ limit: 7 }] }, 14, 14],
    [{ multiplier: 1e6 }, { limit: 1e12 }, 1e12, 1e12],
  ])(
    "the settings %j and the request %j give a limit of %d with %d remaining",
    async ([settings, request, limit, remaining]) => {
      const { admin, peek } = openComponent();
      await admin.setTenant({ tenantId: "acme", ...settings });
      expect(await peek({ ...api, ...request })).toMatchObject({ limit, remaining });
    },
  );

  test.for([
    ["a lower limit", { multiplier: 0.02 }, {}, 2, 1, HOUR_MS],
    ["a limit below the cost", { multiplier: 0.02 }, {}, 2, 5, HOUR_MS],
    [
      "a higher limit",
      { multiplier: 10 },
      { algorithm: "token-bucket", window: 1000 * HOUR_MS },
      1000,
      2,
      902 * HOUR_MS,
    ],
    ["a higher limit that the cost requires", { multiplier: 10 }, {}, 1000, 200, undefined],
  ])(
    "retryAfter accounts for %s that expires during the wait",
    async ([, settings, options, usage, cost, retryAfter]) => {
      const { admin, check } = openComponent();
      await admin.setTenant({ tenantId: "acme", ...settings, expiresAt: Date.now() + HOUR_MS + 0.5 });
      await check({ ...api, ...options, cost: usage });
      const result = await check({ ...api, ...options, cost });
      expect([result.reason, result.retryAfter]).toEqual(["limit", retryAfter]);
    },
  );

  test("a temporary suspension has a retryAfter, unless the declared multiplier is also 0", async () => {
    const { admin, check } = openComponent();
    await admin.setTenant({ tenantId: "acme", multiplier: 0, limits, expiresAt: Date.now() + HOUR_MS });
    expect(await check(api)).toMatchObject({ reason: "blocked", retryAfter: HOUR_MS });
    expect(await check({ ...api, multiplier: 0 })).not.toHaveProperty("retryAfter");
    await admin.removeTenant({ tenantId: "acme" });
    expect(await check(api)).toMatchObject({ allowed: true });
  });

  // An update is [multiplier, hours until it expires]. The result is the multiplier now, in 2 hours and in 10 hours.
  test.for([
    ["a temporary raise does not end a suspension", [[0], [2, 5]], [0, 0, 0]],
    [
      "a temporary raise does not shorten a suspension",
      [
        [0, 5],
        [2, 1],
      ],
      [0, 0, undefined],
    ],
    [
      "a temporary raise outlasts a suspension",
      [
        [2, 5],
        [0, 1],
      ],
      [0, 2, undefined],
    ],
    [
      "a temporary raise applies after a suspension",
      [
        [0, 1],
        [2, 5],
      ],
      [0, 2, undefined],
    ],
    ["a permanent multiplier ends a temporary suspension", [[0, 5], [3]], [3, 3, 3]],
    ["a permanent suspension overrides a temporary raise", [[2, 5], [0]], [0, 0, 0]],
    ["a temporary null is a grace period", [[0], [null, 1]], [undefined, 0, 0]],
  ])("%s", async ([, updates, expected]) => {
    const { admin } = openComponent();
    for (const [multiplier, hours] of updates) {
      await admin.setTenant({ tenantId: "acme", multiplier, expiresAt: hours && Date.now() + hours * HOUR_MS });
    }
    const multipliers = [];
    for (const hours of [0, 2, 8]) {
      advanceTime(hours * HOUR_MS);
      multipliers.push((await admin.getTenant({ tenantId: "acme" }))?.multiplier);
    }
    expect(multipliers).toEqual(expected);
  });

  test.for([
    [{ expiresAt: 4e15, multiplier: 3 }, /^expiresAt must be in the future, in milliseconds/],
    [{ expiresAt: 4e12, limits: [] }, /^expiresAt requires a value/],
    [{ multiplier: NaN }, /^multiplier /],
    [{ multiplier: -1 }, /^multiplier /],
    [{ limits: [{ name: "api", limit: 0 }] }, /^limits\[0\]\.limit /],
    [{ limits: [{ name: "", limit: 1 }] }, /^limits\[0\]\.name /],
    [{ limits: [...limits, limits[0]] }, /^limits\[2\]\.name must not repeat/],
    [{ expiresAt: 1_900_000_000 }, /^expiresAt must be in the future, in milliseconds/],
    [{ tenantId: "" }, /^tenantId /],
    [{ billingAnchor: 1_798_761_600 }, /^billingAnchor .*not seconds.*received 1798761600$/],
    [{ expiresAt: 4e12 }, /^expiresAt requires a value/],
  ])("the update %j is rejected and changes nothing", async ([update, message]) => {
    const { admin } = openComponent();
    await admin.setTenant({ tenantId: "acme", multiplier: 2 });
    await expect(admin.setTenant({ tenantId: "acme", ...update })).rejects.toEqual(matchConvexConfigError(message));
    expect(await admin.getTenant({ tenantId: "acme" })).toEqual({ tenantId: "acme", multiplier: 2 });
  });
});

describe("setTenant merging", () => {
  const tenantId = "acme";
  const createLimits = (limitsByName) => Object.entries(limitsByName).map(([name, limit]) => ({ name, limit }));

  test.for([0, 10])(
    "a temporary limit leaves a permanent multiplier of %d in effect, before and after it expires",
    async (multiplier) => {
      const { admin, check } = openComponent();
      await admin.setTenant({ tenantId, multiplier });
      await admin.setTenant({ tenantId, limits: createLimits({ tokens: 1e6 }), expiresAt: Date.now() + DAY_MS });
      const expected = multiplier === 0 ? { reason: "blocked" } : { limit: 1000 };
      expect(await check(api)).toMatchObject(expected);
      advanceTime(DAY_MS);
      expect(await check(api)).toMatchObject(expected);
    },
  );

  test("limits merge by name, null clears a value, and a tenant with no value has no document", async () => {
    const { admin, countDocuments } = openComponent();
    await admin.setTenant({ tenantId, plan: "pro", multiplier: 2, limits: createLimits({ a: 1, b: 2 }) });
    await admin.setTenant({ tenantId, multiplier: null, limits: createLimits({ a: null, c: 3 }) });
    expect(await admin.getTenant({ tenantId })).toEqual({
      tenantId,
      plan: "pro",
      limits: createLimits({ b: 2, c: 3 }),
    });
    await admin.setTenant({ tenantId, plan: null, limits: null });
    expect([await admin.getTenant({ tenantId }), await countDocuments()]).toEqual([null, {}]);
  });

  test("each temporary value expires on its own, and the permanent value returns", async () => {
    const { admin } = openComponent();
    const [firstExpiry, secondExpiry] = [Date.now() + HOUR_MS, Date.now() + DAY_MS];
    await admin.setTenant({ tenantId, plan: "free", limits: createLimits({ a: 1 }) });
    await admin.setTenant({ tenantId, plan: "pro", limits: createLimits({ b: 20 }), expiresAt: secondExpiry });
    await admin.setTenant({ tenantId, limits: createLimits({ a: 10 }), expiresAt: firstExpiry });
    await admin.setTenant({ tenantId, limits: createLimits({ a: 2 }) });
    const getSettings = () => admin.getTenant({ tenantId });
    expect(await getSettings()).toEqual({
      tenantId,
      plan: "pro",
      limits: createLimits({ a: 10, b: 20 }),
      expiresAt: firstExpiry,
    });
    advanceTime(HOUR_MS);
    expect(await getSettings()).toEqual({
      tenantId,
      plan: "pro",
      limits: createLimits({ a: 2, b: 20 }),
      expiresAt: secondExpiry,
    });
    advanceTime(DAY_MS);
    expect(await getSettings()).toEqual({ tenantId, plan: "free", limits: createLimits({ a: 2 }) });
  });

  test("a permanent suspension applies at once during a temporary multiplier", async () => {
    const { admin, check } = openComponent();
    await admin.setTenant({ tenantId, multiplier: 5, expiresAt: Date.now() + DAY_MS });
    await admin.setTenant({ tenantId, multiplier: 0 });
    expect(await check(api)).toMatchObject({ reason: "blocked" });
  });

  test("expiring settings stored in format 1 keep their expiry through an update", async () => {
    const { admin, t } = openComponent();
    const expiresAt = Date.now() + HOUR_MS;
    await t.run((ctx) => ctx.db.insert("tenants", { tenantId, multiplier: 2, expiresAt }));
    await admin.setTenant({ tenantId, plan: "pro" });
    expect(await admin.getTenant({ tenantId })).toEqual({ tenantId, plan: "pro", multiplier: 2, expiresAt });
    advanceTime(HOUR_MS);
    expect(await admin.getTenant({ tenantId })).toEqual({ tenantId, plan: "pro" });
  });

  test("a batch that exceeds the limit before and after a setting expires has no retryAfter", async () => {
    const { admin, checkAll } = openComponent();
    await admin.setTenant({ tenantId, multiplier: 0.5, expiresAt: Date.now() + HOUR_MS });
    const result = await checkAll(...createArray(3, () => ({ ...api, cost: 40 })));
    expect([result.allowed, result.retryAfter]).toEqual([false, undefined]);
  });
});

test("a batch whose stored rules together exceed Convex's read limit is rejected with a code", async () => {
  const { admin, checkAll, listDocuments } = openComponent();
  const value = createArray(1000, (index) => String(index).padEnd(290, "x"));
  const names = createArray(64, (index) => `limit${index}`);
  for (const name of names)
    await admin.setRules({ name, rules: [{ conditions: [{ field: "userId", operator: "in", value }] }] });
  await expect(checkAll(...names.map((name) => ({ ...api, name })))).rejects.toEqual(
    matchConvexConfigError(/stored rules is too large/),
  );
  expect(await listDocuments("counters")).toEqual([]);
});

describe("list", () => {
  test("pages through the counters of one key", async () => {
    const { admin, checkAll } = openComponent();
    const ruleIds = createArray(250, (index) => `rule${100 + index}`);
    for (let start = 0; start < ruleIds.length; start += 50) {
      await checkAll(...ruleIds.slice(start, start + 50).map((id) => ({ ...api, rules: [{ id }] })));
    }
    const pages = [];
    for (let cursor; cursor !== null; cursor = pages.at(-1).cursor)
      pages.push(await admin.list({ tenantId: "acme", cursor }));
    expect(pages.map(({ counters }) => counters.length)).toEqual([100, 100, 50]);
    expect(pages.flatMap(({ counters }) => counters.map(({ rule }) => rule))).toEqual(ruleIds);
  });

  test("returns the usage of each counter, including its shards", async () => {
    const { admin, check } = openComponent();
    await runSequentially(30, () => check({ ...api, shards: 4, rules: [{ id: "pro" }] }));
    await check({ ...api, key: "month", window: { every: "month" }, cost: 100, lockout: "1h" });
    await check({ ...api, key: "idle", window: 1, algorithm: "token-bucket" });
    await check({ ...api, tenantId: "other" });
    const resetAt = Date.now() + 30 * DAY_MS;
    advanceTime(1);
    expect(await admin.list({ tenantId: "acme" })).toMatchObject({
      cursor: null,
      counters: [
        { key: "idle", algorithm: "token-bucket", used: 0, resetAt: null },
        {
          key: "key",
          name: "api",
          rule: "pro",
          algorithm: "fixed-window",
          window: 30 * DAY_MS,
          limit: 100,
          used: 30,
          remaining: 70,
          resetAt,
        },
        { key: "month", window: 31 * DAY_MS, remaining: 0, lockedUntil: Date.now() - 1 + HOUR_MS },
      ],
    });
    expect(await admin.list({})).toEqual({ counters: [], cursor: null });
  });

  test("pages through a key prefix without omitting or repeating a counter", async () => {
    const { admin, checkAll } = openComponent();
    const keys = Array.from({ length: 90 }, (_, index) => `user:${100 + index}`);
    for (const key of ["a", ...keys, "z"]) await checkAll(...["a", "b", "c"].map((name) => ({ ...api, key, name })));
    const pages = [];
    for (let cursor; cursor !== null; cursor = pages.at(-1).cursor) {
      pages.push(await admin.list({ tenantId: "acme", keyPrefix: "user:", cursor }));
    }
    expect(pages).toHaveLength(3);
    expect(pages.flatMap(({ counters }) => counters.map(({ key }) => key))).toEqual(
      keys.flatMap((key) => [key, key, key]),
    );
    await expect(admin.list({ keyPrefix: "user:", cursor: "a" })).rejects.toEqual(matchConvexConfigError(/^cursor /));
  });
});

describe("erase", () => {
  async function openPopulatedComponent() {
    const component = openComponent();
    for (const tenantId of ["acme", "acme2", undefined]) {
      if (tenantId) await component.admin.setTenant({ tenantId, multiplier: 2 });
      for (const key of ["key", "key2"]) {
        await runAtInterval(3, 1, () => component.check({ ...api, tenantId, key, shards: 4, hold: true }));
        await component.admin.block({ tenantId, key, name: "other", duration: "1h" });
      }
    }
    return component;
  }

  test.for([{ tenantId: "acme" }, { tenantId: "acme", key: "key" }, { key: "key" }])(
    "with %j deletes the matching documents and no others",
    async (target) => {
      const { admin, listDocuments, runScheduledFunctions } = await openPopulatedComponent();
      const isErased = ({ tenantId, key }) => tenantId === target.tenantId && key === (target.key ?? key);
      const tables = ["counters", "holds", "blocks", "tenants"];
      const expected = await Promise.all(
        tables.map(async (table) => (await listDocuments(table)).filter((document) => !isErased(document))),
      );
      const headIds = new Set(expected[0].map(({ _id }) => _id));
      const expectedShards = (await listDocuments("shards")).filter(({ head }) => headIds.has(head));
      expect(expected[0].length).toBeLessThan(6);

      expect(await admin.erase(target)).toEqual({ done: true });
      expect(await Promise.all(tables.map(listDocuments))).toEqual(expected);
      await runScheduledFunctions();
      expect(await listDocuments("shards")).toEqual(expectedShards);
    },
  );

  test.for([{}, { key: "" }, { tenantId: "" }, { tenantId: "acme", key: "" }])(
    "with %j is rejected and deletes nothing",
    async (target) => {
      const { admin, countDocuments } = await openPopulatedComponent();
      const documentCounts = await countDocuments();
      await expect(admin.erase(target)).rejects.toThrow(/RATE_/);
      expect(await countDocuments()).toEqual(documentCounts);
    },
  );
});
