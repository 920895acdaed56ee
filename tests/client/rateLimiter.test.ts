import { componentsGeneric, getFunctionAddress } from "convex/server";
import { describe, expect, test } from "vitest";
import {
  batchResultValidator,
  isRateLimitError,
  previewValidator,
  RateLimiter,
  resultValidator,
  statusValidator,
} from "../../src/index.ts";
import { openApp } from "../support/app.ts";
import { createArray } from "../support/collections.ts";
import { advanceTime, useFrozenClock } from "../support/fakeTimers.ts";
import { matchConvexConfigError } from "../support/matchers.ts";
import { HOUR_MS } from "../support/time.ts";

useFrozenClock();

const limits = {
  chat: { limit: 2, window: "1h" },
  org: { limit: 500, window: "1m", algorithm: "token-bucket", capacity: 3 },
};
const user = { key: "user" };

test("check, enforce, peek and reset share the named limit's counter", async () => {
  const { callFromAction } = openApp(limits);
  expect(await callFromAction("check", "chat", user)).toMatchObject({ allowed: true, name: "chat", remaining: 1 });
  expect(await callFromAction("enforce", "chat", user)).toMatchObject({ remaining: 0 });
  expect(await callFromAction("peek", "org", user)).toMatchObject({ remaining: 3 });
  const error = await callFromAction("enforce", "chat", user).catch((thrown) => thrown);
  expect([error, new Error("other"), null, { data: "RATE_LIMITED" }].map(isRateLimitError)).toEqual([
    true,
    false,
    false,
    false,
  ]);
  await callFromAction("reset", "chat", user);
  expect(await callFromAction("peek", "chat", user)).toEqual({ remaining: 2, resetAt: null, limit: 2 });
});

test("checkAll and enforceAll consume from every limit or from none", async () => {
  const { callFromAction } = openApp(limits);
  const batch = [
    { name: "chat", key: "user", cost: 2 },
    { name: "org", key: "org" },
  ];
  expect(await callFromAction("enforceAll", batch)).toMatchObject({ allowed: true });
  expect(await callFromAction("checkAll", batch)).toMatchObject({ allowed: false, retryAfter: HOUR_MS });
  await expect(callFromAction("enforceAll", batch)).rejects.toMatchObject({
    data: { code: "RATE_LIMITED", name: "chat" },
  });
  expect(await callFromAction("peek", "org", { key: "org" })).toMatchObject({ remaining: 2 });
});

test("a request may set limit and window, and an unknown field is rejected", async () => {
  const { callFromAction } = openApp(limits);
  expect(await callFromAction("check", "chat", { ...user, limit: 9, window: "1s" })).toMatchObject({
    limit: 9,
    window: 1000,
  });
  for (const field of ["count", "tenant", "shadow", "rules", "multiplier"]) {
    await expect(callFromAction("check", "chat", { ...user, [field]: 5 })).rejects.toEqual(
      matchConvexConfigError(/^the request has no field/),
    );
  }
});

test("a context that Convex cannot serialize is rejected without quoting the key", async () => {
  const error = await openApp(limits)
    .callFromAction("check", "chat", { key: "secret", context: { metadata: { since: new Date() } } })
    .catch((thrown) => thrown);
  expect(error).toMatchObject(matchConvexConfigError(/^context must contain only Convex values/));
  expect(error.message).not.toContain("secret");
});

test("erase rejects an undefined key instead of erasing the whole tenant", async () => {
  await expect(openApp(limits).callFromAction("erase", { tenantId: "acme", key: undefined })).rejects.toMatchObject({
    data: { code: "RATE_KEY_MISSING" },
  });
});

test("attempt and http ignore maxWait, because they run the work at once", async () => {
  const { callFromAction, limiter, t } = openApp({
    paced: { limit: 1, window: "1s", algorithm: "token-bucket", maxWait: "1m" },
  });
  await callFromAction("check", "paced", user);
  expect(await callFromAction("attempt", { name: "paced", ...user }, () => true)).toMatchObject({ status: "limited" });
  const handler = limiter.http("paced", user, () => new Response());
  expect(await t.action(async (ctx) => (await handler(ctx, new Request("https://example.com/"))).status)).toBe(429);
  expect(await callFromAction("check", "paced", user)).toMatchObject({ allowed: true, delay: 1000 });
});

test("a missing key and an unknown limit name throw coded errors", async () => {
  const { callFromAction } = openApp(limits);
  for (const key of [undefined, null, ""]) {
    await expect(callFromAction("check", "chat", { key })).rejects.toMatchObject({
      data: { code: "RATE_KEY_MISSING" },
    });
  }
  await expect(callFromAction("check", "constructor", user)).rejects.toEqual(
    matchConvexConfigError(/^name must be one of "chat", "org"; received the string "constructor"$/),
  );
});

test("tenantMultipliers apply to the tenants that they name, unless a multiplier is stored", async () => {
  const { callFromAction } = openApp(limits, { tenantMultipliers: { acme: 10 } });
  const getLimit = async (tenantId) => (await callFromAction("peek", "chat", { ...user, tenantId })).limit;
  expect([await getLimit("acme"), await getLimit("constructor"), await getLimit(undefined)]).toEqual([20, 2, 2]);
  await callFromAction("setTenant", { tenantId: "acme", multiplier: 3 });
  expect(await getLimit("acme")).toBe(6);
  expect(await callFromAction("getTenant", { tenantId: "acme" })).toEqual({ tenantId: "acme", multiplier: 3 });
  await callFromAction("removeTenant", { tenantId: "acme" });
  expect(await getLimit("acme")).toBe(20);
});

test("setRules, block, unblock, list and erase call the component", async () => {
  const { callFromAction } = openApp(limits);
  await callFromAction("setRules", { name: "chat", rules: [{ limit: 7 }] });
  expect(await callFromAction("getRules", { name: "chat" })).toEqual([{ limit: 7 }]);
  await callFromAction("block", { name: "chat", ...user, duration: "1h" });
  expect(await callFromAction("check", "chat", user)).toMatchObject({ reason: "blocked" });
  await callFromAction("unblock", { name: "chat", ...user });
  await callFromAction("check", "chat", user);
  expect((await callFromAction("list")).counters).toMatchObject([{ key: "user", limit: 7, used: 1 }]);
  await callFromAction("erase", user);
  expect((await callFromAction("list")).counters).toEqual([]);
});

test("the exported validators accept the results of check, checkAll, peek and previewCheck", async () => {
  const { api, t } = openApp(limits, {}, (app, limiter) => ({
    all: app.mutation({
      returns: {
        result: resultValidator,
        batch: batchResultValidator,
        status: statusValidator,
        preview: previewValidator,
      },
      handler: async (ctx) => ({
        result: await limiter.check(ctx, "chat", { ...user, hold: true }),
        batch: await limiter.checkAll(ctx, [{ name: "chat", ...user, cost: 2 }]),
        status: await limiter.peek(ctx, "chat", user),
        preview: await limiter.previewCheck(ctx, "chat", user),
      }),
    }),
  }));
  expect(await t.mutation(api.all)).toMatchObject({
    result: { allowed: true },
    batch: { allowed: false },
    status: { remaining: 1 },
  });
});

describe("the constructor", () => {
  const component = componentsGeneric().rateLimiter;
  const base = { limit: 5, window: "1m" };
  const alerts = { thresholds: [0.8], onThreshold: component.admin.block };

  test.for([
    [{ window: "1M" }, /^limits\["chat"\]\.window "1M" is ambiguous/],
    [
      { algorithm: "fixed window" },
      /\.algorithm must be one of "fixed-window", .*; received the string "fixed window"$/,
    ],
    [{ limit: "250" }, /\.limit must be an integer .*; received the string "250"$/],
    [{ rate: 5 }, /^limits\["chat"\] has no field "rate"/],
    [{ rules: [{ limit: 0 }] }, /^limits\["chat"\]\.rules\[0\]\.limit /],
    [
      { credits: true, algorithm: "token-bucket" },
      /\.credits requires algorithm "fixed-window"; received "token-bucket"/,
    ],
    [{ credits: true, lockout: "1h" }, /\.credits cannot be combined with lockout/],
    [{ history: "401d" }, /\.history must be .*400 days; received the string "401d"/],
    [{ history: 90 }, /\.history must be at least a minute.*received 90$/],
    [{ thresholds: [0.8] }, /\.thresholds requires onThreshold/],
    [{ ...alerts, thresholds: undefined }, /\.onThreshold requires thresholds/],
    [{ ...alerts, thresholds: [0.8, 80] }, /\.thresholds\[1\] must be a fraction .*; received 80$/],
    [{ ...alerts, thresholds: [0] }, /\.thresholds\[0\] /],
    [{ ...alerts, algorithm: "sliding-window" }, /\.thresholds requires algorithm "fixed-window"/],
    [{ ...alerts, onThreshold: () => {} }, /\.onThreshold must be a function reference/],
  ])("rejects invalid limit %# with its path and the cause", ([options, message]) => {
    const createLimiter = () => new RateLimiter(component, { other: base, chat: { ...base, ...options } });
    expect(createLimiter).toThrow(matchConvexConfigError(message));
  });

  test.for([
    [{ plans: { pro: { chta: { limit: 9 } } } }, /^plans\["pro"\] has no field "chta"/],
    [{ plans: { pro: { chat: 9 } } }, /^plans\["pro"\]\.chat must be an object/],
    [{ plans: { pro: { chat: { window: "1h" } } } }, /^plans\["pro"\]\.chat has no field "window"/],
    [
      { plans: { pro: { chat: { capacity: 9 } } } },
      /^plans\["pro"\]\.chat\.capacity requires algorithm "token-bucket"/,
    ],
    [{ tenantMultipliers: new Map([["acme", 0]]) }, /tenantMultipliers must be a plain object/],
    [{ tenantMultipliers: { acme: -1 } }, /tenantMultipliers\["acme"\] must be 0/],
    [{ plan: {} }, /^options has no field "plan"/],
  ])("rejects the options %j", ([options, message]) => {
    expect(() => new RateLimiter(component, { chat: base }, options)).toThrow(matchConvexConfigError(message));
  });
});

test.for([
  { limit: "250" },
  { cost: "2" },
  { window: { every: "months" } },
  { tenantId: 7 },
  { hold: "yes" },
  { context: { user: "a" } },
])("a request with %j gets a coded error instead of that of Convex's validator", async (fields) => {
  const promise = openApp(limits).callFromAction("check", "chat", { ...user, ...fields });
  await expect(promise).rejects.toEqual(matchConvexConfigError(new RegExp(`^${Object.keys(fields)[0]}`)));
});

test("check in a query names the methods that work there", async () => {
  const { limiter, t } = openApp(limits);
  const promise = t.query((ctx) => limiter.check(ctx, "chat", user));
  await expect(promise).rejects.toEqual(matchConvexConfigError(/call peek or previewCheck/));
});

test("a batch whose declared rules together exceed Convex's argument limit is rejected with a code", async () => {
  const value = createArray(1000, (index) => String(index).padEnd(290, "x"));
  const { callFromAction } = openApp({
    chat: { ...limits.chat, rules: [{ conditions: [{ field: "userId", operator: "in", value }] }] },
  });
  const promise = callFromAction(
    "checkAll",
    createArray(64, () => ({ name: "chat", ...user })),
  );
  await expect(promise).rejects.toEqual(matchConvexConfigError(/declared rules is too large/));
});

test.for([
  ["peek", "chat", user],
  ["previewCheck", "chat", user],
  ["getTenant", { tenantId: "acme" }],
  ["list"],
  ["listThrottled"],
])(
  "%s reads a current result after time passes, although Convex caches queries by their arguments",
  async ([method, ...args]) => {
    const { limiter } = openApp(limits);
    const cacheKeys = new Set();
    const ctx = {
      runQuery: async (reference, queryArgs) =>
        cacheKeys.add(JSON.stringify([getFunctionAddress(reference), queryArgs])),
    };
    await limiter[method](ctx, ...args);
    advanceTime(1);
    await limiter[method](ctx, ...args);
    expect(cacheKeys.size).toBe(2);
  },
);
