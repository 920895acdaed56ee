import { expect, test } from "vitest";
import { createArray } from "../support/collections.ts";

const request = { name: "api", key: "key", limit: 10, window: "1h", cost: 0 };

export function defineRuleMatchingTests(openHost) {
  /** Returns those of `inputs` that, as the context's `field`, match a rule with `limit` and the given condition. */
  async function filterMatches(limit, [field, operator, value], inputs) {
    const { check } = await openHost();
    const rules = [{ limit, conditions: [{ field, operator, value }] }];
    const matches = [];
    for (const input of inputs) {
      if ((await check({ ...request, rules, context: { [field]: input } })).limit === limit) matches.push(input);
    }
    return matches;
  }

  test("an ip condition matches the addresses of a CIDR range", async () => {
    const ranges = ["198.51.100.0/24", "2001:db8:a::/48"];
    const inside = ["198.51.100.0", "198.51.100.255", "2001:db8:a:ffff::1"];
    const outside = ["198.51.101.0", "2001:db8:b::1"];
    expect(await filterMatches(99, ["ip", "in", ranges], [...inside, ...outside])).toEqual(inside);
    expect(await filterMatches(1, ["ip", "nin", ranges], [...inside, ...outside])).toEqual(outside);
  });

  test.for([
    [["198.51.100.4", "::ffff:198.51.100.4", "::FFFF:c633:6404", "198.51.100.4:443"]],
    [["2001:db8::1", "2001:0DB8:0:0:0:0:0:1", "[2001:db8::1]:443"]],
  ])("an ip condition equates the notations %j on either side", async ([notations]) => {
    for (const value of notations) {
      expect(await filterMatches(99, ["ip", "eq", value], [...notations, "198.51.100.5"])).toEqual(notations);
    }
  });

  test.for([
    ["eq", "/billing"],
    ["in", ["/billing"]],
    ["matches", "^/billing$"],
  ])("path %s %j matches other spellings only in a rule that lowers the rate", async ([operator, value]) => {
    const spellings = ["/billing", "/billing/", "/Billing", "//billing", "/%62illing", "/billing?page=2"];
    const paths = [...spellings, "/billing/x", "/billings"];
    expect(await filterMatches(1, ["path", operator, value], paths)).toEqual(spellings);
    expect(await filterMatches(99, ["path", operator, value], paths)).toEqual(["/billing"]);
  });

  test("another spelling of a path that neq excludes never gains a higher rate", async () => {
    const paths = ["/billing", "/billing/", "/other"];
    expect(await filterMatches(99, ["path", "neq", "/billing"], paths)).toEqual(["/other"]);
    expect(await filterMatches(1, ["path", "neq", "/billing"], paths)).toEqual(["/billing/", "/other"]);
  });

  test("a pattern on method ignores case", async () => {
    const methods = ["POST", "put", "GET"];
    expect(await filterMatches(99, ["method", "matches", "^(post|put)$"], methods)).toEqual(["POST", "put"]);
  });

  test("300 route patterns match on a path of the maximum length", async () => {
    const { check } = await openHost();
    const rules = createArray(300, (index) => ({
      limit: 100 + index,
      conditions: [{ field: "path", operator: "matches", value: `^/api/v1/resource${index}/[^/]+$` }],
    }));
    const path = "/api/v1/resource299/".padEnd(8192, "a");
    expect(await check({ ...request, rules, context: { path } })).toMatchObject({ limit: 399 });
  });
}
