import { corsRouter } from "convex-helpers/server/cors";
import { convexTest } from "convex-test";
import { componentsGeneric, httpActionGeneric, httpRouter } from "convex/server";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { RATE_LIMIT_HEADERS } from "../../src/http/headers.ts";
import { ipKey, RateLimiter, rateLimitResponse } from "../../src/index.ts";
import { openApp } from "../support/app.ts";
import { runSequentially } from "../support/collections.ts";
import { useFrozenClock } from "../support/fakeTimers.ts";
import { testComponent } from "../support/testComponent.ts";

useFrozenClock();

const LIMITS = { chat: { limit: 2, window: "1h" }, bucket: { limit: 60, window: "1h", algorithm: "token-bucket" } };
const ORIGIN = "https://app.example";
const limiter = new RateLimiter(componentsGeneric().rateLimiter, LIMITS);

/** Mounts `limiter.http` in a `corsRouter`, and returns `send(headers, method)`. */
function mountRoute(options, handler = () => new Response("hello"), name = "chat") {
  const router = httpRouter();
  const key = (_ctx, request) => request.headers.get("x-user");
  corsRouter(router, { allowedOrigins: [ORIGIN], exposedHeaders: RATE_LIMIT_HEADERS }).route({
    path: "/",
    method: "GET",
    handler: httpActionGeneric(limiter.http(name, { key, ...options }, handler)),
  });
  const modules = { "./_generated/api.js": async () => ({}), "./http.js": async () => ({ default: router }) };
  const t = convexTest({ modules });
  testComponent.register(t, "rateLimiter");
  return (headers = { "x-user": "secret-user" }, method = "GET") =>
    t.fetch("/", { method, headers: { Origin: ORIGIN, ...headers } });
}

describe("limiter.http", () => {
  test("adds quota headers, and responds to a refusal with a 429 without running the handler", async () => {
    const handler = vi.fn(() => Response.redirect("https://example.com/"));
    const send = mountRoute({ cost: async () => 2 }, handler);
    const [allowedResponse, refusedResponse] = [await send(), await send()];
    expect([allowedResponse.status, allowedResponse.headers.get("X-RateLimit-Remaining")]).toEqual([302, "0"]);
    expect([refusedResponse.status, refusedResponse.headers.get("Retry-After")]).toEqual([429, "3600"]);
    expect(refusedResponse.headers.get("Content-Type")).toBe("application/problem+json");
    expect(JSON.stringify([...refusedResponse.headers, await refusedResponse.text()])).not.toContain("secret");
    expect(handler).toHaveBeenCalledOnce();
  });

  test("in corsRouter, preflights consume nothing, and another origin can read the 429 and its headers", async () => {
    const send = mountRoute({ headers: ["legacy", "draft-8"] });
    const preflights = await runSequentially(3, () => send({ "Access-Control-Request-Method": "GET" }, "OPTIONS"));
    const responses = await runSequentially(3, () => send());
    expect([...preflights, ...responses].map(({ status }) => status)).toEqual([204, 204, 204, 200, 200, 429]);
    const { headers } = responses[2];
    expect(headers.get("Access-Control-Allow-Origin")).toBe(ORIGIN);
    const exposedNames = headers.get("Access-Control-Expose-Headers").toLowerCase().split(", ");
    expect([...headers.keys()].filter((name) => /ratelimit|retry/.test(name))).toEqual(exposedNames.toSorted());
  });

  test("the draft reset time of an empty bucket is the time until the next token", async () => {
    const cost = vi.fn().mockReturnValueOnce(60).mockReturnValue(1);
    const send = mountRoute({ headers: "draft-8", cost }, undefined, "bucket");
    const responses = await runSequentially(2, () => send());
    expect(responses.map(({ status, headers }) => [status, headers.get("RateLimit")])).toEqual([
      [200, '"bucket";r=0;t=60'],
      [429, '"bucket";r=0;t=60'],
    ]);
  });

  test("adds quota headers to the Response from onLimited, and sends the 429 if it returns none or rejects", async () => {
    const logError = vi.spyOn(console, "error").mockReturnValue();
    onTestFinished(() => logError.mockRestore());
    const onLimited = vi
      .fn()
      .mockResolvedValueOnce(new Response("", { status: 418 }))
      .mockReturnValueOnce(undefined)
      .mockRejectedValueOnce(new Error("failed"));
    const send = mountRoute({ cost: 2, onLimited });
    const responses = await runSequentially(4, () => send());
    expect(responses.map(({ status }) => status)).toEqual([200, 418, 429, 429]);
    expect(responses[1].headers.get("Retry-After")).toBe("3600");
    expect(onLimited).toHaveBeenCalledWith(
      expect.objectContaining({ allowed: false, reason: "limit" }),
      expect.any(Request),
      expect.objectContaining({ runMutation: expect.any(Function) }),
    );
    expect(logError).toHaveBeenCalledOnce();
  });

  test.for([
    ["a missing key", {}, {}, /^key is missing/],
    ["an empty key", {}, { "x-user": "" }, /^key is missing/],
    ["a key of 2049 bytes", {}, { "x-user": "k".repeat(2049) }, /^key .* received 2049 bytes$/],
    ["an invalid address", { key: () => ipKey("unknown") }, {}, /^address must be/],
    ["a tenantId of 129 bytes", { tenantId: () => "t".repeat(129) }, undefined, /^tenantId .* received 129 bytes$/],
    ["a path of 9,000 characters", { context: () => ({ path: "/".repeat(9000) }) }, undefined, /^context is too large/],
  ])("responds to %s with a 400, without running the handler", async ([, options, headers, detailPattern]) => {
    const handler = vi.fn();
    const response = await mountRoute(options, handler)(headers);
    expect([response.status, (await response.json()).detail]).toEqual([400, expect.stringMatching(detailPattern)]);
    expect(handler).not.toHaveBeenCalled();
  });

  test("rethrows the error of a key callback", async () => {
    await expect(mountRoute({ key: () => Promise.reject(new Error("failed")) })()).rejects.toThrow("failed");
  });

  test.for([
    [{}, /key is missing/],
    [{ key: "all", onLimit: () => {} }, /no field "onLimit"/],
    [{ key: "all", onLimited: "log" }, /onLimited must be a function/],
    [{ key: "all", window: "1M" }, /^window .*ambiguous/],
    [{ key: "all", limit: "250" }, /^limit must be/],
    [{ key: "all", cost: "5" }, /^cost must be/],
    [{ key: "all", context: { plan: "pro" } }, /^context has no field "plan"/],
  ])("rejects the options %o at construction", ([options, messagePattern]) => {
    expect(() => limiter.http("chat", options, vi.fn())).toThrow(messagePattern);
  });

  test("rejects a handler that is not a function at construction", () => {
    expect(() => limiter.http("chat", { key: "all" }, null)).toThrow(/^handler must be a function/);
  });

  test("logs a key callback that returns a number", async () => {
    const warn = vi.spyOn(console, "warn").mockReturnValue();
    onTestFinished(() => warn.mockRestore());
    expect((await mountRoute({ key: () => 42 })()).status).toBe(400);
    expect(warn.mock.calls).toEqual([["key must return a string; received a number"]]);
  });
});

test("rateLimitResponse converts the error from enforce to a 429", async () => {
  const error = await openApp(LIMITS)
    .callFromAction("enforce", "chat", { key: "user", cost: 3 })
    .catch((thrownError) => thrownError);
  const response = rateLimitResponse(error);
  expect([response.status, response.headers.get("Retry-After")]).toEqual([429, null]);
});
