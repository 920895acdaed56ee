// The default call, with no `shards` option, under concurrent load on the simulator.
import { describe, expect, test } from "vitest";
import { createReferenceCounter } from "../support/reference.ts";
import { Backend, EPOCH } from "../support/simulator/backend.ts";
import { countFailures, runLoad } from "../support/simulator/load.ts";
import { createSeededRandom } from "../support/simulator/random.ts";
import { LIMIT_VARIANTS } from "../support/simulator/variants.ts";

const CHECK = "rateLimits:checkRateLimit";
const SETTLE = "rateLimits:settle";
const BURST_RATE = 500_000;

const runChecks = (backend, limit, rate, count, onOutcome) =>
  runLoad(backend, () => [CHECK, limit], { rate, count, onOutcome });
const countAllowed = (outcomes) => outcomes.filter(({ value }) => value?.allowed).length;
const getRemaining = async (backend, limit) => (await backend.call("rateLimits:peek", limit)).value.remaining;
const getShardCount = (backend) => backend.store.docs.values().find(({ kind }) => kind).width ?? 1;

describe.for(LIMIT_VARIANTS)("%j", { timeout: 120_000 }, (variant) => {
  // A bucket that refills one token in 400 days counts like a window.
  const createLimit = (capacity) => ({
    ...variant,
    key: "hot",
    window: "400d",
    ...(variant.algorithm === "token-bucket" ? { limit: 1, capacity } : { limit: capacity }),
  });
  const largeLimit = createLimit(2e6);

  test("a call on a cold key reads one document and writes one, and a refusal writes none", async () => {
    const backend = new Backend();
    const usages = [];
    for (let index = 0; index < 3; index++, backend.now += 1000) {
      usages.push((await backend.call(CHECK, createLimit(2))).usage);
    }
    expect(usages.slice(1)).toMatchObject([
      { calls: 1, ranges: 1, docsRead: 1, docsWritten: 1 },
      { calls: 1, ranges: 1, docsRead: 1, docsWritten: 0 },
    ]);
  });

  test("under steady load no call fails, most read two documents, and the shard count follows the rate", async () => {
    const backend = new Backend({ concurrency: 16 });
    const shardCounts = [];
    for (const rate of [30, 300, 30, 1]) {
      const outcomes = await runChecks(backend, largeLimit, rate, Math.max(30, rate * 4));
      expect(countFailures(outcomes)).toBe(0);
      expect(outcomes.filter(({ usage }) => usage.docsRead <= 2).length).toBeGreaterThan(outcomes.length / 2);
      shardCounts.push(getShardCount(backend));
    }
    expect(Math.max(shardCounts[0], shardCounts[2])).toBeLessThan(shardCounts[1]);
    expect(shardCounts[3]).toBe(1);
  });

  test("an approximate remaining is within what the key consumes in half a second", async () => {
    const outcomes = await runChecks(new Backend(), createLimit(1500), 300, 1200);
    const errors = outcomes.map(({ value }, index) => Math.abs(value.remaining - (1499 - index)));
    expect(Math.max(...errors)).toBeLessThanOrEqual(150);
  });

  test.for([
    ["cold", 256, 5],
    ["cold", 16, 80],
    ["warm", 256, 5],
  ])("a burst of 500 on a %s key at concurrency %d fails at most %d", async ([state, concurrency, maxFailures]) => {
    const backend = new Backend({ concurrency });
    if (state === "warm") await runChecks(backend, largeLimit, 25, 100);
    expect(countFailures(await runChecks(backend, largeLimit, BURST_RATE, 500))).toBeLessThanOrEqual(maxFailures);
  });

  test("a burst of 200 at a limit of 100 allows 100, and a later refusal reads one document", async () => {
    const backend = new Backend();
    const outcomes = await runChecks(backend, createLimit(100), BURST_RATE, 200);
    expect(countAllowed(outcomes)).toBe(100);
    expect(countFailures(outcomes)).toBeLessThanOrEqual(4);
    backend.now += 10_000;
    await backend.call(CHECK, createLimit(100));
    expect((await backend.call(CHECK, createLimit(100))).usage).toMatchObject({ docsRead: 1, docsWritten: 0 });
  });

  test("reset commits on a hot key", async () => {
    const backend = new Backend();
    let reset;
    backend.submit(EPOCH + 700, "rateLimits:reset", largeLimit, (outcome) => (reset = outcome));
    await runChecks(backend, largeLimit, 400, 400);
    expect(reset).toMatchObject({ value: null });
  });

  test("concurrent holds and repeated settles all commit, and record exactly their true costs", async () => {
    const backend = new Backend({ skewMs: 30 });
    const random = createSeededRandom(1);
    const settles = [];
    let expectedUsage = 0;
    const createHold = () => [CHECK, { ...largeLimit, cost: 1 + Math.floor(random() * 600), hold: true }];
    const settleTwice = ({ value: { holdId } }) => {
      const cost = Math.floor(random() * 700);
      expectedUsage += cost;
      for (const delayMs of [random() * 900, random() * 900]) {
        backend.submit(backend.now + delayMs, SETTLE, { holdId, cost }, (outcome) => settles.push(outcome));
      }
    };
    await runLoad(backend, createHold, { rate: 80, count: 400, onOutcome: settleTwice });
    expect(settles.filter(({ value }) => value?.settled)).toHaveLength(400);
    expect(await getRemaining(backend, largeLimit)).toBe(2e6 - expectedUsage);
  });

  test("100 holds that are refunded together on an exhausted key all commit", async () => {
    const backend = new Backend();
    const limit = createLimit(100);
    const holdIds = (await runChecks(backend, { ...limit, hold: true }, 2, 100)).map(({ value }) => value.holdId);
    backend.now += 30_000;
    const createRefund = () => [SETTLE, { holdId: holdIds.pop(), cost: 0 }];
    expect(countFailures(await runLoad(backend, createRefund, { rate: BURST_RATE, count: 100 }))).toBe(0);
    expect(await getRemaining(backend, limit)).toBe(100);
  });

  test("recordUsage past the limit commits on a hot key", async () => {
    const backend = new Backend();
    const createCall = () => ["metering:recordUsage", { ...createLimit(100), cost: 5 }];
    expect(countFailures(await runLoad(backend, createCall, { rate: 200, count: 600 }))).toBeLessThanOrEqual(1);
  });

  test("a refused request is allowed after retryAfter", async () => {
    let refusalCount = 0;
    for (let seed = 1; seed <= 6; seed++) {
      const backend = new Backend({ seed });
      const limit = { ...variant, key: "hot", limit: 200, window: 4000, cost: 1 + (seed % 3) };
      await runChecks(backend, limit, 250, 300 + seed);
      const { value, startedAt } = await backend.call(CHECK, { ...limit, cost: 10 * seed });
      if (value.allowed) continue;
      refusalCount++;
      backend.now = startedAt + value.retryAfter;
      expect((await backend.call(CHECK, { ...limit, cost: 10 * seed })).value).toMatchObject({ allowed: true });
    }
    expect(refusalCount).toBeGreaterThan(2);
  });
});

test.for([
  [{ concurrency: 16 }, 100, 1000],
  [{ baseMs: 40, concurrency: 16 }, 30, 300],
])(
  "with %j, no call fails when the rate jumps from %d to %d a second",
  { timeout: 120_000 },
  async ([options, ...rates]) => {
    const backend = new Backend(options);
    const limit = { key: "hot", limit: 1e8, window: "1h" };
    await runChecks(backend, limit, rates[0], 200);
    expect(countFailures(await runChecks(backend, limit, rates[1], rates[1]))).toBe(0);
  },
);

test("under 1% of calls fail at 20 a second if each transaction takes 120 ms", { timeout: 120_000 }, async () => {
  const outcomes = await runChecks(new Backend({ baseMs: 120 }), { key: "hot", limit: 1e8, window: "1h" }, 20, 1000);
  expect(countFailures(outcomes)).toBeLessThan(10);
});

test.for(["token-bucket", "sliding-window"])(
  "few holds fail on an overloaded %s whose holds are partly refunded",
  { timeout: 120_000 },
  async (algorithm) => {
    const backend = new Backend();
    const limit = { key: "hot", limit: 20_000, window: "10s", algorithm, cost: 100, hold: true };
    const settleHold = ({ value }) =>
      value?.holdId && backend.submit(backend.now + 1000, SETTLE, { holdId: value.holdId, cost: 60 }, () => {});
    const outcomes = await runChecks(backend, limit, 50, 1200, settleHold);
    expect(countAllowed(outcomes)).toBeLessThan(1150);
    expect(countFailures(outcomes)).toBeLessThan(24);
  },
);

describe.for([
  ["token-bucket", 0.98],
  ["sliding-window", 0.96],
])("an overloaded %s of 100 a second", { timeout: 120_000 }, ([algorithm, minRatio]) => {
  const limit = { key: "hot", limit: 100, window: 1000, algorithm };

  test(`allows ${minRatio} of what an exact counter does, and fails under 1% of calls`, async () => {
    const outcomes = await runChecks(new Backend(), limit, 200, 4000);
    const reference = createReferenceCounter(limit);
    const arrivalTimes = outcomes.map(({ arrivedAt }) => Math.floor(arrivedAt)).toSorted((a, b) => a - b);
    const expectedCount = arrivalTimes.filter((time) => reference.check(time).allowed).length;
    expect(countAllowed(outcomes) / expectedCount).toBeGreaterThan(minRatio);
    expect(countFailures(outcomes)).toBeLessThan(40);
  });

  test("allows a request after the retryAfter of an approximate refusal", async () => {
    const backend = new Backend();
    const outcomes = await runChecks(backend, limit, 200, 1000);
    const refusals = outcomes.filter(({ value }) => value?.approximate && !value.allowed).slice(0, 30);
    expect(refusals).toHaveLength(30);
    for (const { position, startedAt, value } of refusals) {
      // The documents that the refusal read, with no other traffic.
      const idleBackend = new Backend();
      for (const { id, after } of backend.store.log.slice(0, Math.floor(position))) idleBackend.store.write(id, after);
      idleBackend.store.nextId = backend.store.nextId;
      idleBackend.now = startedAt + value.retryAfter;
      expect((await idleBackend.call(CHECK, limit)).value).toMatchObject({ allowed: true });
    }
  });
});
