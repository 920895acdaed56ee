import { describe, expect, test, vi } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { createRateLimiter, MemoryStorage } from "../../src/standalone/index.ts";
import { createAtomicAdapter, createJsonAdapter } from "../support/adapters.ts";
import { holdUnits } from "../support/backends.ts";
import { countAllowed, createArray, runSequentially } from "../support/collections.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { createManualClock, HOUR_MS, MINUTE_MS, START_TIME } from "../support/time.ts";

function createOptions(storage, config = {}, clock = createManualClock()) {
  return { defaultConfig: { limit: 10, window: "1m", ...config }, storage, keyPrefix: "api", clock };
}

const createLimiter = (...args) => createRateLimiter(createOptions(...args));

describe("a custom adapter", () => {
  test("with an atomic update allows exactly the limit across processes", async () => {
    const sharedAdapter = createJsonAdapter();
    const limiters = createArray(4, () => createLimiter(createAtomicAdapter(sharedAdapter)));
    const results = await Promise.all(createArray(40, (index) => limiters[index % 4].check({ key: "a" })));
    expect(countAllowed(results)).toBe(10);
  });

  test("receives the key prefix, ttl and signal with a write, and no write for a refusal", async () => {
    const storage = createJsonAdapter();
    const set = vi.spyOn(storage, "set");
    const { signal } = new AbortController();
    const { check } = createLimiter(storage, { limit: 1 });
    await runSequentially(2, () => check({ key: "a" }, { signal }));
    expect(set.mock.calls).toEqual([
      [expect.stringMatching(/^api:/), expect.objectContaining({ key: "a", exhausted: true }), MINUTE_MS, { signal }],
    ]);
  });

  test("receives one read and one write for concurrent checks on a key, which are decided in order", async () => {
    const storage = createJsonAdapter();
    const spies = [vi.spyOn(storage, "get"), vi.spyOn(storage, "set")];
    const { check } = createLimiter(storage, { limit: 500 });
    const results = await Promise.all(createArray(500, () => check({ key: "a" })));
    expect(results.map(({ remaining }) => remaining)).toEqual(createArray(500, (index) => 499 - index));
    expect(spies.map(({ mock }) => mock.calls.length)).toEqual([1, 1]);
  });

  test("runs a reset after the checks that were queued before it, and before later ones", async () => {
    const { check, reset } = createLimiter(createJsonAdapter());
    const [, , , last] = await Promise.all([check({ key: "a" }), check({ key: "a" }), reset("a"), check({ key: "a" })]);
    expect(last).toMatchObject({ remaining: 9 });
  });

  test("stores a sliding window of 1,400 hits in under 3 KB, with every hit counted", async () => {
    const [storage, clock] = [createJsonAdapter(), createManualClock()];
    const { check } = createLimiter(storage, { algorithm: "sliding-window", limit: 1400 }, clock);
    const sizes = await runSequentially(1400, async () => {
      clock.time += 40;
      await check({ key: "a" });
      return storage.entries.values().next().value.length;
    });
    expect(Math.max(...sizes)).toBeLessThan(3000);
    expect(await check({ key: "a" })).toMatchObject({ allowed: false });
  });

  test.for([
    { key: 'api:[null,"f3600000"][null,"a"]', state: { used: 3, endsAt: START_TIME + HOUR_MS } },
    { key: 'api:[null,"s3600000"][null,"a"]', algorithm: "sliding-window", state: { start: 0, hits: [START_TIME, 3] } },
    { key: 'api:[null,"t3600000"][null,"a"]', algorithm: "token-bucket", state: { used: 3, part: 0, rate: 10 } },
    {
      key: String.raw`api:["[[\"path\",\"eq\",[\"\\\"/x\\\"\"]]]","f3600000"]["t","a"]`,
      state: { used: 3, endsAt: START_TIME + HOUR_MS },
      context: { tenantId: "t", path: "/x" },
    },
  ])("loads the state that version 0.1.0 stored under $key", async ({ key, algorithm = "fixed-window", ...stored }) => {
    const storage = createJsonAdapter();
    const state = { at: START_TIME, ...stored.state };
    await storage.set(key, {
      key: "a",
      algorithm,
      state,
      config: { limit: 10, window: HOUR_MS },
      updatedAt: START_TIME,
    });
    const rules = [{ conditions: [{ field: "path", operator: "eq", value: "/x" }], limit: 10 }];
    const { check } = createRateLimiter({ ...createOptions(storage, { algorithm, window: "1h" }), rules });
    expect(await check({ key: "a", ...stored.context })).toMatchObject({ remaining: 6 });
  });

  test.for([
    ["get", "check"],
    ["set", "check"],
    ["get", "getState"],
    ["delete", "reset"],
  ])("whose %s rejects fails that %s call only", async ([adapterMethod, limiterMethod]) => {
    const [storage, cause] = [createJsonAdapter(), new Error("connection lost")];
    vi.spyOn(storage, adapterMethod).mockRejectedValueOnce(cause);
    const limiter = createLimiter(storage);
    await expect(limiter[limiterMethod]({ key: "a" })).rejects.toMatchObject({ code: "RATE_STORAGE_ERROR", cause });
    expect(await limiter.check({ key: "a" })).toMatchObject({ allowed: true, remaining: 9 });
  });

  test("whose update does not call change fails the check", async () => {
    const { check } = createLimiter({ ...createJsonAdapter(), update: async () => {} });
    await expect(check({ key: "a" })).rejects.toEqual(matchErrorCode("RATE_STORAGE_ERROR", /without calling change/));
  });

  test.for(ALGORITHM_NAMES)(
    "that returns an invalid %s state gives RATE_STATE_CORRUPT until a reset",
    async (algorithm) => {
      const storage = createJsonAdapter();
      const limiter = createLimiter(storage, { algorithm });
      await limiter.check({ key: "a" });
      const [[key, validJson]] = storage.entries;
      const valid = JSON.parse(validJson);
      const withField = (field, value) => ({ ...valid, state: { ...valid.state, [field]: value } });
      const invalidValues = [undefined, null, "1", -1, 0.5, [1], [5, 2, 4, 3]];
      const invalidStates = [
        ...Object.keys(valid.state).flatMap((field) => invalidValues.map((value) => withField(field, value))),
        withField("lock", {}),
        { ...valid, algorithm: "other" },
        validJson,
        0,
        false,
        {},
      ];
      for (const state of invalidStates) {
        await storage.set(key, state);
        await expect(limiter.check({ key: "a" })).rejects.toEqual(matchErrorCode("RATE_STATE_CORRUPT"));
      }
      await limiter.reset("a");
      expect(await limiter.check({ key: "a" })).toMatchObject({ remaining: 9 });
    },
  );

  test("that ignores the signal does not delay an abort, and only the other checks are charged", async () => {
    const [storage, pendingRead, controller] = [createJsonAdapter(), Promise.withResolvers(), new AbortController()];
    const get = vi.spyOn(storage, "get").mockReturnValueOnce(pendingRead.promise);
    const { check } = createLimiter(storage);
    const [abortedCheck, otherCheck] = [check({ key: "a" }, { signal: controller.signal }), check({ key: "a" })];
    await vi.waitFor(() => expect(get).toHaveBeenCalledWith(expect.any(String), { signal: undefined }));
    controller.abort("reason");
    await expect(abortedCheck).rejects.toBe("reason");
    pendingRead.resolve(null);
    expect(await otherCheck).toMatchObject({ remaining: 9 });
  });

  test("that stalls on one key queues at most 100,000 calls for it, and serves other keys", async () => {
    const [storage, pendingRead] = [createJsonAdapter(), Promise.withResolvers()];
    vi.spyOn(storage, "get").mockReturnValueOnce(pendingRead.promise);
    const { check } = createLimiter(storage);
    const queuedChecks = createArray(100_000, () => check({ key: "a" }));
    await expect(check({ key: "a" })).rejects.toEqual(matchErrorCode("RATE_STORAGE_ERROR", /already queued/));
    expect(await check({ key: "b" })).toMatchObject({ allowed: true });
    pendingRead.resolve(null);
    expect(countAllowed(await Promise.all(queuedChecks))).toBe(10);
  }, 60_000);

  test("retries a refund whose read failed", async () => {
    const options = createOptions(createJsonAdapter());
    const { refund } = await holdUnits(options, 4);
    vi.spyOn(options.storage, "get").mockRejectedValueOnce(new Error("connection lost"));
    await refund();
    expect(await holdUnits(options, 0)).toMatchObject({ remaining: 10 });
  });

  test("does not retry a refund whose write failed, because it may have been committed", async () => {
    const options = createOptions(createJsonAdapter());
    const [{ refund }] = await runSequentially(2, () => holdUnits(options, 4));
    const { set } = options.storage;
    options.storage.set = (...args) => set(...args).then(() => Promise.reject(new Error("reply lost")));
    await expect(refund()).rejects.toEqual(matchErrorCode("RATE_STORAGE_ERROR"));
    expect(await holdUnits(options, 0)).toMatchObject({ remaining: 6 });
  });
});

test("a MemoryStorage whose get is replaced is used as an adapter", async () => {
  const storage = new MemoryStorage();
  const get = vi.spyOn(storage, "get");
  await createLimiter(storage).check({ key: "a" });
  expect(get).toHaveBeenCalledOnce();
});
