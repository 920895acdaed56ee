import { inspect } from "node:util";
import { describe, expect, onTestFinished, test, vi } from "vitest";
import { createIpRateLimiter, createRateLimiter } from "../../src/standalone/index.ts";
import { createLogger, holdUnits } from "../support/backends.ts";
import { countAllowed, createArray, runSequentially } from "../support/collections.ts";
import { createDeployment, SECRET } from "../support/deployment.ts";
import { advanceTime, useFrozenClock } from "../support/fakeTimers.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { START_TIME } from "../support/time.ts";

// The first call of a file loads the component's modules.
vi.setConfig({ testTimeout: 30_000 });
useFrozenClock({ toFake: ["Date"] });

const STORAGE_ERROR = matchErrorCode("RATE_STORAGE_ERROR");
const ALLOWED_RESULT = { allowed: true, remaining: 0, resetAt: 0, limit: 1, window: 1 };
const FAILED_ITEM = { error: { code: "RATE_STORAGE_ERROR", message: "the transaction failed" } };

function createOptions(storage, config = {}, options = {}) {
  const defaultConfig = { limit: 10, window: "1m", ...config };
  return { defaultConfig, keyPrefix: "api", storage, logger: createLogger(), ...options };
}

const createLimiter = (...args) => createRateLimiter(createOptions(...args));
const getBatchSizes = ({ batches }) => batches.map(({ items }) => items.length);
const failToConnect = () => Promise.reject(new TypeError("fetch failed"));

function createFetch(body, status = 200) {
  return async () => new Response(typeof body === "string" ? body : JSON.stringify(body), { status });
}

/** Returns a limiter whose storage has had one valid response, and whose later requests go to `fetch`. */
async function createConnectedLimiter(fetch, storageOptions, limiterOptions) {
  const spy = vi
    .fn<typeof globalThis.fetch>(fetch)
    .mockImplementationOnce(createFetch({ now: 1, answers: [ALLOWED_RESULT] }));
  const options = createOptions(createDeployment().connect({ fetch: spy, ...storageOptions }), {}, limiterOptions);
  const limiter = createRateLimiter(options);
  await limiter.check({ key: "first" });
  spy.mockClear();
  return { ...limiter, fetch: spy, logger: options.logger };
}

/** Returns a limiter on fake timers whose endpoint responds after `roundTripMs`, and refuses only the key "flood". */
function createSlowLimiter(roundTripMs, storageOptions) {
  vi.useFakeTimers({ now: START_TIME });
  const batches = [];
  const fetch = vi.fn(async (_url, { body }) => {
    const batch = JSON.parse(body);
    batches.push(batch);
    await new Promise((resolve) => setTimeout(resolve, roundTripMs));
    const answers = batch.items.map(({ key }) => ({ ...ALLOWED_RESULT, allowed: key !== "flood" }));
    return Response.json({ now: Date.now(), answers });
  });
  return { batches, fetch, ...createLimiter(createDeployment().connect({ fetch, ...storageOptions })) };
}

describe("ConvexStorage", () => {
  test.for([1, 4])("allows exactly the limit across four servers, with %d shard(s)", async (shards) => {
    const deployment = createDeployment();
    const servers = createArray(4, () => createLimiter(deployment.connect({ timeout: "1m" }), { limit: 100, shards }));
    const results = await Promise.all(createArray(400, (index) => servers[index % 4].check({ key: "a" })));
    expect(countAllowed(results)).toBe(100);
    expect(getBatchSizes(deployment)).toEqual([100, 100, 100, 100]);
  });

  test("applies the tenant settings and rules that are stored in the component", async () => {
    const { t, component, connect } = createDeployment();
    const rules = [{ conditions: [{ field: "metadata.plan", operator: "matches", value: "^pro" }], limit: 50 }];
    await t.mutation(component.admin.setTenant, { tenantId: "stored", multiplier: 3 });
    await t.mutation(component.admin.setRules, { name: "api", rules });
    const { check } = createLimiter(connect(), {}, { tenantMultipliers: { stored: 9 } });
    expect(await check({ key: "a", tenantId: "stored" })).toMatchObject({ limit: 30 });
    const metadata = { $é: 1n, date: new Date(), plan: "pro\ud800" };
    expect(await check({ key: "a", metadata })).toMatchObject({ limit: 50 });
  });

  test("gives the same getState results as memory, before and after each kind of reset", async () => {
    const options = { rules: [{ conditions: [{ field: "path", operator: "eq", value: "/x" }], limit: 3 }] };
    const contexts = [{ key: "a" }, { key: "a", path: "/x" }, { key: "a", tenantId: "t" }];
    async function recordStates({ check, getState, reset }) {
      const getStates = () => Promise.all(["a", ...contexts].map((target) => getState(target)));
      await Promise.all(contexts.map((context) => check(context)));
      return [await getStates(), await reset("a").then(getStates), await reset(contexts[2]).then(getStates)];
    }
    const remoteStates = await recordStates(createLimiter(createDeployment().connect(), {}, options));
    expect(remoteStates).toEqual(await recordStates(createLimiter(undefined, {}, options)));
    expect(remoteStates.map((states) => states.filter(Boolean).length)).toEqual([4, 1, 0]);
  });

  test("does not reset a limiter with the same name and another window", async () => {
    const storage = createDeployment().connect();
    const daily = createLimiter(storage, { limit: 1, window: "1d" });
    await daily.check({ key: "a" });
    await createLimiter(storage).reset("a");
    expect(await daily.check({ key: "a" })).toMatchObject({ allowed: false });
  });

  test("leaves no hold document after middleware has charged 200 requests and refunded 50", async () => {
    const { t, connect } = createDeployment();
    const storage = connect({ timeout: "1m" });
    const options = { skipFailedRequests: true, keyExtractor: () => "a" };
    const middleware = createIpRateLimiter({ id: "api", limit: 1000, window: "1m" }, storage, options);
    const sendRequest = (status) =>
      middleware(new Request("http://localhost/"), async () => new Response("", { status }));
    await Promise.all(createArray(250, (index) => sendRequest(index < 200 ? 200 : 500)));
    const listHolds = () => t.runInComponent("rateLimiter", (ctx) => ctx.db.query("holds").collect());
    await vi.waitFor(async () => expect(await listHolds()).toEqual([]), 20_000);
    expect(await createLimiter(storage).getState("a")).toMatchObject({ state: { used: 200 } });
  });

  test("computes resetIn on the deployment's clock", async () => {
    const { check } = createLimiter(createDeployment().connect(), {}, { clock: { now: () => 5 } });
    expect(await check({ key: "a" })).toMatchObject({ resetIn: 60_000 });
  });

  test("appends path to the path of url, and hides the secret from inspect", async () => {
    const storage = createDeployment({ path: "/http/limits" }).connect({
      url: " http://localhost/http/ ",
      path: "/limits",
    });
    expect(await createLimiter(storage).check({ key: "a" })).toMatchObject({ allowed: true });
    expect(inspect(storage, { depth: null, showHidden: true })).not.toContain(SECRET);
  });

  test.for([
    { url: undefined },
    { url: "otter.convex.site" },
    { url: "https://otter.convex.cloud" },
    { url: "https://a:b@localhost" },
    { secret: "short" },
    { path: "limits" },
    { timeout: 0 },
    { timeout: "30d" },
    { onOutage: true },
    { localShare: 0.5 },
    { localShare: 4, onOutage: "local" },
  ])("rejects the option %j", (options) => {
    expect(() => createDeployment().connect(options)).toThrow(
      matchErrorCode("RATE_INVALID_CONFIG", new RegExp(`^${Object.keys(options)[0]} `)),
    );
  });
});

describe("ConvexStorage batching", () => {
  test("sends a single check at once, and later checks in order after its response", async () => {
    const deployment = createDeployment();
    const { check } = createLimiter(deployment.connect({ timeout: "10m" }), { limit: 1000 });
    const firstCheck = check({ key: "a" });
    await Promise.resolve();
    expect(getBatchSizes(deployment)).toEqual([1]);
    const results = await Promise.all([firstCheck, ...createArray(300, () => check({ key: "a" }))]);
    expect(results.map(({ remaining }) => remaining)).toEqual(createArray(301, (index) => 999 - index));
    expect(getBatchSizes(deployment)).toEqual([1, 256, 44]);
  });

  test("splits a batch whose rules would exceed the body size limit", async () => {
    const deployment = createDeployment();
    const { check } = createLimiter(deployment.connect(), {}, { rules: [{ description: "é".repeat(200_000) }] });
    expect(countAllowed(await Promise.all(createArray(3, () => check({ key: "a" }))))).toBe(3);
    expect(getBatchSizes(deployment)).toEqual([2, 1]);
  });

  test("does not send a check that is aborted in the queue", async () => {
    const controller = new AbortController();
    const { check } = createLimiter(createDeployment().connect({ onOutage: "allow" }));
    const [abortedCheck, otherCheck] = [check({ key: "a" }, { signal: controller.signal }), check({ key: "a" })];
    controller.abort("reason");
    await expect(abortedCheck).rejects.toBe("reason");
    expect(await otherCheck).toMatchObject({ remaining: 9 });
  });

  test("rejects a check when maxWaiting are queued", async () => {
    const { check } = createLimiter(createDeployment().connect({ maxWaiting: 2 }));
    const outcomes = await Promise.allSettled(createArray(3, () => check({ key: "a" })));
    const queueError = matchErrorCode("RATE_STORAGE_ERROR", /already queued/);
    expect(outcomes.map(({ reason }) => reason)).toEqual([undefined, undefined, queueError]);
  });

  test.for([100, 1400, 2000, 2900])("fails no check at a round trip of %d ms, with a timeout of 3 s", async (ms) => {
    const { check } = createSlowLimiter(ms);
    const checks = [];
    for (let index = 0; index < 500; index++) {
      checks.push(check({ key: `${index}` }).catch(() => ({})));
      await vi.advanceTimersByTimeAsync(20);
    }
    await vi.advanceTimersByTimeAsync(3000);
    expect(countAllowed(await Promise.all(checks))).toBe(500);
  });

  test("under overload, sends only the checks that can complete within timeout", async () => {
    const { check, batches } = createSlowLimiter(100, { timeout: 600 });
    const checks = [];
    for (let tick = 0; tick < 100; tick++) {
      checks.push(...createArray(80, (index) => check({ key: `${tick} ${index}` }).catch(() => ({}))));
      await vi.advanceTimersByTimeAsync(20);
    }
    await vi.advanceTimersByTimeAsync(1000);
    const sentCount = batches.flatMap(({ items }) => items).length;
    expect(sentCount).toSatisfy((count) => count > 5000 && count < 8000);
    expect(countAllowed(await Promise.all(checks))).toBe(sentCount);
  });

  test("sends the next batch although a fetch hangs and ignores its signal", async () => {
    const { check, fetch } = createSlowLimiter(10);
    fetch.mockImplementationOnce(() => new Promise(() => {}));
    const stalledCheck = check({ key: "a" }).catch((error) => error);
    await vi.advanceTimersByTimeAsync(1);
    const nextCheck = check({ key: "a" });
    await vi.advanceTimersByTimeAsync(3000);
    expect([await stalledCheck, await nextCheck]).toEqual([STORAGE_ERROR, expect.objectContaining({ allowed: true })]);
  });

  test("causes no unhandled rejection when an item error arrives after its check timed out", async () => {
    const onUnhandledRejection = vi.fn();
    process.on("unhandledRejection", onUnhandledRejection);
    onTestFinished(() => void process.off("unhandledRejection", onUnhandledRejection));
    const pendingResponse = Promise.withResolvers();
    const { check } = createLimiter(createDeployment().connect({ fetch: () => pendingResponse.promise, timeout: 10 }));
    await expect(check({ key: "a" })).rejects.toEqual(STORAGE_ERROR);
    pendingResponse.resolve({ status: 200, text: async () => JSON.stringify({ now: 1, answers: [FAILED_ITEM] }) });
    await new Promise((resolve) => setTimeout(resolve));
    expect(onUnhandledRejection).not.toHaveBeenCalled();
  });
});

describe("ConvexStorage refusal cache", () => {
  test("repeats a refusal with a lower retryAfter and no round trip, but not for another cost", async () => {
    const deployment = createDeployment();
    const { check } = createLimiter(deployment.connect());
    await runSequentially(2, () => check({ key: "a" }, { cost: 8 }));
    advanceTime(999);
    expect(await check({ key: "a" }, { cost: 8 })).toMatchObject({
      allowed: false,
      retryAfter: 59_001,
      resetIn: 59_001,
    });
    expect(deployment.batches).toHaveLength(2);
    expect(await check({ key: "a" }, { cost: 2 })).toMatchObject({ allowed: true });
  });

  test("is invalidated at once by its own server's reset, and expires a second after another's", async () => {
    const deployment = createDeployment();
    const servers = createArray(2, () => createLimiter(deployment.connect(), { limit: 2 }));
    const checkOnEachServer = () => Promise.all(servers.map(({ check }) => check({ key: "a" })));
    await runSequentially(2, checkOnEachServer);
    await servers[0].reset("a");
    expect(await checkOnEachServer()).toMatchObject([{ allowed: true }, { allowed: false }]);
    advanceTime(1000);
    expect(await servers[1].check({ key: "a" })).toMatchObject({ allowed: true });
  });

  test("settles the identical checks in the queue, even after a round trip of over a second", async () => {
    const { check, batches } = createSlowLimiter(1200, { timeout: "1m" });
    const checks = [...createArray(5000, () => check({ key: "flood" })), check({ key: "other" })];
    await vi.advanceTimersByTimeAsync(2500);
    expect(countAllowed(await Promise.all(checks))).toBe(1);
    expect(getBatchSizes({ batches })).toEqual([256, 1]);
  });

  test("ignores a refusal that was in flight during a reset", async () => {
    const deployment = createDeployment();
    const [decided, delivered] = [Promise.withResolvers(), Promise.withResolvers()];
    const fetch = vi.fn(deployment.fetch);
    const { check, reset } = createLimiter(deployment.connect({ fetch }), { limit: 1 });
    await check({ key: "a" });
    fetch.mockImplementationOnce((...args) =>
      deployment.fetch(...args).finally(() => (decided.resolve(), delivered.promise)),
    );
    const refusedCheck = check({ key: "a" });
    await decided.promise;
    await reset("a");
    delivered.resolve();
    expect([await refusedCheck, await check({ key: "a" })]).toMatchObject([{ allowed: false }, { allowed: true }]);
  });
});

describe("ConvexStorage failures", () => {
  const hangUntilAbort = (_url, { signal }) =>
    new Promise((_, reject) => signal.addEventListener("abort", () => reject(signal.reason)));

  describe.for([
    ["no connection", failToConnect],
    ["no response", hangUntilAbort],
    ["status 429", createFetch("", 429)],
    ["status 503", createFetch("", 503)],
    ["an HTML page that quotes the secret", createFetch(`<p>Bearer ${SECRET}`)],
    ["too few results", createFetch({ now: 1, answers: [] })],
    ["an incomplete result", createFetch({ now: 1, answers: [{ allowed: true }] })],
    ["a failed transaction", createFetch({ now: 1, answers: [FAILED_ITEM] })],
  ])("with %s", ([, failingFetch]) => {
    test("a check throws by default, without the secret and without a retry", async () => {
      const { check, fetch } = await createConnectedLimiter(failingFetch, { timeout: 200 });
      const error = await check({ key: "a" }).catch((thrown) => thrown);
      expect(error).toEqual(STORAGE_ERROR);
      expect(inspect(error)).not.toContain(SECRET);
      expect(fetch).toHaveBeenCalledOnce();
    });

    test('onOutage "allow" allows checks after a valid response, and logs one warning', async () => {
      const { check, logger } = await createConnectedLimiter(failingFetch, { timeout: 200, onOutage: "allow" });
      for (const key of ["a", "b"]) expect(await check({ key })).toMatchObject({ allowed: true, degraded: true });
      expect(logger.warn.mock.calls).toEqual([[{ diagnostic: "storage-outage" }, expect.stringContaining("onOutage")]]);
    });

    test('onOutage "allow" does not apply before the first valid response', async () => {
      const storage = createDeployment().connect({ fetch: failingFetch, timeout: 20, onOutage: "allow" });
      await expect(createLimiter(storage).check({ key: "a" })).rejects.toThrow(/never responded correctly: verify/);
    });
  });

  test.for([
    { status: 401, fix: /secret must be one of/ },
    { status: 404, fix: /verify url/ },
  ])('status $status is an error despite onOutage "allow", even after a valid response', async ({ status, fix }) => {
    const { check } = await createConnectedLimiter(createFetch("", status), { onOutage: "allow" });
    await expect(check({ key: "a" })).rejects.toEqual(matchErrorCode("RATE_STORAGE_ERROR", fix));
  });

  test("a wrong secret in middleware without a logger writes one console warning that names the fix", async () => {
    const warn = vi.spyOn(console, "warn").mockImplementation(() => {});
    onTestFinished(() => warn.mockRestore());
    const storage = createDeployment().connect({ secret: "x".repeat(32) });
    const middleware = createIpRateLimiter({ id: "api", limit: 5, window: "1m" }, storage);
    const responses = await runSequentially(3, () =>
      middleware(new Request("http://localhost/"), async () => new Response(), { ip: "192.0.2.1" }),
    );
    expect(responses.map(({ status }) => status)).toEqual([503, 503, 503]);
    expect(warn.mock.calls).toEqual([[expect.stringMatching(/401: secret must be one of/)]]);
  });

  test("a check whose response is lost is charged once", async () => {
    const deployment = createDeployment();
    const fetch = vi
      .fn(deployment.fetch)
      .mockImplementationOnce((...args) => deployment.fetch(...args).then(failToConnect));
    const { check } = createLimiter(deployment.connect({ fetch }));
    await expect(check({ key: "a" })).rejects.toEqual(STORAGE_ERROR);
    expect(await check({ key: "a" })).toMatchObject({ remaining: 8 });
  });

  test("a refund whose request and then response are lost is retried, and applied once", async () => {
    const deployment = createDeployment();
    const fetch = vi.fn(deployment.fetch);
    const options = createOptions(deployment.connect({ fetch }));
    const [{ refund }] = await runSequentially(2, () => holdUnits(options, 4));
    fetch
      .mockImplementationOnce(failToConnect)
      .mockImplementationOnce((...args) => deployment.fetch(...args).then(failToConnect));
    await refund();
    expect(await holdUnits(options, 0)).toMatchObject({ remaining: 6 });
  });

  test('onOutage "local" allows localShare of a limit until the deployment responds, and reset still fails', async () => {
    const { check, reset, fetch } = await createConnectedLimiter(
      failToConnect,
      { onOutage: "local", localShare: 1 / 4 },
      { tenantMultipliers: { t: 2 } },
    );
    expect(countAllowed(await runSequentially(8, () => check({ key: "a", tenantId: "t" })))).toBe(5);
    await expect(check({ key: "b" }, { cost: 3 })).rejects.toEqual(STORAGE_ERROR);
    await expect(reset("a")).rejects.toEqual(STORAGE_ERROR);
    fetch.mockImplementation(createDeployment().fetch);
    expect(await check({ key: "a", tenantId: "t" })).toEqual({
      allowed: true,
      remaining: 19,
      limit: 20,
      resetIn: 60_000,
    });
  });

  test('onOutage "allow" refuses a tenant that is blocked in code', async () => {
    const { check } = await createConnectedLimiter(
      failToConnect,
      { onOutage: "allow" },
      { tenantMultipliers: { t: 0 } },
    );
    expect(await check({ key: "a", tenantId: "t" })).toMatchObject({ allowed: false, reason: "blocked" });
  });
});
