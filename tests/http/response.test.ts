import * as fc from "fast-check";
import { parseList } from "structured-headers";
import { describe, expect, test } from "vitest";
import { RATE_LIMIT_HEADERS } from "../../src/http/headers.ts";
import { rateLimitHeaders, rateLimitResponse } from "../../src/http/response.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { HOUR_MS } from "../support/time.ts";

const createResult = (fields = {}) => ({
  allowed: true,
  remaining: 14,
  limit: 20,
  window: HOUR_MS,
  resetAt: Date.now() + 29_900,
  name: "chat",
  ...fields,
});
const createRefusal = (fields) => createResult({ allowed: false, remaining: 0, reason: "limit", ...fields });

describe("rateLimitHeaders", () => {
  test("returns the legacy headers by default", () => {
    expect(rateLimitHeaders(createResult({ resetAt: 1001 }))).toEqual({
      "X-RateLimit-Limit": "20",
      "X-RateLimit-Remaining": "14",
      "X-RateLimit-Reset": "2",
    });
  });

  test.for([
    ["draft-8", { "RateLimit-Policy": '"chat";q=20;w=3600', RateLimit: '"chat";r=14;t=30' }],
    ["draft-12", { "RateLimit-Policy": '"chat";q=20;w=3600', RateLimit: '"chat";a=14;w=30' }],
    [false, {}],
  ])("with headers: %j returns only that format", ([headers, expectedHeaders]) => {
    expect(rateLimitHeaders(createResult(), { headers })).toEqual(expectedHeaders);
  });

  test("rejects an unknown format", () => {
    expect(() => rateLimitHeaders(createResult(), { headers: true })).toThrow(
      matchErrorCode("RATE_INVALID_CONFIG", /^headers/),
    );
  });

  test("returns exactly RATE_LIMIT_HEADERS for a refusal in every format", () => {
    const headers = rateLimitHeaders(createRefusal({ retryAfter: 1 }), { headers: ["legacy", "draft-8", "draft-12"] });
    expect(new Set(Object.keys(headers))).toEqual(new Set(RATE_LIMIT_HEADERS));
  });

  test("gives each refusal of a batch its own draft reset time", () => {
    const results = [createRefusal({ retryAfter: 9000 }), createRefusal({ name: "org", retryAfter: 2000 })];
    expect(rateLimitHeaders({ results }, { headers: "draft-8" }).RateLimit).toBe('"org";r=0;t=2, "chat";r=0;t=9');
  });

  test("encodes any name as exactly one list member", async () => {
    const names = fc.oneof(
      fc.string({ unit: "binary" }),
      fc.string({ unit: fc.constantFrom(...'"\\,;=%\r\n a'.split("")) }),
    );
    await fc.assert(
      fc.property(names, (name) => {
        const members = parseList(rateLimitHeaders(createResult({ name }), { headers: "draft-8" }).RateLimit);
        expect(members.map(([item]) => decodeURIComponent(item))).toEqual([name]);
      }),
      { seed: 9, numRuns: 500 },
    );
  });
});

describe("rateLimitResponse", () => {
  test("reports the longest retryAfter of a batch", async () => {
    const results = [createRefusal({ retryAfter: 61_001 }), createRefusal({ retryAfter: 400 })];
    const response = rateLimitResponse({ results });
    expect([response.status, response.headers.get("Retry-After")]).toEqual([429, "62"]);
    expect(await response.json()).toMatchObject({ code: "RATE_LIMITED", retryAfter: 61_001 });
  });

  test("omits Retry-After if one refusal of a batch has no retryAfter", () => {
    const results = [createRefusal({ reason: "too-large" }), createRefusal({ retryAfter: 400 })];
    expect(rateLimitResponse({ results }).headers.has("Retry-After")).toBe(false);
  });

  test("rethrows an unrelated error, and rejects an allowed result", () => {
    const error = new Error("unrelated");
    expect(() => rateLimitResponse(error)).toThrow(error);
    expect(() => rateLimitResponse(createResult())).toThrow(matchErrorCode("RATE_INVALID_CONFIG", /must be a refusal/));
  });
});
