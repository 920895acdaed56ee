import { once } from "node:events";
import { Readable } from "node:stream";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import rateLimit from "../../src/express.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { collectStatuses, EXPRESS_VERSIONS, listenExpress } from "../support/servers.ts";
import { createManualClock, START_TIME } from "../support/time.ts";

const ONE_PER_MINUTE = { limit: 1, ms: "1m" };
const sendResult = (req, res) => res.json(req.rateLimit);

describe.for(Object.entries(EXPRESS_VERSIONS))("rateLimit in %s", ([, express]) => {
  const startApp = (...handlers) =>
    listenExpress(
      express()
        .use(...handlers, sendResult)
        .use((error, _req, res, _next) => res.status(500).send(error.message)),
    );

  test("each middleware overrides the common options and has its own counters", async () => {
    const createLimit = rateLimit({ ...ONE_PER_MINUTE, onLimit: (_req, res) => res.sendStatus(418) });
    const send = await listenExpress(
      express()
        .use("/user", createLimit({ limit: 2 }))
        .use("/admin", createLimit())
        .use(sendResult),
    );
    const statuses = await collectStatuses(send, "/admin", "/admin", "/user", "/user", "/user");
    expect(statuses).toEqual([200, 418, 200, 200, 418]);
    expect((await send("/user")).headers.has("Retry-After")).toBe(true);
  });

  test("the default algorithm is the sliding window, and req.rateLimit is the result", async () => {
    const clock = createManualClock();
    const send = await startApp(rateLimit()({ limit: 2, ms: 1000, clock }));
    for (const offset of [0, 900]) {
      clock.time = START_TIME + offset;
      await send();
    }
    clock.time = START_TIME + 1000;
    expect(await (await send()).json()).toEqual({ allowed: true, remaining: 0, limit: 2, resetIn: 1000 });
  });

  test("a limit callback sets each request's limit, and an invalid result is an error", async () => {
    const send = await startApp(rateLimit()({ limit: async (req) => Number(req.get("limit")), ms: "1m" }));
    const statuses = await collectStatuses(send, { limit: 1 }, { limit: 1 }, { limit: 2 }, { limit: 2 }, {});
    expect(statuses).toEqual([200, 429, 200, 429, 500]);
  });

  test("preflights on which the limit callback throws have a limit of 100", async () => {
    const send = await startApp(rateLimit()({ limit: (req) => req.user.limit, ms: "1m" }));
    const response = await send("/", { "Access-Control-Request-Method": "GET" }, { method: "OPTIONS" });
    expect(await response.json()).toMatchObject({ allowed: true, remaining: 99 });
  });

  test("a rejection from onLimit reaches the error handler", async () => {
    const onLimit = () => Promise.reject(new Error("failed"));
    const send = await startApp(rateLimit()({ ...ONE_PER_MINUTE, onLimit }));
    expect(await collectStatuses(send, "/", "/")).toEqual([200, 500]);
  });

  test("a server with no client address reports an error that names keyFn", async () => {
    const removeAddress = (req, _res, next) => {
      Object.defineProperty(req, "ip", { value: undefined });
      next();
    };
    const response = await (await startApp(removeAddress, rateLimit()(ONE_PER_MINUTE)))();
    expect([response.status, await response.text()]).toEqual([500, expect.stringContaining("keyFn")]);
  });

  test("trust proxy: true is diagnosed once, with the fix", async () => {
    const logger = { debug: vi.fn(), warn: vi.fn(), error: vi.fn() };
    const app = express().set("trust proxy", true);
    const send = await listenExpress(app.use(rateLimit()({ ...ONE_PER_MINUTE, logger }), sendResult));
    await collectStatuses(send, { "X-Forwarded-For": "192.0.2.1" }, { "X-Forwarded-For": "192.0.2.1" });
    expect(logger.warn.mock.calls).toEqual([
      [{ diagnostic: "any-proxy-trusted" }, expect.stringContaining('app.set("trust proxy", n)')],
    ]);
  });

  describe("after the connection closes", () => {
    const BOTH_SKIP_OPTIONS = { skipFailedRequests: true, skipSuccessfulRequests: true };
    const closeConnection = (res) => once(res.socket.destroy() && res, "close");

    /** Sends a request that `handler` fails, and returns the status of the next request. */
    async function getNextStatus(options, handler, beforeLimiter = async (_res) => {}) {
      const { promise: handlerEnded, resolve } = Promise.withResolvers();
      const app = express()
        .use("/fail", (_req, res, next) => void beforeLimiter(res).finally(next))
        .use(rateLimit()({ ...ONE_PER_MINUTE, keyFn: () => "user", ...options }))
        .use("/fail", (_req, res) => void handler(res).then(resolve));
      const send = await listenExpress(app.use(sendResult));
      await expect(send("/fail").then((response) => response.text())).rejects.toThrow(TypeError);
      await handlerEnded;
      return (await send()).status;
    }

    const failWhileStreaming = (res) => closeConnection(res.status(500).flushHeaders() ?? res);

    test("skipFailedRequests does not refund a response that had started", async () => {
      expect(await getNextStatus({ skipFailedRequests: true }, failWhileStreaming)).toBe(429);
    });

    test("both skip options refund a response that had started", async () => {
      expect(await getNextStatus(BOTH_SKIP_OPTIONS, failWhileStreaming)).toBe(200);
    });

    test("both skip options refund when the handler pipes a stream", async () => {
      const pipeStream = (res) => closeConnection(res).then(() => Readable.from(["a"]).pipe(res));
      expect(await getNextStatus(BOTH_SKIP_OPTIONS, pipeStream)).toBe(200);
    });

    test("both skip options refund a request that was counted after the close", async () => {
      expect(await getNextStatus(BOTH_SKIP_OPTIONS, async (res) => res.end(), closeConnection)).toBe(200);
    });
  });

  test("debug prints the name and the history on one line", async () => {
    const log = vi.spyOn(console, "log").mockReturnValue();
    onTestFinished(() => log.mockRestore());
    const options = { limit: 2, ms: 1000, debug: true, name: "user login", clock: createManualClock(7) };
    const send = await startApp(rateLimit()({ ...options, keyFn: () => "a\nb" }));
    await send();
    expect(log.mock.calls).toEqual([
      ["[rate-limit] %s", '{"name":"user login","key":"a\\nb","allowed":true,"remaining":1,"history":[[7,1]]}'],
    ]);
  });

  test("qps sets the interval at which expired keys are deleted", async () => {
    const setTimer = vi.spyOn(globalThis, "setTimeout");
    onTestFinished(() => setTimer.mockRestore());
    const send = await startApp(rateLimit()({ limit: 1, ms: 1000, qps: 40 }));
    await send();
    expect(setTimer).toHaveBeenCalledWith(expect.any(Function), 125_000);
  });

  test("a factory that is mounted as middleware reports the missing call", async () => {
    const response = await (await startApp(rateLimit(ONE_PER_MINUTE)))();
    expect(await response.text()).toContain("use rateLimit(common)(options)");
  });
});

test("rateLimit rejects an unknown common option and a missing window", () => {
  expect(() => rateLimit({ windowMs: 1000 })).toThrow(
    matchErrorCode("RATE_INVALID_CONFIG", /no field "windowMs"; it accepts limit, ms/),
  );
  expect(() => rateLimit()({ limit: 1 })).toThrow(matchErrorCode("RATE_INVALID_CONFIG", /^ms/));
});
