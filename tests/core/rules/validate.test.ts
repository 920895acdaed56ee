import { describe, expect, test } from "vitest";
import { validateContext, validateRules } from "../../../src/core/rules/validate.ts";
import { createArray } from "../../support/collections.ts";
import { matchErrorCode } from "../../support/matchers.ts";

const createRule = (field, operator, value) => ({ conditions: [{ field, operator, value }] });
const matchConfigError = (message) => matchErrorCode("RATE_INVALID_CONFIG", message);

describe("validateRules", () => {
  test.for([
    [{ limit: 0 }, /^rules\[1\]\.limit .* received 0$/],
    [{ window: "1M" }, /^rules\[1\]\.window .*ambiguous/],
    [{ limt: 5 }, /^rules\[1\] has no field "limt"/],
    [{ algorithm: "leaky" }, /^rules\[1\]\.algorithm must be one of/],
    [{ algorithm: "fixed-window", capacity: 5 }, /^rules\[1\]\.capacity /],
    [{ capacity: -1 }, /^rules\[1\]\.capacity must/],
    [{ bypass: true, block: true }, /^rules\[1\]\.bypass cannot/],
    [{ bypass: true, shadow: true }, /^rules\[1\]\.bypass cannot/],
    [{ block: true, limit: 5 }, /^rules\[1\]\.limit cannot be combined with block/],
    [{ bypass: true, window: "1h" }, /^rules\[1\]\.window cannot be combined with bypass/],
    [{ block: "yes" }, /^rules\[1\]\.block /],
    [{ priority: NaN }, /^rules\[1\]\.priority .* received NaN$/],
    [{ id: "" }, /^rules\[1\]\.id /],
    [{ description: 5 }, /^rules\[1\]\.description /],
    [null, /^rules\[1\] must be an object/],
    [
      { conditions: ["/a", "/b"].map((value) => ({ field: "path", operator: "eq", value })) },
      /^rules\[1\]\.conditions\[1\] contradicts/,
    ],
  ])("rejects the rule %j and names the field", ([rule, message]) => {
    expect(() => validateRules([{}, rule])).toThrow(matchConfigError(message));
  });

  test.for([
    ["plan", "eq", "pro", /\.field .* received the string "plan"$/],
    ["key", "equals", "a", /\.operator must be one of/],
    ["key", "in", "a", /\.value must be an array/],
    ["key", "eq", ["a"], /\.value must be a string/],
    ["userId", "nin", ["a", 7], /\.value\[1\] must be a string.* received a number$/],
    ["metadata.count", "eq", null, /\.value must be a string, a finite number or a boolean/],
    ["ip", "eq", "198.51.100.*", /CIDR range.* received a string$/],
    ["ip", "in", ["198.51.100.0/33"], /CIDR range/],
    ["ip", "in", ["198.51.100.0/"], /CIDR range/],
    ["ip", "matches", "198.51.100.0/24", /needs the operator "eq" or "in"$/],
    ["method", "eq", "*", /one HTTP method/],
    ["method", "eq", "ALL", /one HTTP method/],
    ["method", "neq", "GET,POST", /one HTTP method/],
    ["path", "eq", "/api/*", /literal path.* received the string "\/api\/\*"$/],
    ["path", "in", ["/users/:id"], /literal path/],
    ["path", "nin", ["/orders/[id]"], /literal path/],
    ...["", "health", "POST /a", "^/a", "/a$", "/a/.+", "https://a.test/a", "/a, /b", "/a "].map((value) => [
      "path",
      "eq",
      value,
      /one literal path/,
    ]),
    ["path", "matches", "/api/*", /not a route/],
    ["path", "matches", "/api/*/users", /not a route/],
    ["path", "matches", "(?i)^billing", /starts with "\/"/],
    ["path", "matches", "^/users/:id$", /not a route/],
    ["path", "matches", "/^admin/i", /without enclosing slashes/],
    ["key", "matches", "^(?!admin)", /lookahead/],
    ["key", "matches", "(a)\\1", /escape \\1/],
    ["key", "matches", "*.example.com", /repetition operator/],
    ["key", "matches", "(a", /unbalanced/],
    ["key", "matches", "a{1001}", /at most 1000/],
    ["key", "matches", "a".repeat(513), /512/],
  ])("rejects the condition %s %s %j", ([field, operator, value, message]) => {
    expect(() => validateRules([createRule(field, operator, value)])).toThrow(matchConfigError(message));
  });

  test.for([
    ["path", "eq", "/v1/models/gemini:generate"],
    ["path", "matches", "^/(?P<id>[^/:]+)/(?:a|b){2}$"],
    ["path", "in", ["/my file", "/odata/$metadata"]],
    ["path", "matches", "^\\/billing/*$"],
    ["key", "eq", "*"],
    ["key", "matches", "(?i)\\Q(?=\\E[[:alpha:](]\\pL"],
    ["method", "eq", "M-SEARCH"],
  ])("accepts the condition %s %s %j", ([field, operator, value]) => {
    expect(() => validateRules([createRule(field, operator, value)])).not.toThrow();
  });

  test("rejects a list that is too long or too large", () => {
    expect(() => validateRules(createArray(2001, () => ({})))).toThrow(/0 to 2000/);
    expect(() => validateRules([{ description: "d".repeat(300_000) }])).toThrow(/^rules is too large/);
  });
});

test("validateContext rejects a context that is long, cyclic, deep or wide", () => {
  const cyclic = {};
  cyclic.self = cyclic;
  const deep = Array.from({ length: 100_000 }).reduce((inner) => [inner], []);
  for (const value of [cyclic, deep, Array.from({ length: 2000 }), new ArrayBuffer(9000)]) {
    expect(() => validateContext({ metadata: { value } })).toThrow(/^context is too large/);
  }
  expect(() => validateContext({ path: "a".repeat(8193) })).toThrow(/^context is too large/);
});
