// The rule behaviour that only the component has. tests/contract covers the rest.
import { describe, expect, test, vi } from "vitest";
import { selectRulesForAll } from "../../src/component/ruleSelection.ts";
import { countAllowed, createArray, runSequentially } from "../support/collections.ts";
import { openComponent } from "../support/component.ts";
import { advanceTime, useFrozenClock } from "../support/fakeTimers.ts";
import { matchConvexConfigError, matchErrorCode } from "../support/matchers.ts";
import { DAY_MS, HOUR_MS } from "../support/time.ts";

useFrozenClock();

const request = { name: "api", key: "key", limit: 10, window: "1m" };
const createRule = (field, operator, value, limit = 1) => ({ conditions: [{ field, operator, value }], limit });

test("a bypass rule writes no document, even for a hold", async () => {
  const { check, peek, countDocuments, settle } = openComponent();
  const bypassedRequest = { ...request, cost: 99, rules: [{ bypass: true }, { shadow: true, limit: 1 }] };
  const result = await check({ ...bypassedRequest, hold: true });
  expect(result).toMatchObject({ allowed: true, bypassed: true, remaining: 10 });
  expect(await settle(result, 5)).toMatchObject({ settled: false });
  expect(await peek(bypassedRequest)).toMatchObject({ remaining: 10, resetAt: null, limit: 10 });
  expect(await countDocuments()).toEqual({});
});

test("settle and reset also apply to the counter of a shadow rule", async () => {
  const { admin, check, reset, countDocuments, settle } = openComponent();
  const shadowedRequest = { ...request, rules: [{ id: "trial", shadow: true, limit: 8 }] };
  await settle(await check({ ...shadowedRequest, cost: 7, hold: true }), 2);
  expect((await admin.list({})).counters).toMatchObject([{ used: 2 }, { rule: "trial", used: 2 }]);
  await reset(shadowedRequest);
  expect(await countDocuments()).toEqual({});
});

test("checkRateLimits consumes enforced limits before shadow limits on the same counter", async () => {
  const { checkAll, peek } = openComponent();
  const { results } = await checkAll({ ...request, cost: 6, shadow: true }, { ...request, cost: 6 });
  expect(results).toMatchObject([{ wouldRefuse: true }, { remaining: 4 }]);
  expect(await peek(request)).toMatchObject({ remaining: 4 });
});

describe("selectRulesForAll", () => {
  async function selectAll(selections) {
    const runQuery = vi.fn(openComponent().t.query);
    const defaults = { storedRules: [], declaredRules: [], isStricterRule: () => true };
    const results = await selectRulesForAll(
      { runQuery },
      selections.map(({ path, ...lists }) => ({ ...defaults, ...lists, context: { key: "key", path } })),
    );
    return { results, queryCount: runQuery.mock.calls.length };
  }

  test("matches 256 requests against 100 patterns in one nested query", async () => {
    const storedRules = createArray(100, (index) => createRule("path", "matches", `^/r${index}$`, index + 1));
    const { results, queryCount } = await selectAll(
      createArray(256, (index) => ({ storedRules, path: `/R${index}/` })),
    );
    expect(results.map(({ enforced }) => enforced)).toEqual(createArray(256, (index) => storedRules[index]));
    expect(queryCount).toBe(1);
  });

  test("makes no nested query if no pattern can affect a result", async () => {
    const declaredRules = [createRule("path", "eq", "/a"), createRule("path", "matches", "a")];
    const { results, queryCount } = await selectAll([{ declaredRules, path: "/a" }, { declaredRules }]);
    expect(results.map(({ enforced }) => enforced)).toEqual([declaredRules[0], undefined]);
    expect(queryCount).toBe(0);
  });

  test.for(["[z-a]", "a[ab]{20}c"])("fails only the request that declares the pattern %s", async (pattern) => {
    const rule = createRule("path", "matches", "^/a");
    const { results } = await selectAll([
      { declaredRules: [rule, createRule("path", "matches", pattern)], path: "/a" },
      { declaredRules: [rule], path: "/a" },
    ]);
    expect(results).toEqual([
      matchErrorCode("RATE_INVALID_CONFIG", /^rules\[1\]\.conditions\[0\]/),
      { enforced: rule },
    ]);
  });
});

describe("admin.block", () => {
  test.for([{}, { shadow: true }, { rules: [{ bypass: true }] }, { shadow: true, rules: [{ block: true }] }])(
    "refuses the key for the duration, with the options %j",
    async (options) => {
      const { admin, check } = openComponent();
      await admin.block({ name: "api", key: "key", duration: "1h" });
      const refusal = { allowed: false, reason: "blocked", retryAfter: HOUR_MS };
      expect(await check({ ...request, ...options })).toMatchObject(refusal);
      advanceTime(HOUR_MS);
      expect(await check({ ...request, ...options })).toMatchObject({ allowed: true });
    },
  );

  test("affects no other key, name or tenant, and ends with unblock", async () => {
    const { admin, check } = openComponent();
    await admin.block({ name: "api", key: "key", duration: "1h" });
    const others = [{ key: "other" }, { name: "other" }, { tenantId: "acme" }];
    expect(countAllowed(await runSequentially(3, (index) => check({ ...request, ...others[index] })))).toBe(3);
    await admin.unblock({ name: "api", key: "key" });
    expect(await check(request)).toMatchObject({ allowed: true });
  });

  test("gives a sharded counter a retryAfter that covers both the block and the quota", async () => {
    const { admin, check } = openComponent();
    const shardedRequest = { ...request, limit: 100, window: "1d", shards: 4 };
    await check({ ...shardedRequest, cost: 5 });
    await admin.block({ name: "api", key: "key", duration: "1h" });
    expect(await check(shardedRequest)).toMatchObject({ reason: "blocked", retryAfter: HOUR_MS });
    expect(await check({ ...shardedRequest, cost: 96 })).toMatchObject({ reason: "blocked", retryAfter: DAY_MS });
  });
});

describe("stored rules", () => {
  test("take precedence over declared rules of the same priority only", async () => {
    const { admin, peek } = openComponent();
    await admin.setRules({ name: "api", rules: [{ limit: 3 }] });
    expect(await peek({ ...request, rules: [{ limit: 1 }] })).toMatchObject({ limit: 3 });
    expect(await peek({ ...request, rules: [{ limit: 2, priority: 1 }] })).toMatchObject({ limit: 2 });
  });

  test.for([{ limt: 5 }, createRule("path", "eq", "/api/*"), createRule("key", "matches", "a[ab]{20}c")])(
    "are unchanged when setRules rejects %j",
    async (invalidRule) => {
      const { admin } = openComponent();
      await admin.setRules({ name: "api", rules: [{ limit: 3 }] });
      const update = admin.setRules({ name: "api", rules: [{}, invalidRule] });
      await expect(update).rejects.toEqual(matchConvexConfigError(/^rules\[1\]/));
      expect(await admin.getRules({ name: "api" })).toEqual([{ limit: 3 }]);
    },
  );

  test("can number 2,000, and are deleted by an empty list", async () => {
    const { admin, peek, countDocuments } = openComponent();
    const rules = createArray(2000, (index) => createRule("key", "eq", `k${index}`, index + 1));
    await admin.setRules({ name: "api", rules });
    expect(await peek({ ...request, key: "k1999" })).toMatchObject({ limit: 2000 });
    await admin.setRules({ name: "api", rules: [] });
    expect(await admin.getRules({ name: "api" })).toEqual([]);
    expect(await countDocuments()).toEqual({});
  });

  test("have a pattern budget that is separate from that of declared rules", async () => {
    const { admin, peek } = openComponent();
    const createRules = (prefix, limit) =>
      createArray(300, (index) => createRule("path", "matches", `^/${prefix}${index}/[a-z]{60}`, limit));
    await admin.setRules({ name: "api", rules: createRules("stored", 1) });
    const context = { path: `/declared299/${"a".repeat(60)}` };
    expect(await peek({ ...request, context, rules: createRules("declared", 2) })).toMatchObject({ limit: 2 });
  });

  test.for([
    ["ip", "in", ["unknown", "198.51.100.0/24"], "unknown"],
    ["ip", "in", ["unknown", "198.51.100.0/24"], "198.51.100.7"],
    ["path", "eq", "/users/:id", "/users/:id"],
    ["path", "eq", "messages:send", "messages:send"],
    ["path", "matches", "^messages", "messages:send"],
    ["method", "eq", "*", "*"],
    ["path", "matches", "a[ab]{20}c", `/${"a".repeat(21)}c`],
  ])(
    "from an earlier release apply with %s %s %j, which setRules now rejects, to %j",
    async ([field, operator, value, input]) => {
      const { t, peek } = openComponent();
      await t.run((ctx) => ctx.db.insert("rules", { name: "api", rules: [createRule(field, operator, value)] }));
      expect(await peek({ ...request, context: { [field]: input } })).toMatchObject({ limit: 1 });
      expect(await peek({ ...request, context: { [field]: "other" } })).toMatchObject({ limit: 10 });
    },
  );

  test.for([
    [{ algorithm: "token-bucket", capacity: 3, maxWait: "1s" }, { algorithm: "sliding-window" }, { remaining: 9 }],
    [{}, { capacity: 3 }, { remaining: 9 }],
    [{ algorithm: "token-bucket" }, { window: { every: "day" } }, { resetAt: Date.UTC(2027, 0, 5) }],
    [{ window: { every: "month" } }, { algorithm: "token-bucket" }, { window: 30 * DAY_MS }],
  ])("drop the incompatible options when a limit with %j has the rule %j", async ([options, rule, expected]) => {
    const { admin, check } = openComponent();
    await admin.setRules({ name: "api", rules: [rule] });
    expect(await check({ ...request, ...options })).toMatchObject({ allowed: true, ...expected });
  });
});
