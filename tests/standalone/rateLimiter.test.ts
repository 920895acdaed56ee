// What `createRateLimiter` adds to the behaviour that tests/contract covers for every host.
import { convexTest } from "convex-test";
import * as fc from "fast-check";
import { describe, expect, test, vi } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import {
  createRateLimitChecker,
  createRateLimiter,
  errorCodeRegistry,
  getRateLimitResult,
  MemoryStorage,
  RateLimiterError,
  RateLimiterOptionsSchema,
  registerRateLimiterErrorCodes,
} from "../../src/standalone/index.ts";
import { toRateLimitResult } from "../../src/standalone/backend.ts";
import { createBackend } from "../../src/standalone/createBackend.ts";
import { parseConfig } from "../../src/standalone/options.ts";
import { createJsonAdapter } from "../support/adapters.ts";
import { countAllowed, createArray, runSequentially } from "../support/collections.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { createManualClock, START_TIME } from "../support/time.ts";

const defaultConfig = { limit: 1, window: 60_000 };
const createLimiter = (options = {}) => createRateLimiter({ defaultConfig, clock: createManualClock(), ...options });
const createConditions = (field, value) => [{ field, operator: "eq", value }];
const createLoggerSpy = () => ({ debug: vi.fn(), warn: vi.fn(), error: vi.fn() });
const matchConfigError = (messagePattern) => matchErrorCode("RATE_INVALID_CONFIG", messagePattern);

describe.for([
  ["memory", () => new MemoryStorage()],
  ["an adapter", createJsonAdapter],
])("with %s", ([, createStorage]) => {
  test("reset with a key deletes the counters of every rule and no tenant, and with a context only its own", async () => {
    const conditions = createConditions("path", "/x");
    const limiter = createLimiter({ rules: [{ conditions }, { conditions, shadow: true }], storage: createStorage() });
    const contexts = [{ key: "a" }, { key: "a", path: "/x" }, { key: "a", tenantId: "t" }];
    const checkContexts = async () => {
      const results = await Promise.all(contexts.map((context) => limiter.check(context)));
      return results.map(({ allowed, wouldRefuse }) => allowed && !wouldRefuse);
    };
    await checkContexts();
    await limiter.reset("a");
    expect(await checkContexts()).toEqual([true, true, false]);
    await limiter.reset(contexts[1]);
    expect(await checkContexts()).toEqual([false, true, false]);
  });

  test("getState returns a copy of the counter until it expires", async () => {
    const clock = createManualClock();
    const limiter = createLimiter({ storage: createStorage(), clock, tenantMultipliers: { t: 3 } });
    const context = { key: "a", tenantId: "t" };
    await limiter.check(context);
    expect(await limiter.getState("a")).toBeNull();
    (await limiter.getState(context)).state.used = 0;
    expect(await limiter.getState(context)).toEqual({
      key: "a",
      algorithm: "fixed-window",
      state: { at: START_TIME, used: 1, endsAt: START_TIME + 60_000 },
      config: { limit: 3, window: 60_000 },
      updatedAt: START_TIME,
    });
    clock.time += 60_000;
    expect(await limiter.getState(context)).toBeNull();
  });

  test("getRateLimitResult counts across calls that share a storage", async () => {
    const storage = createStorage();
    const results = await Promise.all(createArray(3, () => getRateLimitResult({ key: "a" }, storage, defaultConfig)));
    expect(countAllowed(results)).toBe(1);
  });

  test("createRateLimiter rejects a tenant's anchor, which only Convex stores", () => {
    const window = { every: "month", anchor: "tenant" };
    for (const options of [{ defaultConfig: { limit: 1, window } }, { rules: [{ window }] }]) {
      expect(() => createLimiter({ ...options, storage: createStorage() })).toThrow(matchConfigError(/ConvexStorage/));
    }
  });
});

describe("createBackend", () => {
  const createMemoryBackend = (config, clock) => createBackend({ base: parseConfig("config", config), clock });

  test.for([
    ...ALGORITHM_NAMES.map((algorithm) => ({ algorithm })),
    { algorithm: "token-bucket", capacity: 7, refill: "interval" },
    { algorithm: "token-bucket", maxWait: 50 },
    { window: { every: "hour" } },
    { lockout: 150 },
    { shadow: true },
  ])("checkSync returns the same results as check under %j", async (options) => {
    const step = fc.tuple(fc.integer({ min: -20, max: 60 }), fc.constantFrom(0, 1, 1, 1, 2, 9));
    const property = fc.property(fc.array(step, { minLength: 30, maxLength: 60 }), (steps) => {
      const clock = createManualClock();
      const [actual, expected] = createArray(2, () =>
        createMemoryBackend({ limit: 3, window: 100, ...options }, clock),
      );
      const context = { key: "a" };
      for (const [elapsedMs, cost] of steps) {
        clock.time += elapsedMs;
        expect(actual.checkSync(context, cost)).toStrictEqual(toRateLimitResult(expected.check({ context, cost })));
      }
    });
    await fc.assert(property, { seed: 1, numRuns: 20 });
  });

  test.for([
    [{ algorithm: "token-bucket" }, START_TIME + 30_000],
    [{ algorithm: "token-bucket", lockout: "45s" }, START_TIME + 45_000],
    [{ algorithm: "fixed-window" }, undefined],
  ])("under %j the request that consumes the last unit has a nextUnitAt of %s", ([options, expected]) => {
    const backend = createMemoryBackend({ limit: 2, window: "1m", ...options }, createManualClock());
    const decisions = createArray(2, () => backend.check({ context: { key: "a" }, cost: 1 }));
    expect(decisions.map(({ nextUnitAt }) => nextUnitAt)).toEqual([undefined, expected]);
  });

  test("applies each of more per-request limits than it caches to one counter", () => {
    const backend = createMemoryBackend(defaultConfig, createManualClock());
    const decisions = createArray(1500, (index) => backend.check({ context: { key: "a" }, cost: 1, limit: index + 3 }));
    expect(new Set(decisions.map(({ remaining }) => remaining))).toEqual(new Set([2]));
  });
});

describe("check", () => {
  test("returns the metadata of its context", async () => {
    const metadata = { plan: "pro" };
    const result = await createLimiter().check({ key: "a", metadata });
    expect(result).toStrictEqual({ allowed: true, remaining: 0, limit: 1, resetIn: 60_000, metadata });
  });

  test("stores no counter for a bypassed or blocked request", async () => {
    const storage = new MemoryStorage();
    const rules = [
      { conditions: createConditions("userId", "admin"), bypass: true },
      { conditions: createConditions("userId", "banned"), block: true },
    ];
    const { check } = createLimiter({ rules, storage });
    expect(await check({ key: "a", userId: "admin" })).toMatchObject({ bypassed: true });
    expect(await check({ key: "a", userId: "banned" })).toMatchObject({ reason: "blocked" });
    expect(storage.size).toBe(0);
  });

  test("logs a shadow rule whose counter cannot be stored, and keeps the decision", async () => {
    const logger = createLoggerSpy();
    const { check } = createLimiter({ rules: [{ shadow: true }], storage: new MemoryStorage({ maxSize: 1 }), logger });
    expect(await runSequentially(2, () => check({ key: "a" }))).toMatchObject([{ allowed: true }, { allowed: false }]);
    expect(logger.warn).toHaveBeenCalledOnce();
  });

  test("with enableTenantLimits: false ignores multipliers, and counts tenants separately", async () => {
    const { check } = createLimiter({ enableTenantLimits: false, tenantMultipliers: { a: 10 } });
    const results = await Promise.all(["a", "b", "a"].map((tenantId) => check({ key: "key", tenantId })));
    expect(results.map(({ allowed }) => allowed)).toEqual([true, true, false]);
  });

  test("ignores a change to the rules after construction", async () => {
    const rules = [{ conditions: createConditions("key", "b"), bypass: true }];
    const { check } = createLimiter({ rules });
    rules[0].conditions[0].value = "a";
    expect(countAllowed(await runSequentially(2, () => check({ key: "a" })))).toBe(1);
  });

  test.for(["continuous", "interval"])(
    "with %s refill keeps delay within maxWait after the limit is lowered",
    async (refill) => {
      const [clock, storage] = [createManualClock(), new MemoryStorage()];
      const checkAtLimit = (limit, cost) => {
        const config = { limit, window: 100, capacity: 300, algorithm: "token-bucket", refill, maxWait: 250 };
        return createLimiter({ defaultConfig: config, clock, storage }).check({ key: "a" }, { cost });
      };
      await checkAtLimit(100, 300);
      clock.time += (await checkAtLimit(10, 150)).retryAfter - 1;
      expect(await checkAtLimit(10, 150)).toMatchObject({ allowed: false, retryAfter: 1 });
      clock.time += 1;
      expect((await checkAtLimit(10, 150)).delay).toBeLessThanOrEqual(250);
    },
  );

  test("adds from 0 to retryJitter ms to retryAfter", async () => {
    const randomValues = [0, 0.999999];
    const rng = { next: () => randomValues.shift() };
    const check = createRateLimitChecker({ defaultConfig, clock: createManualClock(), retryJitter: 500, rng });
    const results = await runSequentially(3, () => check({ key: "a" }));
    expect(results.map(({ retryAfter }) => retryAfter)).toEqual([undefined, 60_000, 60_500]);
  });

  test("uses the clock of its MemoryStorage if the limiter has none", async () => {
    const clock = createManualClock();
    const { check } = createRateLimiter({ defaultConfig, storage: new MemoryStorage({ clock }) });
    await check({ key: "a" });
    clock.time += 60_000;
    expect(await check({ key: "a" })).toMatchObject({ allowed: true });
  });
});

describe("bus and logger", () => {
  test("the bus receives refusals and resets, and the logger receives refusals without the key", async () => {
    const [bus, logger] = [{ emit: vi.fn() }, createLoggerSpy()];
    const limiter = createLimiter({ bus, logger, keyPrefix: "api" });
    await runSequentially(2, () => limiter.check({ key: "user1", tenantId: "t" }));
    await limiter.reset("user1");
    expect(bus.emit.mock.calls).toEqual([
      ["rate:limit:exceeded", { key: "user1", tenantId: "t", remaining: 0, resetIn: 60_000 }],
      ["rate:limit:reset", { key: "user1" }],
    ]);
    expect(logger.debug.mock.calls).toEqual([
      [{ keyPrefix: "api", tenantId: "t", reason: "limit" }, "rate limit exceeded"],
    ]);
  });

  test.for([undefined, [{ shadow: true }]])(
    "the logger receives a storage failure once, with rules %j",
    async (rules) => {
      const logger = createLoggerSpy();
      const { check } = createLimiter({ rules, logger, storage: new MemoryStorage({ maxSize: 1 }) });
      await check({ key: "a" });
      await expect(check({ key: "b" })).rejects.toEqual(matchErrorCode("RATE_STORAGE_ERROR"));
      expect(logger.error).toHaveBeenCalledOnce();
    },
  );

  const throwError = () => {
    throw new Error("listener failed");
  };
  test.for([
    ["throws", throwError],
    ["rejects", async () => throwError()],
  ])("a listener that %s does not change a decision", async ([, listener]) => {
    const logger = { debug: listener, warn: listener, error: vi.fn(listener) };
    const limiter = createLimiter({ bus: { emit: listener }, logger });
    expect(await runSequentially(2, () => limiter.check({ key: "a" }))).toMatchObject([
      { allowed: true },
      { allowed: false },
    ]);
    await limiter.reset("a");
    await vi.waitFor(() => expect(logger.error).toHaveBeenCalledTimes(2));
  });
});

describe("errors", () => {
  test("check rejects invalid input with a coded error, and consumes nothing", async () => {
    const { check } = createLimiter();
    for (const cost of [NaN, -100, 1.5, Infinity, "1", null]) {
      await expect(check({ key: "a" }, { cost })).rejects.toEqual(matchConfigError(/^cost/));
    }
    await expect(check({})).rejects.toEqual(matchErrorCode("RATE_KEY_MISSING"));
    await expect(check({ key: "a", cost: 5 })).rejects.toEqual(matchConfigError(/no field "cost"/));
    await expect(check({ key: "secret".repeat(999) })).rejects.toEqual(matchConfigError(/^(?!.*secret)/));
    await expect(check({ key: "a" }, { signal: new AbortController() })).rejects.toEqual(matchConfigError(/^signal/));
    for (const context of ["a", undefined, null]) await expect(check(context)).rejects.toBeInstanceOf(RateLimiterError);
    expect(countAllowed(await runSequentially(2, () => check({ key: "a" })))).toBe(1);
  });

  test("check validates a field that a class defines as a getter", async () => {
    class Context {
      key = "a";
      get tenantId() {
        return this.key.length;
      }
    }
    await expect(createLimiter().check(new Context())).rejects.toEqual(matchConfigError(/^tenantId/));
  });

  test("reset and getState reject a missing key and an unknown option", async () => {
    const { reset, getState } = createLimiter();
    for (const method of [reset, getState]) {
      await expect(method(undefined)).rejects.toEqual(matchErrorCode("RATE_KEY_MISSING"));
      await expect(method("a", { tenantId: "b" })).rejects.toEqual(matchConfigError(/no field "tenantId"/));
    }
  });

  test("in a Convex function, createRateLimiter rejects memory, and its schema still validates options", async () => {
    const t = convexTest({ modules: { "./_generated/api.js": async () => ({}) } });
    await expect(t.action(async () => void createLimiter())).rejects.toThrow("cannot be memory in a Convex function");
    expect(await t.action(async () => RateLimiterOptionsSchema.safeParse({ defaultConfig }).success)).toBe(true);
  });

  test("getRateLimitResult rejects a missing storage", async () => {
    await expect(getRateLimitResult({ key: "a" }, undefined, defaultConfig)).rejects.toEqual(
      matchConfigError(/^storage/),
    );
  });

  test("registerRateLimiterErrorCodes adds every code to errorCodeRegistry or to the given registry", () => {
    const registry = new Map();
    registerRateLimiterErrorCodes();
    registerRateLimiterErrorCodes(registry);
    expect([...registry.keys()]).toEqual([
      "RATE_INVALID_CONFIG",
      "RATE_KEY_MISSING",
      "RATE_STORAGE_ERROR",
      "RATE_STATE_CORRUPT",
    ]);
    expect(errorCodeRegistry).toEqual(registry);
  });
});
