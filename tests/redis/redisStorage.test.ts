import { once } from "node:events";
import { connect as connectSocket, createServer } from "node:net";
import { setTimeout as sleep } from "node:timers/promises";
import { inspect } from "node:util";
import { afterAll, beforeEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { createRateLimiter, RedisStorage } from "../../src/standalone/index.ts";
import { createLogger, holdUnits } from "../support/backends.ts";
import { countAllowed, createArray, runSequentially, sum } from "../support/collections.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { getNetworkBytes, REDIS_CLIENTS, startRedisServer, startWorkers } from "../support/redis.ts";
import { createManualClock, HOUR_MS } from "../support/time.ts";

const LIMIT = { limit: 10, window: "1h" };
const TIMEOUT_MS = 300;

const server = await startRedisServer();
afterAll(server.close);

function createLimiter(storageOptions, config = {}, options = {}) {
  const storage = new RedisStorage(storageOptions);
  return createRateLimiter({ defaultConfig: { ...LIMIT, ...config }, storage, logger: createLogger(), ...options });
}

async function startOwnServer(...args) {
  const ownServer = await startRedisServer(...args);
  onTestFinished(ownServer.close);
  return ownServer;
}

/** Forwards to `server`. After `dropNextReply()`, it closes the connection in place of the next reply. */
async function startProxy() {
  let isDropping = false;
  const socketPath = `${server.address.path}.proxy`;
  const proxy = createServer((downstream) => {
    const upstream = connectSocket(server.address);
    downstream.on("error", () => {}).on("close", () => upstream.destroy());
    downstream.pipe(upstream).on("data", (reply) => {
      if (isDropping) downstream.destroy();
      else downstream.write(reply);
      isDropping = false;
    });
  }).listen(socketPath);
  await once(proxy, "listening");
  onTestFinished(() => void proxy.close());
  return { address: { path: socketPath }, dropNextReply: () => (isDropping = true) };
}

describe.for(Object.keys(REDIS_CLIENTS))("RedisStorage with %s", (clientName) => {
  async function connect({ address } = server) {
    const { sendCommand, close } = await REDIS_CLIENTS[clientName](address);
    onTestFinished(close);
    return sendCommand;
  }

  let sendCommand;
  beforeEach(async () => {
    sendCommand = await connect();
    await sendCommand(["FLUSHALL"]);
  });

  test("four processes together allow exactly the limit, for each algorithm", async () => {
    const workers = await startWorkers(new URL("worker.ts", import.meta.url), 4, [clientName, server.address.path]);
    onTestFinished(workers.close);
    for (const algorithm of ALGORITHM_NAMES) {
      const allowedCounts = await workers.run({ key: "a", defaultConfig: { algorithm, limit: 1000, window: "30d" } });
      expect({ algorithm, allowedCount: sum(allowedCounts) }).toEqual({ algorithm, allowedCount: 1000 });
    }
  });

  test("a server with a long round trip is not starved by one that writes continuously", async () => {
    const config = { limit: 1e9 };
    const near = createLimiter({ sendCommand }, config);
    const sendSlowly = (args) => sleep(20).then(() => sendCommand(args));
    const far = createLimiter({ sendCommand: sendSlowly }, config);
    let isDone = false;
    const farResults = runSequentially(5, () => far.check({ key: "a" })).finally(() => (isDone = true));
    while (!isDone) await near.check({ key: "a" });
    expect(countAllowed(await farResults)).toBe(5);
  });

  test("a server that stalls while it has a key's lease does not fail another server's check", async () => {
    const healthy = createLimiter({ sendCommand });
    await healthy.check({ key: "a" });
    const sendOnce = vi.fn(() => new Promise(() => {})).mockImplementationOnce(sendCommand);
    const stalledCheck = createLimiter({ sendCommand: sendOnce, timeout: 1000 })
      .check({ key: "a" })
      .catch((error) => error);
    await vi.waitFor(() => expect(sendOnce).toHaveBeenCalledTimes(2));
    expect(await healthy.check({ key: "a" })).toMatchObject({ remaining: 8 });
    expect(await stalledCheck).toEqual(matchErrorCode("RATE_STORAGE_ERROR", /timeout/));
  });

  test.for(ALGORITHM_NAMES)(
    "%s: concurrent charges and refunds from 16 servers leave the exact usage",
    async (algorithm) => {
      const defaultConfig = { algorithm, limit: 1000, window: "300d" };
      const servers = createArray(16, () => ({
        defaultConfig,
        storage: new RedisStorage({ sendCommand, timeout: "30s" }),
      }));
      async function chargeAndRefund(options) {
        const [{ refund }] = await Promise.all([holdUnits(options, 2), holdUnits(options, 1)]);
        await refund();
      }
      await Promise.all(servers.map((options) => runSequentially(10, () => chargeAndRefund(options))));
      expect(await holdUnits(servers[0], 0)).toMatchObject({ remaining: 1000 - 16 * 10 });
    },
  );

  test("concurrent checks on new and on known keys share one command per round", async () => {
    const spy = vi.fn(sendCommand);
    const { check } = createLimiter({ sendCommand: spy });
    await check({ key: "loads the script" });
    spy.mockClear();
    const rounds = await runSequentially(2, () => Promise.all(createArray(200, (i) => check({ key: `${i % 20}` }))));
    expect(rounds.map(countAllowed)).toEqual([200, 0]);
    expect(spy).toHaveBeenCalledTimes(2);
  });

  test("a cached refusal is verified, so another server's reset applies at once", async () => {
    const [first, second] = createArray(2, () => createLimiter({ sendCommand }, { limit: 1 }));
    await runSequentially(2, () => first.check({ key: "a" }));
    await second.reset("a");
    expect(await first.check({ key: "a" })).toMatchObject({ allowed: true });
  });

  test("getState returns the same state as in memory", async () => {
    const clock = createManualClock();
    const defaultConfig = { ...LIMIT, algorithm: "sliding-window" };
    const limiters = [undefined, new RedisStorage({ sendCommand })].map((storage) =>
      createRateLimiter({ defaultConfig, storage, clock }),
    );
    for (const cost of [1, 2, 3]) {
      clock.time += cost;
      for (const { check } of limiters) await check({ key: "a" }, { cost });
    }
    expect(await limiters[1].getState("a")).toEqual(await limiters[0].getState("a"));
    expect(await limiters[1].getState("b")).toBeNull();
  });

  test("a sliding window transfers under 5 KB per request, when two servers alternate at the largest limit", async () => {
    const clock = createManualClock();
    const config = { algorithm: "sliding-window", limit: 1e12, window: "30d" };
    const servers = createArray(2, () => createLimiter({ sendCommand }, config, { clock }));
    const checkOnce = (index) => ((clock.time += 7 * HOUR_MS), servers[index % 2].check({ key: "a" }, { cost: 1e9 }));
    await runSequentially(300, checkOnce);
    const bytesBefore = await getNetworkBytes(sendCommand);
    expect(countAllowed(await runSequentially(100, checkOnce))).toBe(100);
    expect(((await getNetworkBytes(sendCommand)) - bytesBefore) / 100).toBeLessThan(5000);
  });

  test("every key has the prefix, an expiry and a bounded length", async () => {
    const servers = createArray(3, () => createLimiter({ sendCommand, prefix: "app:" }));
    const keys = ["a", "x".repeat(2000), `${"x".repeat(1999)}y`];
    await Promise.all(servers.flatMap(({ check }) => keys.map((key) => runSequentially(5, () => check({ key })))));
    const redisKeys = await sendCommand(["KEYS", "*"]);
    expect(redisKeys.filter((key) => !key.startsWith("app:client:"))).toHaveLength(3);
    for (const key of redisKeys) {
      expect(key).toMatch(/^app:.{1,256}$/);
      expect(await sendCommand(["PTTL", key])).toBeGreaterThan(0);
    }
  });

  test.for(["1", "?", "a:1 0 {", 'a:1 0 {"state":{}}', 'a:1 ["fixed-window",{"at":1},null]'])(
    "the value %j is RATE_STATE_CORRUPT until any server resets the key",
    async (value) => {
      const [first, second] = createArray(2, () => createLimiter({ sendCommand, onOutage: "allow" }));
      await first.check({ key: "a" });
      const [key] = await sendCommand(["KEYS", '*"a"*']);
      await sendCommand(["SET", key, value]);
      await expect(first.check({ key: "a" })).rejects.toEqual(matchErrorCode("RATE_STATE_CORRUPT"));
      await expect(first.getState("a")).rejects.toEqual(matchErrorCode("RATE_STATE_CORRUPT"));
      await second.reset("a");
      expect(await first.check({ key: "a" })).toMatchObject({ remaining: 9 });
    },
  );

  test("a check succeeds after SCRIPT FLUSH, and keeps the count", async () => {
    const { check } = createLimiter({ sendCommand });
    await check({ key: "a" });
    await sendCommand(["SCRIPT", "FLUSH"]);
    expect(await check({ key: "a" })).toMatchObject({ remaining: 8 });
  });

  test.for([
    { fault: "stopped and restarted", begin: "stop", end: "start" },
    { fault: "stalled", begin: "pause", end: "resume" },
  ])("with Redis $fault, each call follows onOutage and service resumes", async ({ begin, end }) => {
    const ownServer = await startOwnServer();
    const options = { sendCommand: await connect(ownServer), timeout: TIMEOUT_MS };
    const limiters = [{}, { onOutage: "allow" }, { onOutage: "local", localShare: 0.5 }].map((outageOptions) =>
      createLimiter({ ...options, ...outageOptions }),
    );
    const waitForRedis = () =>
      vi.waitFor(async () => {
        for (const { check } of limiters)
          expect(await check({ key: crypto.randomUUID() })).not.toHaveProperty("degraded");
      }, 30_000);
    await waitForRedis();

    await ownServer[begin]();
    const [failing, ...degrading] = limiters;
    const failedCalls = Promise.allSettled([failing.check({ key: "a" }), failing.reset("a"), failing.getState("a")]);
    const degradedResults = await Promise.all(
      degrading.map(({ check }) => Promise.all(createArray(20, () => check({ key: "a" })))),
    );
    expect((await failedCalls).map(({ reason }) => reason?.code)).toEqual(createArray(3, () => "RATE_STORAGE_ERROR"));
    expect(degradedResults.map(countAllowed)).toEqual([20, 5]);
    expect(degradedResults.flat().every(({ degraded }) => degraded)).toBe(true);

    await ownServer[end]();
    await waitForRedis();
  });

  test("a check whose reply is lost is charged once", async () => {
    const proxy = await startProxy();
    const { check } = createLimiter({ sendCommand: await connect(proxy) });
    await check({ key: "a" });
    proxy.dropNextReply();
    await expect(check({ key: "a" })).rejects.toEqual(matchErrorCode("RATE_STORAGE_ERROR"));
    expect(await check({ key: "a" })).toMatchObject({ remaining: 7 });
  });

  test("a refund whose reply is lost is applied once", async () => {
    const proxy = await startProxy();
    const options = { defaultConfig: LIMIT, storage: new RedisStorage({ sendCommand: await connect(proxy) }) };
    const [{ refund }] = await runSequentially(2, () => holdUnits(options, 5));
    proxy.dropNextReply();
    await expect(refund()).rejects.toEqual(matchErrorCode("RATE_STORAGE_ERROR"));
    expect(await holdUnits(options, 0)).toMatchObject({ remaining: 5 });
  });

  test.for([
    { command: ["ACL", "SETUSER", "default", "-@scripting"], hint: /allow this user EVAL/ },
    { command: ["ACL", "SETUSER", "default", "-mget"], hint: /allow this user EVAL/ },
  ])("after $command, a check fails despite onOutage, and the error contains no key", async ({ command, hint }) => {
    const send = await connect(await startOwnServer());
    const { check } = createLimiter({ sendCommand: send, onOutage: "allow" });
    await check({ key: "alice" });
    await send(command);
    const error = await check({ key: "alice" }).catch((thrown) => thrown);
    expect(error).toEqual(matchErrorCode("RATE_STORAGE_ERROR", hint));
    expect(inspect(error, { depth: null })).not.toContain("alice");
  });

  test("in cluster mode, a prefix with a hash tag works, and the error for one without names the fix", async () => {
    const send = await connect(await startOwnServer("--cluster-enabled", "yes", "--bind", "127.0.0.1"));
    await send(["CLUSTER", "ADDSLOTSRANGE", "0", "16383"]);
    await vi.waitFor(async () => expect(await send(["CLUSTER", "INFO"])).toContain("cluster_state:ok"), 30_000);
    await expect(createLimiter({ sendCommand: send }).check({ key: "a" })).rejects.toThrow(/hash tag/);
    const { check } = createLimiter({ sendCommand: send, prefix: "{limits}:" });
    expect(countAllowed(await Promise.all(createArray(50, (index) => check({ key: `${index}` }))))).toBe(50);
  });
});
