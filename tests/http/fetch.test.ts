import { setImmediate } from "node:timers/promises";
import { getConnInfo } from "@hono/node-server/conninfo";
import { HttpRouterWithHono } from "convex-helpers/server/hono";
import { convexTest } from "convex-test";
import { Hono } from "hono";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { createHonoAdapter, createIpRateLimiter, createRouteRateLimiter } from "../../src/hono.ts";
import { openBackend } from "../../src/standalone/backend.ts";
import { MemoryStorage } from "../../src/standalone/index.ts";
import { runSequentially } from "../support/collections.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { collectStatuses, listenHono } from "../support/servers.ts";
import { createManualClock } from "../support/time.ts";

const ONE_PER_MINUTE = { limit: 1, window: "1m" };

const bindMiddleware =
  (
    middleware,
    { ip = "192.0.2.1", signal = new AbortController().signal, next = async () => new Response("ok") } = {},
  ) =>
  (path = "/") =>
    middleware(new Request(`http://localhost${path}`, { signal }), next, { ip });

describe("createIpRateLimiter", () => {
  test("throws an error that names the fix when there is no address and no keyExtractor", async () => {
    await expect(createIpRateLimiter(ONE_PER_MINUTE)(new Request("http://localhost/"), vi.fn())).rejects.toEqual(
      matchErrorCode("RATE_KEY_MISSING", /pass \{ ip \}/),
    );
  });

  test("rejects maxWait", () => {
    expect(() => createIpRateLimiter({ ...ONE_PER_MINUTE, algorithm: "token-bucket", maxWait: 100 })).toThrow(
      matchErrorCode("RATE_INVALID_CONFIG", /^maxWait/),
    );
  });

  test("sends the Response that onLimited returns, and otherwise the 429, and warns if it rejects", async () => {
    const warn = vi.spyOn(console, "warn").mockReturnValue();
    onTestFinished(() => warn.mockRestore());
    const onLimited = vi
      .fn()
      .mockReturnValueOnce(undefined)
      .mockResolvedValueOnce(new Response("", { status: 418 }))
      .mockRejectedValueOnce(new Error("failed"));
    const middleware = createIpRateLimiter(ONE_PER_MINUTE, undefined, { onLimited, clock: createManualClock() });
    expect(await collectStatuses(bindMiddleware(middleware), "/", "/", "/", "/")).toEqual([200, 429, 418, 429]);
    expect(onLimited.mock.calls[0][0]).toMatchObject({ allowed: false, retryAfter: 60_000 });
    expect(warn.mock.calls).toEqual([[expect.stringContaining("onLimited threw")]]);
  });

  test.for([
    ["ends", (controller) => controller.close()],
    ["fails", (controller) => controller.error(new Error("failed"))],
    ["is cancelled", (_controller, response) => response.body.cancel()],
  ])("both skip options refund a streamed response when its body %s", async ([, endBody]) => {
    const options = { skipFailedRequests: true, skipSuccessfulRequests: true };
    const middleware = createIpRateLimiter(ONE_PER_MINUTE, undefined, options);
    let controller;
    const body = new ReadableStream({ start: (streamController) => (controller = streamController) });
    const response = await bindMiddleware(middleware, { next: async () => new Response(body) })();
    const getNextStatus = () => setImmediate().then(async () => (await bindMiddleware(middleware)()).status);
    expect(await getNextStatus()).toBe(429);
    await endBody(controller, response);
    // Nothing reads the bodies of these responses.
    expect(await runSequentially(2, getNextStatus)).toEqual([200, 200]);
  });

  test.for([
    ["refunds a handler that throws", undefined, 200],
    ["does not refund a handler that throws after the client aborted", AbortSignal.abort(), 429],
  ])("skipFailedRequests %s", async ([, signal, status]) => {
    const middleware = createIpRateLimiter(ONE_PER_MINUTE, undefined, { skipFailedRequests: true });
    const next = () => Promise.reject(new Error("failed"));
    await expect(bindMiddleware(middleware, { signal, next })()).rejects.toThrow("failed");
    expect((await bindMiddleware(middleware)()).status).toBe(status);
  });

  test("a refunded key can be evicted from a full MemoryStorage", async () => {
    const storage = new MemoryStorage({ maxSize: 2 });
    const middleware = createIpRateLimiter({ ...ONE_PER_MINUTE, id: "api" }, storage, { skipSuccessfulRequests: true });
    const responses = await runSequentially(4, (index) => bindMiddleware(middleware, { ip: `192.0.2.${index}` })());
    expect(responses.map(({ status }) => status)).toEqual([200, 200, 200, 200]);
  });
});

describe("createRouteRateLimiter", () => {
  test("counts every spelling of a path in one counter, and does not count other paths", async () => {
    const send = bindMiddleware(createRouteRateLimiter({ "/login": ONE_PER_MINUTE }));
    const spellings = ["/LOGIN", "/login/", "//login", "/login?x=1", "/%6Cogin", "/a/../login"];
    const statuses = await collectStatuses(send, "/login", ...spellings, "/logins", "/login/help", "/%E0%A4%A");
    expect(statuses).toEqual([200, ...spellings.map(() => 429), 200, 200, 200]);
  });

  test.for([
    [{ limit: 0, window: "1m" }, /^routes\["\/b"\]\.limit must be/],
    [{ limit: 1, windowMs: 5 }, /^routes\["\/b"\].* has no field "windowMs"/],
    [{ ...ONE_PER_MINUTE, algorithm: "token-bucket", maxWait: 5 }, /^routes\["\/b"\]\.maxWait/],
    [undefined, /^routes\["\/b"\].* must be an object/],
  ])("names the route whose config is %j", ([config, messagePattern]) => {
    expect(() => createRouteRateLimiter({ "/a": ONE_PER_MINUTE, "/b": config })).toThrow(
      matchErrorCode("RATE_INVALID_CONFIG", messagePattern),
    );
  });

  test("another spelling does not gain the limit of a more specific route", async () => {
    const routes = { "/search/:q": ONE_PER_MINUTE, "/search/suggest/*": { limit: 9, window: "1m" } };
    const send = bindMiddleware(createRouteRateLimiter(routes));
    const paths = ["/search/suggest%2Fa", "/search/suggest%2Fb", "/search/suggest/c"];
    expect(await collectStatuses(send, ...paths)).toEqual([200, 429, 200]);
  });

  test("a shadow route counts in addition to the enforced route, sets no headers, and is logged", async () => {
    const logger = { debug: vi.fn(), warn: vi.fn(), error: vi.fn() };
    const routes = { "/api/*": { limit: 2, window: "1m" }, "/api/search": { ...ONE_PER_MINUTE, shadow: true } };
    const send = bindMiddleware(createRouteRateLimiter(routes, undefined, { logger }));
    expect((await send("/api/search")).headers.get("X-RateLimit-Remaining")).toBe("1");
    expect(await collectStatuses(send, "/api/search", "/api/search")).toEqual([200, 429]);
    expect(logger.warn.mock.calls).toEqual([[{ diagnostic: "would-refuse:/api/search" }, expect.any(String)]]);
  });

  test("starts the check of every matching route before any completes", async () => {
    const { promise, resolve } = Promise.withResolvers();
    const check = vi.fn(() => promise);
    const routes = {
      "/users/me": ONE_PER_MINUTE,
      "/users/:id": ONE_PER_MINUTE,
      "/users/*": { ...ONE_PER_MINUTE, shadow: true },
    };
    const response = bindMiddleware(createRouteRateLimiter(routes, { [openBackend]: () => ({ check }) }))("/users/ME");
    await setImmediate();
    expect(check).toHaveBeenCalledTimes(3);
    resolve({ allowed: true, remaining: 0, limit: 1, resetAt: 0, now: 0 });
    expect((await response).status).toBe(200);
  });

  test("skipFailedRequests refunds a route when another matching route refuses", async () => {
    const routes = { "/users/me": ONE_PER_MINUTE, "/users/:id": ONE_PER_MINUTE };
    const send = bindMiddleware(createRouteRateLimiter(routes, undefined, { skipFailedRequests: true }));
    expect(await collectStatuses(send, "/users/me", "/users/ME", "/users/1", "/users/2")).toEqual([200, 429, 200, 429]);
  });

  test("routes with one id share a counter in the default storage", async () => {
    const config = { ...ONE_PER_MINUTE, id: "auth" };
    const send = bindMiddleware(createRouteRateLimiter({ "/login": config, "/signup": config }));
    expect(await collectStatuses(send, "/login", "/signup")).toEqual([200, 429]);
  });

  test("rejects an empty table", () => {
    expect(() => createRouteRateLimiter({})).toThrow(matchErrorCode("RATE_INVALID_CONFIG", /^routes/));
  });

  test("resetKey resets one route or every route, and rejects an unknown route", async () => {
    const middleware = createRouteRateLimiter({ "/a": ONE_PER_MINUTE, "/b": ONE_PER_MINUTE }, new MemoryStorage());
    const sendToBoth = () => collectStatuses(bindMiddleware(middleware), "/a", "/b");
    await sendToBoth();
    await middleware.resetKey("192.0.2.1", "/a");
    expect(await sendToBoth()).toEqual([200, 429]);
    await middleware.resetKey("192.0.2.1");
    expect(await sendToBoth()).toEqual([200, 200]);
    await expect(middleware.resetKey("192.0.2.1", "/c")).rejects.toEqual(
      matchErrorCode("RATE_INVALID_CONFIG", /^route must be/),
    );
  });
});

describe("createHonoAdapter", () => {
  const createApp = (middleware) =>
    new Hono().use(createHonoAdapter(middleware)).onError((error, c) => c.text(error.message, 500));

  test("adds headers to an immutable response, and keeps earlier middleware's headers on a refusal", async () => {
    const app = new Hono()
      .use((c, next) => (c.header("X-Request-Id", "7"), next()))
      .use(createHonoAdapter(createIpRateLimiter(ONE_PER_MINUTE), { getConnInfo }))
      .get("/", () => Response.redirect("http://localhost/target"));
    const send = await listenHono(app);
    const [allowedResponse, refusedResponse] = [await send(), await send()];
    expect([allowedResponse.status, allowedResponse.headers.get("X-RateLimit-Remaining")]).toEqual([302, "0"]);
    expect([refusedResponse.status, refusedResponse.headers.get("X-Request-Id")]).toEqual([429, "7"]);
  });

  test("passes Hono's context to callbacks", async () => {
    const keyExtractor = (_request, { context }) => context.req.query("user");
    const app = createApp(createIpRateLimiter(ONE_PER_MINUTE, undefined, { keyExtractor }));
    app.get("/", (c) => c.text("ok"));
    expect(await collectStatuses(app.request, "/?user=a", "/?user=b", "/?user=a")).toEqual([200, 200, 429]);
  });

  test("preserves Hono's error for a handler that returns no response", async () => {
    const send = await listenHono(createApp(createIpRateLimiter(ONE_PER_MINUTE)).get("/", () => {}));
    expect(await (await send()).text()).toMatch(/not finalized/);
  });

  test("in a Convex HTTP action, middleware that counts in memory throws an error that names limiter.http", async () => {
    const app = createApp(createIpRateLimiter(ONE_PER_MINUTE, undefined, { keyExtractor: () => "user" }));
    const router = new HttpRouterWithHono(app.get("/", (c) => c.text("ok")));
    const modules = { "./_generated/api.js": async () => ({}), "./http.js": async () => ({ default: router }) };
    const t = convexTest({ modules });
    const response = await t.fetch("/");
    expect([response.status, await response.text()]).toEqual([500, expect.stringContaining("use limiter.http")]);
    await expect(t.action(async () => void createIpRateLimiter(ONE_PER_MINUTE))).rejects.toThrow("use limiter.http");
    expect((await app.request("/")).status).toBe(200);
  });
});
