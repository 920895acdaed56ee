import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { parseLimit } from "../../../src/core/limit.ts";
import { isStricterRule } from "../../../src/core/resolve.ts";
import { RuleSelector } from "../../../src/core/rules/match.ts";
import { compilePatterns } from "../../../src/core/rules/patterns.ts";
import { getRuleId } from "../../../src/core/rules/rule.ts";
import { createArray } from "../../support/collections.ts";

const base = parseLimit({ limit: 100, window: "1m" });
const matches = compilePatterns([]);

const selectRules = (selector, context, override = {}) =>
  selector.select({ key: "key", ...context }, matches, (rule) => isStricterRule(base, rule, override));

/** Returns whether the rule matches, after asserting that the scan and the index agree. */
function testCondition([field, operator, value], context, ruleOptions = {}, override = {}) {
  const selector = new RuleSelector([{ conditions: [{ field, operator, value }], ...ruleOptions }]);
  const results = createArray(4, () => selectRules(selector, context, override).enforced !== undefined);
  expect(new Set(results).size).toBe(1);
  return results[0];
}

describe("RuleSelector", () => {
  test.for([
    ["key", "eq", "key", {}, true],
    ["tenantId", "eq", "a", { tenantId: "A" }, false],
    ["userId", "neq", "a", { userId: "b" }, true],
    ["userId", "neq", "a", { userId: "a" }, false],
    ["userId", "in", ["a", "b"], { userId: "b" }, true],
    ["userId", "nin", ["a", "b"], { userId: "b" }, false],
    ["userId", "nin", [], { userId: "b" }, true],
    ["method", "in", ["post"], { method: "Post" }, true],
    ["method", "eq", "HEAD", { method: "GET" }, false],
    ["ip", "neq", "hash-a", { ip: "hash-b" }, true],
    ["ip", "eq", "0.0.0.0/0", { ip: "203.0.113.9" }, true],
    ["ip", "eq", "::/0", { ip: "203.0.113.9" }, false],
    ["ip", "eq", "198.51.100.77/24", { ip: "198.51.100.1" }, true],
    ["ip", "eq", "::ffff:198.51.100.0/120", { ip: "198.51.100.200" }, true],
    ["ip", "eq", "2001:db8::/48", { ip: "2001:db8:0:100::/56" }, true],
    ["ip", "eq", "2001:db8::/64", { ip: "2001:db8::/56" }, false],
    ["ip", "matches", "^198\\.51\\.", { ip: "::ffff:198.51.100.4" }, true],
    ["path", "eq", "/search?q=1", { path: "/search?q=2" }, false],
    ["path", "eq", "/search?q=1", { path: "/search?q=1" }, true],
    ["path", "matches", "^/v1/", { path: "/v1/a" }, true],
    ["path", "matches", "^/v1/", { path: "/x/v1/" }, false],
    ["path", "matches", "[A-Z]", { path: "/lower" }, false],
    ["path", "matches", "^/public/", { path: "/public/A%2Fb..c?v=/../" }, true],
    ["path", "matches", "./$", { path: "/A" }, false],
    ["metadata.seats", "eq", 5, { metadata: { seats: 5 } }, true],
    ["metadata.seats", "eq", 5, { metadata: { seats: "5" } }, false],
    ["metadata.seats", "matches", "5", { metadata: { seats: 5 } }, false],
    ["metadata.org.paid", "eq", false, { metadata: { org: { paid: false } } }, true],
    ["metadata.constructor.name", "eq", "Object", { metadata: {} }, false],
    ["metadata.plan", "eq", "pro", { metadata: Object.create({ plan: "pro" }) }, false],
    ["metadata.plan.length", "eq", 3, { metadata: { plan: "pro" } }, false],
  ])("evaluates %s %s %j on %j as %s in any rule", ([field, operator, value, context, expected]) => {
    expect(testCondition([field, operator, value], context, { block: true })).toBe(expected);
    expect(testCondition([field, operator, value], context, { bypass: true })).toBe(expected);
  });

  test.for([
    ["path", "eq", "/Billing/", "/billing"],
    ["path", "eq", "/a/b", "/a%2Fb"],
    ["path", "eq", "/a/b", "/a\\b"],
    ["path", "eq", "/a", "/x/%2e%2e/./a#top"],
    ["path", "in", ["/café"], "/CAF%C3%89"],
    ["path", "matches", "^/userProfile/\\d+$", "/userprofile/1"],
    ["path", "matches", "^/admin/", "//ADMIN/"],
    ["path", "matches", "^/files/[^/]+$", "/FILES/a%2Fb"],
    ["path", "matches", "^/public/", "/public/../billing"],
    ["path", "matches", "^/public/", "/public/.%2E%2fbilling"],
    ["path", "matches", "\\.css$", "/billing?x=.css"],
    ["method", "eq", "GET", "HEAD"],
    ["method", "matches", "^GET$", "head"],
    ["ip", "nin", ["198.51.100.0/24"], "unknown"],
  ])("evaluates %s %s %j on %j as true in a block and false in a bypass", ([field, operator, value, input]) => {
    expect(testCondition([field, operator, value], { [field]: input }, { block: true })).toBe(true);
    expect(testCondition([field, operator, value], { [field]: input }, { bypass: true })).toBe(false);
  });

  test.for([
    [{ block: true }, true],
    [{ limit: 99 }, true],
    [{ window: "2m" }, true],
    [{ limit: 1000, window: "1h" }, true],
    [{}, false],
    [{ limit: 101 }, false],
    [{ limit: 50, window: "1s" }, false],
    [{ bypass: true, limit: 1 }, false],
  ])(
    "in the rule %j, evaluates neq and nin on a missing field as %s, and other operators as false",
    ([rule, expected]) => {
      for (const metadata of [undefined, {}, { plan: null }, { plan: ["free"] }, { plan: NaN }]) {
        const evaluate = (operator, value) => testCondition(["metadata.plan", operator, value], { metadata }, rule);
        expect([evaluate("neq", "free"), evaluate("nin", ["free"])]).toEqual([expected, expected]);
        expect([evaluate("eq", "free"), evaluate("in", ["free"]), evaluate("matches", ".*")]).not.toContain(true);
      }
    },
  );

  test("evaluates neq on a missing field as false if the rule exceeds the tenant's own limit", () => {
    expect(testCondition(["userId", "neq", "a"], {}, { limit: 50 }, { limit: 10 })).toBe(false);
  });

  test("when reused, selects the first rule with the highest priority among those that match alone", async () => {
    const inputs = { userId: ["a", "b"], path: ["/a", "/A/", "/b"], method: ["GET", "head"], ip: ["::1", "::2"] };
    const conditions = Object.entries(inputs).flatMap(([field, values]) =>
      values.flatMap((value) => [
        ...["eq", "neq", "matches"].map((operator) => ({ field, operator, value })),
        ...["in", "nin"].map((operator) => ({ field, operator, value: [value, values[0]] })),
      ]),
    );
    const rule = fc.record({
      priority: fc.constantFrom(undefined, -1, 0, 1),
      shadow: fc.boolean(),
      limit: fc.constantFrom(1, 999),
      conditions: fc.array(fc.constantFrom(...conditions), { maxLength: 2 }),
    });
    const context = fc.record(
      Object.fromEntries(Object.entries(inputs).map(([field, values]) => [field, fc.constantFrom(null, ...values)])),
    );
    const property = fc.property(fc.array(rule), fc.array(context, { minLength: 6 }), (rules, contexts) => {
      const selector = new RuleSelector(rules);
      for (const request of contexts) {
        const matchingRules = rules
          .filter((candidate) => Object.values(selectRules(new RuleSelector([candidate]), request)).some(Boolean))
          .toSorted((a, b) => (b.priority ?? 0) - (a.priority ?? 0));
        const { enforced, shadow } = selectRules(selector, request);
        expect(enforced).toBe(matchingRules.find((candidate) => !candidate.shadow));
        expect(shadow).toBe(matchingRules.find((candidate) => candidate.shadow));
      }
    });
    await fc.assert(property, { seed: 1, numRuns: 300 });
  });
});

test("getRuleId uses the conditions as written, because stored counters are keyed by the result", () => {
  const conditions = [
    { field: "path", operator: "in", value: ["/b/", "/A"] },
    { field: "ip", operator: "eq", value: "::FFFF:1.2.3.4" },
  ];
  expect(getRuleId({ conditions })).toBe(
    String.raw`[["ip","eq",["\"::FFFF:1.2.3.4\""]],["path","in",["\"/A\"","\"/b/\""]]]`,
  );
  expect(getRuleId({ id: "pro", conditions })).toBe("#pro");
});
