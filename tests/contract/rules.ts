import { expect, test } from "vitest";
import { runSequentially } from "../support/collections.ts";

const request = { name: "api", key: "key", limit: 10, window: "1h" };
const createConditions = (field, operator, value) => [{ field, operator, value }];

export function defineRuleTests(openHost) {
  test("the matching rule with the highest priority applies, and the first of equal ones", async () => {
    const { check } = await openHost();
    const getLimit = async (...rules) => (await check({ ...request, rules, cost: 0 })).limit;
    expect(await getLimit({ limit: 1 }, { limit: 2 })).toBe(1);
    expect(await getLimit({ limit: 1 }, { limit: 2, priority: 1 })).toBe(2);
    expect(await getLimit({ limit: 1, priority: 9, conditions: createConditions("key", "eq", "other") })).toBe(10);
  });

  test("a rule's counter is identified by its id or its conditions, not by its index", async () => {
    const { check } = await openHost();
    const [onPlan] = createConditions("metadata.plan", "in", ["a", "b"]);
    const [onKey] = createConditions("key", "eq", "key");
    const consumeWith = async (...rules) =>
      (await check({ ...request, context: { metadata: { plan: "a" } }, rules })).remaining;
    expect(await consumeWith({ conditions: [onPlan, onKey] })).toBe(9);
    const reorderedRule = { conditions: [onKey, { ...onPlan, value: ["b", "a"] }], limit: 20 };
    expect(await consumeWith({ conditions: createConditions("key", "eq", "other") }, reorderedRule)).toBe(18);
    expect(await consumeWith({ conditions: [onPlan] })).toBe(9);
    expect(await consumeWith({ id: "shared", conditions: [onPlan] })).toBe(9);
    expect(await consumeWith({ id: "shared", conditions: [onKey] })).toBe(8);
    expect(await consumeWith()).toBe(9);
  });

  test("a rule can replace the limit and the algorithm, and inherits the window", async () => {
    const { check } = await openHost();
    await check(request);
    const result = await check({ ...request, rules: [{ limit: 2, algorithm: "token-bucket" }] });
    expect(result).toEqual({ allowed: true, remaining: 1, limit: 2, resetIn: 1_800_000 });
  });

  test("a rule with several patterns applies only if all of them match", async () => {
    const { check } = await openHost();
    const conditions = [
      ...createConditions("path", "matches", "^/admin/"),
      ...createConditions("key", "matches", "(?i)^BOT-"),
    ];
    const getLimit = async (key, path) =>
      (await check({ ...request, key, context: { path }, rules: [{ conditions, limit: 1 }] })).limit;
    expect(await getLimit("bot-1", "/admin/x")).toBe(1);
    expect(await getLimit("user", "/admin/x")).toBe(10);
    expect(await getLimit("bot-1", "/x")).toBe(10);
  });

  test("neq matches a missing field only in a rule that lowers the rate", async () => {
    const { check } = await openHost();
    const conditions = createConditions("userId", "neq", "guest");
    const getLimit = async (limit, context?) =>
      (await check({ ...request, context, rules: [{ conditions, limit }] })).limit;
    expect([await getLimit(100), await getLimit(100, { userId: "member" }), await getLimit(2)]).toEqual([10, 100, 2]);
  });

  test("a bypass rule allows any cost and consumes nothing", async () => {
    const { check, getRemaining } = await openHost();
    const results = await runSequentially(2, () => check({ ...request, cost: 99, rules: [{ bypass: true }] }));
    const expected = { allowed: true, bypassed: true, remaining: 10, limit: 10, resetIn: 0 };
    expect(results).toEqual([expected, expected]);
    expect(await getRemaining({ ...request, rules: [{}] })).toBe(10);
  });

  test("a block rule refuses without retryAfter", async () => {
    const { check } = await openHost();
    const result = await check({ ...request, rules: [{ block: true }] });
    expect(result).toEqual({ allowed: false, reason: "blocked", remaining: 0, limit: 10, resetIn: 0 });
  });
}
