// Behaviour that every server's middleware shares.
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { openBackend } from "../../src/standalone/backend.ts";
import { ipKey, MemoryStorage } from "../../src/standalone/index.ts";
import { runTimeline, TIMELINES } from "../contract/timelines.ts";
import { createFailingAdapter, createJsonAdapter } from "../support/adapters.ts";
import { runSequentially } from "../support/collections.ts";
import { createDeployment } from "../support/deployment.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { collectStatuses, SERVERS } from "../support/servers.ts";
import { createManualClock, HOUR_MS, MINUTE_MS, START_TIME } from "../support/time.ts";

const ONE_PER_MINUTE = { limit: 1, window: MINUTE_MS };
const PREFLIGHT_HEADERS = { Origin: "https://app.example", "Access-Control-Request-Method": "GET" };

const createForwardedHeaders = (address) => ({ "X-Forwarded-For": address });
const createLogger = () => ({ debug: vi.fn(), warn: vi.fn(), error: vi.fn() });
const getUserHeader = (getHeader) => getHeader("user");

let diagnosticTime = 0;

/** Spies on `console.warn`, at a time when every earlier diagnostic has expired. */
function spyOnDiagnostics() {
  vi.spyOn(performance, "now").mockReturnValue((diagnosticTime += HOUR_MS));
  onTestFinished(() => void vi.restoreAllMocks());
  return vi.spyOn(console, "warn").mockReturnValue();
}

describe.for(Object.entries(SERVERS))("%s middleware", ([, startServer]) => {
  const startClient = async (options = {}) => (await startServer({ ...ONE_PER_MINUTE, ...options })).send;

  test.for(TIMELINES)("$title", async (timeline) => {
    const clock = createManualClock();
    const clientsByLimit = new Map();
    const sharedOptions = {
      name: "api",
      storage: new MemoryStorage(),
      clock,
      key: (getHeader) => getHeader("key"),
      cost: (getHeader) => Number(getHeader("cost")),
    };
    await runTimeline(timeline, async ({ key, cost = 1, ...config }, now) => {
      const send = await clientsByLimit.getOrInsertComputed(config.limit, () =>
        startClient({ ...config, ...sharedOptions }),
      );
      clock.time = now;
      const response = await send("/", { key, cost });
      const problem = response.ok ? {} : await response.json();
      return { ...problem, allowed: response.ok, remaining: Number(response.headers.get("X-RateLimit-Remaining")) };
    });
  });

  describe("headers", () => {
    test("a refusal with 400 ms to wait is a 429 with Retry-After: 1 and no key", async () => {
      const clock = createManualClock();
      const send = await startClient({ clock });
      await send();
      clock.time += 59_600;
      const response = await send();
      expect(response.status).toBe(429);
      expect(Object.fromEntries(response.headers)).toMatchObject({
        "retry-after": "1",
        "content-type": expect.stringMatching(/^application\/problem\+json/),
        "x-ratelimit-limit": "1",
        "x-ratelimit-remaining": "0",
        "x-ratelimit-reset": String(Math.ceil((START_TIME + MINUTE_MS) / 1000)),
      });
      expect(await response.json()).toEqual({
        title: "Too Many Requests",
        status: 429,
        code: "RATE_LIMITED",
        reason: "limit",
        retryAfter: 400,
      });
    });

    test("headers: false sends only Retry-After", async () => {
      const send = await startClient({ headers: false });
      const listHeaders = async () => [...(await send()).headers.keys()].filter((name) => /ratelimit|retry/.test(name));
      expect(await runSequentially(2, listHeaders)).toEqual([[], ["retry-after"]]);
    });

    test("the draft reset time of an empty bucket is the time until the next token", async () => {
      const bucket = { name: "api", algorithm: "token-bucket", limit: 3, window: "3m" };
      const send = await startClient({ ...bucket, headers: "draft-8", clock: createManualClock() });
      const responses = await runSequentially(4, () => send());
      expect(responses.map(({ headers }) => [headers.get("RateLimit"), headers.get("Retry-After")])).toEqual([
        ['"api";r=2;t=60', null],
        ['"api";r=1;t=120', null],
        ['"api";r=0;t=60', null],
        ['"api";r=0;t=60', "60"],
      ]);
    });

    test("stacked limiters add distinct list members, and the legacy headers show the least remaining", async () => {
      const sharedOptions = { window: "1m", headers: ["legacy", "draft-8"], clock: createManualClock() };
      const limiters = [{ limit: 9 }, { limit: 2, name: "login" }, { limit: 9 }, { limit: 5 }];
      const { send } = await startServer(...limiters.map((limiter) => ({ ...sharedOptions, ...limiter })));
      const { headers } = await send();
      expect([headers.get("X-RateLimit-Limit"), headers.get("X-RateLimit-Remaining")]).toEqual(["2", "1"]);
      expect(headers.get("RateLimit").split(", ").toSorted()).toEqual([
        '"5-per-60s";r=4;t=60',
        '"9-per-60s";r=8;t=60',
        '"9-per-60s-2";r=8;t=60',
        '"login";r=1;t=60',
      ]);
    });

    test("the legacy headers of a refusal are those of the stacked limiter that refused", async () => {
      const { send } = await startServer({ ...ONE_PER_MINUTE, limit: 2 }, { ...ONE_PER_MINUTE, limit: 5, cost: 6 });
      expect((await send()).headers.get("X-RateLimit-Limit")).toBe("5");
    });
  });

  describe("proxies", () => {
    test.for([
      ["the default key", undefined],
      ["a key that contains the address", () => "127.0.0.1:login"],
    ])("with %s, an ignored X-Forwarded-For is diagnosed once", async ([, key]) => {
      const warn = spyOnDiagnostics();
      const requests = ["192.0.2.1", "192.0.2.2", "192.0.2.3"].map(createForwardedHeaders);
      expect(await collectStatuses(await startClient({ key }), {}, ...requests)).toEqual([200, 429, 429, 429]);
      expect(warn.mock.calls).toEqual([[expect.stringMatching(/X-Forwarded-For header was ignored.*trust/)]]);
    });

    test.for([
      ["no proxy", {}, {}],
      ["a trusted proxy", { trustedProxies: 1 }, createForwardedHeaders("192.0.2.1")],
      ["a client on the proxy's host", { trustedProxies: 1 }, createForwardedHeaders("127.0.0.1")],
      ["a key without the address", { key: () => "user" }, createForwardedHeaders("192.0.2.1")],
    ])("with %s, nothing is diagnosed", async ([, options, headers]) => {
      const logger = createLogger();
      expect(await collectStatuses(await startClient({ ...options, logger }), headers, headers)).toEqual([200, 429]);
      expect(logger.warn).not.toHaveBeenCalled();
    });

    test.for([
      ["::ffff:192.0.2.1", "::ffff:192.0.2.2", 200],
      ["::ffff:102:304", "1.2.3.4", 429],
      ["203.0.113.7:5001", "203.0.113.7:5002", 429],
      ["2001:db8::1", "2001:DB8:0:0::2", 429],
      ["198.51.100.9, 203.0.113.7", "203.0.113.7", 429],
      ["198.51.100.9, 203.0.113.7", "198.51.100.9", 200],
      ["192.0.2.1", "unknown", 400],
    ])("behind one proxy, after a request from %s, one from %s receives %d", async ([first, second, status]) => {
      const send = await startClient({ trustedProxies: 1 });
      expect(await collectStatuses(send, ...[first, second].map(createForwardedHeaders))).toEqual([200, status]);
    });
  });

  describe("callbacks", () => {
    test.for([
      ["missing", () => undefined, "RATE_KEY_MISSING", /^key is missing/],
      ["empty", async () => "", "RATE_KEY_MISSING", /^key is missing/],
      ["too long", () => "k".repeat(2049), "RATE_INVALID_CONFIG", /^key .* received 2049 bytes$/],
      ["an array", () => ["a", "b"], "RATE_INVALID_CONFIG", /^key .* received an array/],
      ["not an address", () => ipKey("unknown"), "RATE_INVALID_CONFIG", /^address must be/],
    ])("a key that is %s is a 400 that names the cause", async ([, key, code, detailPattern]) => {
      const response = await (await startClient({ key }))();
      expect(response.status).toBe(400);
      expect(await response.json()).toMatchObject({ code, detail: expect.stringMatching(detailPattern) });
    });

    test.for([
      ["key throws", { key: () => JSON.parse("{") }, /JSON/],
      ["skip rejects", { skip: () => Promise.reject(new Error("rejected")) }, /^rejected$/],
      ["skip rejects with undefined", { skip: () => Promise.reject() }, /^(a rate limit callback failed)?$/],
      ["cost returns undefined", { cost: () => undefined }, /RATE_INVALID_CONFIG/],
      ["cost returns -1", { cost: () => -1 }, /RATE_INVALID_CONFIG/],
    ])("the error handler runs instead of the route when %s", async ([, options, bodyPattern]) => {
      const response = await (await startClient(options))();
      expect([response.status, await response.text()]).toEqual([500, expect.stringMatching(bodyPattern)]);
    });

    test("a key that is a number is diagnosed once", async () => {
      const warn = spyOnDiagnostics();
      expect(await collectStatuses(await startClient({ key: () => 42 }), "/", "/")).toEqual([400, 400]);
      expect(warn.mock.calls).toEqual([[expect.stringContaining("must return a string; received a number")]]);
    });

    test("skip is awaited, and a skipped request requires no key", async () => {
      const send = await startClient({ skip: async (getHeader) => getHeader("health") === "1", key: getUserHeader });
      const statuses = await collectStatuses(send, { health: 1 }, { user: "a" }, { health: 1 }, { user: "a" });
      expect(statuses).toEqual([200, 200, 200, 429]);
    });
  });

  describe("refunds", () => {
    test.for(ALGORITHM_NAMES)("%s: each skip option refunds only its responses", async (algorithm) => {
      const sendLogin = await startClient({ algorithm, skipSuccessfulRequests: true });
      expect(await collectStatuses(sendLogin, "/", "/", "/status/401", "/")).toEqual([200, 200, 401, 429]);
      const sendOrder = await startClient({ algorithm, skipFailedRequests: true });
      expect(await collectStatuses(sendOrder, "/status/400", "/throw", "/", "/")).toEqual([400, 500, 200, 429]);
    });

    test.for([
      [{ skipSuccessfulRequests: true }, 429],
      [{ skipFailedRequests: true }, 429],
      [{ skipSuccessfulRequests: true, skipFailedRequests: true }, 200],
    ])("with %j, the request after a redirect receives %d", async ([options, status]) => {
      expect(await collectStatuses(await startClient(options), "/status/302", "/")).toEqual([302, status]);
    });

    test("isSuccessful replaces the classification by status", async () => {
      const isSuccessful = async (status) => status === 303;
      const sendLogin = await startClient({ skipSuccessfulRequests: true, isSuccessful });
      expect(await collectStatuses(sendLogin, "/status/303", "/", "/")).toEqual([303, 200, 429]);
      const sendOrder = await startClient({ skipFailedRequests: true, isSuccessful });
      expect(await collectStatuses(sendOrder, "/", "/status/303", "/")).toEqual([200, 303, 429]);
    });

    test("an isSuccessful that throws is logged, and refunds nothing", async () => {
      const logger = createLogger();
      const send = await startClient({ skipFailedRequests: true, isSuccessful: () => JSON.parse("{"), logger });
      expect(await collectStatuses(send, "/status/500", "/")).toEqual([500, 429]);
      expect(logger.warn).toHaveBeenCalledOnce();
    });

    test.for([
      [{ skipFailedRequests: true }, 429],
      [{ skipSuccessfulRequests: true, skipFailedRequests: true }, 200],
    ])("with %j, the request after an aborted handler ends receives %d", async ([options, status]) => {
      const { send, abortRequest } = await startServer({ ...ONE_PER_MINUTE, ...options });
      const endHandler = await abortRequest();
      expect((await send()).status).toBe(429);
      await endHandler();
      expect(await collectStatuses(send, "/", "/")).toEqual([status, status]);
    });

    test("a charge that is not refunded is settled, and a failure to settle is ignored", async () => {
      const [refund, settle] = [vi.fn(), vi.fn(() => Promise.reject(new Error("failed")))];
      const decision = { allowed: true, remaining: 0, limit: 1, resetAt: 0, now: 0, refund, settle };
      const storage = { [openBackend]: () => ({ check: () => decision }) };
      const send = await startClient({ name: "api", storage, skipSuccessfulRequests: true });
      expect(await collectStatuses(send, "/status/401", "/status/401", "/")).toEqual([401, 401, 200]);
      expect([settle.mock.calls.length, refund.mock.calls.length]).toEqual([2, 1]);
    });

    test("a skip option refunds through an adapter", async () => {
      const send = await startClient({ name: "api", storage: createJsonAdapter(), skipSuccessfulRequests: true });
      expect(await collectStatuses(send, "/", "/", "/status/401", "/")).toEqual([200, 200, 401, 429]);
    });
  });

  describe("CORS preflights", () => {
    const sendPreflight = async (send, path, init = {}) =>
      (await send(path, PREFLIGHT_HEADERS, { method: "OPTIONS", ...init })).status;

    describe.for([
      ["the default key", undefined],
      ["a key from a header", getUserHeader],
    ])("with %s", ([, key]) => {
      test("a preflight that a CORS layer responds to is not charged", async () => {
        const send = await startClient({ key });
        expect(await runSequentially(3, () => sendPreflight(send, "/cors"))).toEqual([204, 204, 204]);
        expect(await collectStatuses(send, { user: "a" }, { user: "a" })).toEqual([200, 429]);
      });

      test("a client with no quota left can send a preflight", async () => {
        const send = await startClient({ key });
        await send("/", { user: "a" });
        expect(await sendPreflight(send, "/cors")).toBe(204);
      });

      test("preflights that run a handler are limited, on a separate counter", async () => {
        const send = await startClient({ key, limit: 2 });
        expect(await runSequentially(3, () => sendPreflight(send, "/"))).toEqual([200, 200, 429]);
        expect(await collectStatuses(send, { user: "a" })).toEqual([200]);
      });
    });

    test("skip, skipSuccessfulRequests and resetKey apply to preflights", async () => {
      for (const options of [{ skip: () => true }, { skipSuccessfulRequests: true }]) {
        const send = await startClient(options);
        expect(await runSequentially(2, () => sendPreflight(send, "/"))).toEqual([200, 200]);
      }
      const { send, resetKey } = await startServer(ONE_PER_MINUTE);
      await sendPreflight(send, "/");
      await resetKey("127.0.0.1");
      expect(await sendPreflight(send, "/")).toBe(200);
    });

    test("an OPTIONS request with a body consumes the client's quota", async () => {
      const send = await startClient();
      expect([await sendPreflight(send, "/cors", { body: "x" }), (await send()).status]).toEqual([204, 429]);
    });
  });

  describe("stored rules", () => {
    async function startWithBlockRule(field, operator, value) {
      const { t, component, connect } = createDeployment();
      const rules = [{ block: true, conditions: [{ field, operator, value }] }];
      await t.mutation(component.admin.setRules, { name: "api", rules });
      return startClient({ name: "api", limit: 10, storage: connect() });
    }

    test.for([
      ["ip", "eq", "127.0.0.1", 429],
      ["ip", "nin", ["127.0.0.0/8"], 200],
      ["method", "eq", "GET", 429],
      ["method", "eq", "POST", 200],
    ])("with a block on %s %s %j, a request receives %d", async ([field, operator, value, status]) => {
      expect((await (await startWithBlockRule(field, operator, value))()).status).toBe(status);
    });

    test("a block on a path refuses only that path, and a path that is too long is a 400", async () => {
      const send = await startWithBlockRule("path", "eq", "/status/201");
      const paths = ["/status/201?page=2", "/", `/?${"a".repeat(9000)}`, `/${"a".repeat(9000)}`];
      expect(await collectStatuses(send, ...paths)).toEqual([429, 200, 200, 400]);
    });
  });

  describe("resetKey", () => {
    test("restores the quota of one key", async () => {
      const { send, resetKey } = await startServer({ ...ONE_PER_MINUTE, key: getUserHeader });
      await collectStatuses(send, { user: "a" }, { user: "b" });
      await resetKey("a");
      expect(await collectStatuses(send, { user: "a" }, { user: "b" })).toEqual([200, 429]);
    });

    test.for([
      ["192.0.2.1", "::ffff:192.0.2.1"],
      ["2001:db8::1", "2001:db8::2"],
      ["2001:db8::1", "2001:db8::/56"],
    ])("with the default key, resets the client %s given %s", async ([address, key]) => {
      const { send, resetKey } = await startServer({ ...ONE_PER_MINUTE, trustedProxies: 1 });
      const headers = createForwardedHeaders(address);
      await send("/", headers);
      await resetKey(key);
      expect(await collectStatuses(send, headers, headers)).toEqual([200, 429]);
    });

    test("with the default key, rejects a key that is not an address", async () => {
      const { resetKey } = await startServer(ONE_PER_MINUTE);
      await expect(resetKey("user")).rejects.toEqual(matchErrorCode("RATE_INVALID_CONFIG", /^address/));
    });
  });

  describe.for([
    ["an adapter that rejects", createFailingAdapter],
    ["a corrupt state", () => ({ ...createJsonAdapter(), get: async () => "garbage" })],
    ["a ConvexStorage with the wrong secret", () => createDeployment().connect({ secret: "x".repeat(32) })],
  ])("with %s", ([, createStorage]) => {
    test("the response is a 503, and the logger receives the error", async () => {
      const logger = createLogger();
      const response = await (await startClient({ name: "api", storage: createStorage(), logger }))();
      expect([response.status, (await response.json()).code]).toEqual([503, "RATE_STORAGE_ERROR"]);
      expect(logger.error).toHaveBeenCalledOnce();
    });

    test("and no logger, the console receives one diagnostic for several 503s", async () => {
      const warn = spyOnDiagnostics();
      const send = await startClient({ name: "api", storage: createStorage() });
      expect(await collectStatuses(send, "/", "/")).toEqual([503, 503]);
      expect(warn).toHaveBeenCalledOnce();
    });
  });

  test.for([
    [{ storage: new MemoryStorage() }, /is required with a storage/],
    [{ max: 5 }, /no field "max"/],
    [{ limit: 0 }, /^limit/],
    [{ window: "60" }, /ambiguous/],
    [{ key: "ip" }, /^key\w+ must be a function/],
    [{ cost: 1.5 }, /^cost/],
    [{ headers: "draft-7" }, /^headers/],
    [{ skipFailedRequests: "yes" }, /^skipFailedRequests/],
    [{ isSuccessful: Boolean }, /^isSuccessful requires/],
  ])("the options %o are rejected at construction", ([options, messagePattern]) => {
    expect(() => startServer({ ...ONE_PER_MINUTE, ...options })).toThrow(
      matchErrorCode("RATE_INVALID_CONFIG", messagePattern),
    );
  });
});
