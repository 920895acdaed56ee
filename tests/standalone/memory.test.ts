import { setFlagsFromString } from "node:v8";
import { runInNewContext } from "node:vm";
import { describe, expect, test, vi } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { createRateLimiter, FixedWindow, MemoryStorage, TokenBucket } from "../../src/standalone/index.ts";
import { createBackend } from "../../src/standalone/createBackend.ts";
import { parseConfig } from "../../src/standalone/options.ts";
import { HashTable } from "../../src/standalone/storage/hashTable.ts";
import { MemoryStorageSubclass } from "../support/adapters.ts";
import { countAllowed, createArray, runSequentially } from "../support/collections.ts";
import { advanceTime, useFrozenClock } from "../support/fakeTimers.ts";
import { matchErrorCode } from "../support/matchers.ts";
import { createManualClock, DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS } from "../support/time.ts";

useFrozenClock({ toFake: ["Date", "performance", "setTimeout"] });

const createLimiter = (storage, config = {}) =>
  createRateLimiter({ defaultConfig: { limit: 2, window: "1m", ...config }, storage });
const checkKeys = ({ check }, prefix, count, cost = 1) =>
  runSequentially(count, (index) => check({ key: `${prefix}${index}` }, { cost }));
const storageFullError = matchErrorCode("RATE_STORAGE_ERROR", /maxSize/);

describe.for([MemoryStorage, MemoryStorageSubclass])("a full $name", (Storage) => {
  test("evicts an expired key before an older one that is live", async () => {
    const storage = new Storage({ maxSize: 2 });
    const [longLimiter, shortLimiter] = [createLimiter(storage), createLimiter(storage, { window: "1s" })];
    await longLimiter.check({ key: "live" });
    await shortLimiter.check({ key: "expired" }, { cost: 2 });
    advanceTime(SECOND_MS);
    await longLimiter.check({ key: "new" });
    expect(await longLimiter.check({ key: "live" })).toMatchObject({ remaining: 0 });
  });

  test.for(ALGORITHM_NAMES)("with %s evicts the keys of a flood, not those with higher usage", async (algorithm) => {
    const storage = new Storage({ maxSize: 1500 });
    const limiter = createLimiter(storage, { limit: 5, algorithm });
    await checkKeys(limiter, "active", 600, 2);
    await checkKeys(limiter, "exhausted", 600, 5);
    await checkKeys(limiter, "flood", 900);
    expect(storage.size).toBeLessThanOrEqual(1500);
    expect(countAllowed(await checkKeys(limiter, "active", 600, 4))).toBe(0);
    expect(countAllowed(await checkKeys(limiter, "exhausted", 600))).toBe(0);
  });

  test.for([
    ["the window ends", {}, MINUTE_MS],
    ["a token is refilled", { algorithm: "token-bucket" }, 30 * SECOND_MS],
    ["the lock ends, although its history remains", { lockout: "1h" }, HOUR_MS],
  ])("rejects a new key while every key is out of quota, until %s", async ([, config, waitMs]) => {
    const limiter = createLimiter(new Storage({ maxSize: 2 }), config);
    await checkKeys(limiter, "exhausted", 2, 2);
    advanceTime(waitMs - 1);
    await expect(limiter.check({ key: "new" })).rejects.toEqual(storageFullError);
    advanceTime(1);
    expect(await limiter.check({ key: "new" })).toMatchObject({ allowed: true });
  });

  test("evicts a key whose last unit was refunded", async () => {
    const backend = createBackend(
      { base: parseConfig("config", { limit: 2, window: "1m" }) },
      new Storage({ maxSize: 1 }),
    );
    await backend.check({ context: { key: "a" }, cost: 1 });
    await (await backend.check({ context: { key: "a" }, cost: 1, refundable: true })).refund();
    expect(await backend.check({ context: { key: "new" }, cost: 1 })).toMatchObject({ allowed: true });
  });

  test("refunds nothing from a key's new counter after the charged one was evicted", async () => {
    const backend = createBackend(
      { base: parseConfig("config", { limit: 5, window: "1m" }) },
      new Storage({ maxSize: 1 }),
    );
    const { refund } = await backend.check({ context: { key: "a" }, cost: 1, refundable: true });
    await backend.check({ context: { key: "b" }, cost: 1 });
    await backend.check({ context: { key: "a" }, cost: 2 });
    await refund();
    expect(await backend.check({ context: { key: "a" }, cost: 0 })).toMatchObject({ remaining: 3 });
  });

  test("evicts a key that exhausted a shadow limit", async () => {
    const limiter = createLimiter(new Storage({ maxSize: 1 }), { shadow: true });
    expect(countAllowed(await checkKeys(limiter, "key", 3, 2))).toBe(3);
  });
});

describe("MemoryStorage", () => {
  test("keeps a key that was refused with quota remaining while that cost exceeds it", async () => {
    const { check } = createLimiter(new MemoryStorage({ maxSize: 1 }), { limit: 10 });
    await runSequentially(2, () => check({ key: "large" }, { cost: 8 }));
    await expect(check({ key: "new" })).rejects.toEqual(storageFullError);
    advanceTime(MINUTE_MS);
    await check({ key: "large" });
    expect(await check({ key: "new" })).toMatchObject({ allowed: true });
  });

  test("ranks a key's usage against its own tenant's limit", async () => {
    const { check, getState } = createRateLimiter({
      defaultConfig: { limit: 4, window: "1m" },
      tenantMultipliers: { large: 100 },
      storage: new MemoryStorage({ maxSize: 2 }),
    });
    await check({ key: "a" }, { cost: 3 });
    await check({ key: "a", tenantId: "large" }, { cost: 10 });
    await check({ key: "new" });
    expect([await getState("a"), await getState({ key: "a", tenantId: "large" })]).toMatchObject([{ key: "a" }, null]);
  });

  test("evicts no key of one limit during a flood on another", async () => {
    const storage = new MemoryStorage({ maxSize: 10 });
    const loginLimiter = createLimiter(storage, { id: "login", limit: 100 });
    await loginLimiter.check({ key: "user1" });
    await checkKeys(createLimiter(storage, { id: "api" }), "flood", 100);
    expect(await loginLimiter.check({ key: "user1" })).toMatchObject({ remaining: 98 });
  });

  test("clear deletes a limiter's counters", async () => {
    const storage = new MemoryStorage();
    const { check } = createLimiter(storage);
    await check({ key: "a" }, { cost: 2 });
    await storage.clear();
    expect(await check({ key: "a" })).toMatchObject({ remaining: 1 });
  });

  test.for([MemoryStorage, MemoryStorageSubclass])(
    "$name does not retain the string that a key was sliced from",
    async (Storage) => {
      setFlagsFromString("--expose-gc");
      const collectGarbage = runInNewContext("gc");
      const getHeapBytes = () => (collectGarbage(), process.memoryUsage().heapUsed);
      const storage = new Storage();
      const { check } = createLimiter(storage);
      const initialBytes = getHeapBytes();
      for (let index = 0; index < 500; index++) {
        const header = `${index}`.padEnd(40_000, "x");
        await check({ key: header.slice(0, 32), tenantId: header.slice(0, 20) });
      }
      expect((getHeapBytes() - initialBytes) / storage.size).toBeLessThan(10_000);
    },
  );
});

describe("the expiry sweep", () => {
  const advanceToNextTimer = () => {
    const startTime = Date.now();
    vi.advanceTimersToNextTimer();
    return Date.now() - startTime;
  };

  test("has one timer, and none once the storage is empty", async () => {
    const storage = new MemoryStorage();
    const limiter = createLimiter(storage, { window: "1s" });
    expect(vi.getTimerCount()).toBe(0);
    await checkKeys(limiter, "key", 10);
    expect(vi.getTimerCount()).toBe(1);
    vi.advanceTimersByTime(5000);
    expect([storage.size, vi.getTimerCount()]).toEqual([0, 0]);
  });

  test("does not keep the process alive", async () => {
    const setTimeoutSpy = vi.spyOn(globalThis, "setTimeout");
    await createLimiter().check({ key: "a" });
    expect(setTimeoutSpy.mock.results.map(({ value }) => value.hasRef())).toEqual([false]);
    setTimeoutSpy.mockRestore();
  });

  test.for([
    [5000, 5000],
    [1000, 5000],
    [100, 50_000],
    [16, 300_000],
    [0, 300_000],
  ])("with a qps of %d runs every %d ms", async ([qps, intervalMs]) => {
    await createLimiter(new MemoryStorage({ qps }), { window: "1h" }).check({ key: "a" });
    expect(createArray(2, advanceToNextTimer)).toEqual([intervalMs, intervalMs]);
  });

  test("without qps follows the measured request rate", async () => {
    const { check } = createLimiter(undefined, { window: "1h" });
    await runSequentially(501, () => check({ key: "a" }));
    expect(createArray(3, advanceToNextTimer)).toEqual([5000, 50_000, 300_000]);
  });

  test("deletes a part of the keys in each turn of the event loop", async () => {
    const storage = new MemoryStorage();
    await checkKeys(createLimiter(storage, { window: "1s" }), "key", 3000);
    const sizes = createArray(3, () => (advanceToNextTimer(), storage.size));
    expect(sizes).toSatisfy(([first, second, third]) => first < 3000 && second < first && second > 0 && third === 0);
  });

  test("expires a key by its limiter's clock, and keeps it while that clock is invalid", async () => {
    const clock = createManualClock();
    const { check } = createRateLimiter({ defaultConfig: { limit: 1, window: "1m" }, clock });
    await check({ key: "a" });
    const { time } = clock;
    for (clock.time of [NaN, time]) vi.advanceTimersByTime(HOUR_MS);
    expect(await check({ key: "a" })).toMatchObject({ allowed: false });
  });
});

describe("after the system clock steps back an hour", () => {
  test.for(ALGORITHM_NAMES)("%s restores quota by elapsed time, neither earlier nor later", async (algorithm) => {
    const { check } = createLimiter(undefined, { limit: 1, window: "1s", algorithm });
    await check({ key: "a" });
    vi.advanceTimersByTime(300);
    advanceTime(-HOUR_MS);
    vi.advanceTimersByTime(699);
    expect(await check({ key: "a" })).toMatchObject({ allowed: false, retryAfter: 1, resetIn: 1 });
    vi.advanceTimersByTime(1);
    expect(await check({ key: "a" })).toMatchObject({ allowed: true });
  });

  test("FixedWindow and TokenBucket restore quota by elapsed time", () => {
    const window = new FixedWindow({ limit: 1, windowMs: 1000 });
    const bucket = new TokenBucket({ capacity: 1, refillRate: 1 / 1000 });
    const checkBoth = () => countAllowed([window.check("a"), bucket.consume()]);
    checkBoth();
    advanceTime(-HOUR_MS);
    expect(createArray(3, () => (vi.advanceTimersByTime(500), checkBoth()))).toEqual([0, 2, 0]);
  });

  test("resetAt and lockedUntil are on the system clock", async () => {
    const backend = createBackend({ base: parseConfig("config", { limit: 1, window: "1s", lockout: "1m" }) });
    await backend.check({ context: { key: "a" }, cost: 1 });
    advanceTime(-HOUR_MS);
    const [now, lockedUntil] = [Date.now(), Date.now() + MINUTE_MS];
    expect(backend.check({ context: { key: "a" }, cost: 1 })).toMatchObject({ now, resetAt: lockedUntil, lockedUntil });
  });

  test("a calendar window ends at midnight on the system clock", async () => {
    const storage = new MemoryStorage();
    const { check } = createLimiter(storage, { limit: 1, window: { every: "day" } });
    const checkBoth = async () => (await createLimiter(storage).check({ key: "a" }), check({ key: "a" }));
    await checkBoth();
    advanceTime(-HOUR_MS);
    expect(await checkBoth()).toMatchObject({ allowed: false, retryAfter: DAY_MS - (Date.now() % DAY_MS) });
  });

  test("getState returns null once the counter has expired", async () => {
    const { check, getState } = createLimiter(undefined, { window: "1s" });
    await check({ key: "a" });
    advanceTime(-HOUR_MS);
    vi.advanceTimersByTime(SECOND_MS);
    expect(await getState("a")).toBeNull();
  });
});

test("HashTable finds and scans exactly the live entries through growth, collisions and slot reuse", () => {
  const table = new HashTable();
  const getHash = (entry) => Math.imul(entry >> 2, 0x9e3779b1) >>> 2;
  const findSlot = (entry, previousSlot = 0) => {
    const slot = table.findSlot(getHash(entry), previousSlot);
    return slot === 0 || table.get(slot) === entry ? slot : findSlot(entry, slot);
  };
  const entries = createArray(6000, (index) => index);
  for (const entry of entries.slice(0, 3000)) table.add(getHash(entry), entry);
  for (const entry of entries.slice(0, 3000)) if (entry % 3 === 0) table.delete(findSlot(entry));
  for (const entry of entries.slice(3000)) table.add(getHash(entry), entry);

  const expected = entries.filter((entry) => entry >= 3000 || entry % 3 > 0);
  const { slots } = table.scan(123, Infinity);
  expect(entries.filter((entry) => findSlot(entry) !== 0)).toEqual(expected);
  expect(slots.map((slot) => table.get(slot)).toSorted((a, b) => a - b)).toEqual(expected);
  expect([table.size, Math.max(...slots)]).toEqual([expected.length, expected.length]);
});
