// Times `createRateLimiter` and the synchronous classes against rate-limiter-flexible and a minimal limiter.
// Each kind of subject has its own loop, so that V8 does not share their type feedback.
import { execFileSync } from "node:child_process";
import { do_not_optimize as retain } from "mitata";
import { RateLimiterMemory } from "rate-limiter-flexible";
import {
  createRateLimiter,
  FixedWindow,
  SlidingWindow,
  TokenBucket,
  type RateLimitAlgorithm,
} from "../../src/standalone/index.ts";
import { HOUR_MS } from "../../tests/support/time.ts";

const ROUND_COUNT = 12;
const SAMPLES_PER_ROUND = 101;
const CALLS_PER_SAMPLE = 1000;
/** A limit that no subject reaches. */
const HIGH_LIMIT = 1e9;

type KeySource = () => string;

const createShortKey = (index: number): string => `user:${index}`;
const createUuidKey = (index: number): string => `3f2a9c1e-77aa-4bcd-9e10-5c0de${1e6 + index}`;

/** Returns keys in a seeded random order. `getKey` is called for each, so it can build a fresh string. */
function createRandomKeys(keyCount: number, getKey: (index: number) => string): KeySource {
  let state = 1;
  return () => getKey(((state = (Math.imul(state, 1_664_525) + 1_013_904_223) | 0) >>> 8) % keyCount);
}

function createPrebuiltKeys(keyCount: number, order: "random" | "cyclic" = "random"): KeySource {
  const keys = Array.from({ length: keyCount }, (_, index) => createShortKey(index));
  if (order === "random") return createRandomKeys(keyCount, (index) => keys[index]!);
  // Counters are read in the order of their creation, which the CPU can prefetch for a Map.
  let index = 0;
  return () => keys[index++ % keyCount]!;
}

const WORKLOADS: Record<string, () => KeySource> = {
  "1 key": () => createPrebuiltKeys(1),
  "60,000 keys": () => createPrebuiltKeys(60_000),
  "60,000 keys in a cycle": () => createPrebuiltKeys(60_000, "cyclic"),
  "60,000 fresh keys": () => createRandomKeys(60_000, createShortKey),
  "250,000 fresh UUIDs": () => createRandomKeys(250_000, createUuidKey),
};

function createPeerSubject(getKey: KeySource, points = HIGH_LIMIT) {
  const limiter = new RateLimiterMemory({ points, duration: 3600 });
  return async () => {
    for (let index = 0; index < CALLS_PER_SAMPLE; index++) {
      try {
        retain(await limiter.consume(getKey()));
      } catch (refusal) {
        retain(refusal);
      }
    }
  };
}

/** One algorithm on a Map, with the same key validation and result, but no size limit, expiry sweep or options. */
function createMinimalSubject(getKey: KeySource, limit = HIGH_LIMIT) {
  const counters = new Map<string, { used: number; endsAt: number }>();
  async function check({ key }: { key: string }) {
    if (typeof key !== "string" || key === "" || !key.isWellFormed()) throw new Error("invalid key");
    const now = Date.now();
    let counter = counters.get(key);
    if (!counter || counter.endsAt <= now) counters.set(key, (counter = { used: 0, endsAt: now + HOUR_MS }));
    const allowed = counter.used < limit;
    if (allowed) counter.used++;
    return { allowed, remaining: limit - counter.used, limit, resetIn: counter.endsAt - now };
  }
  return async () => {
    for (let index = 0; index < CALLS_PER_SAMPLE; index++) retain(await check({ key: getKey() }));
  };
}

function createLimiterSubject(getKey: KeySource, limit = HIGH_LIMIT, algorithm?: RateLimitAlgorithm) {
  // A slow refill keeps a bucket from expiring between two checks of its key.
  const amounts = algorithm === "token-bucket" ? { limit: 10, capacity: limit } : { limit };
  const { check } = createRateLimiter({ defaultConfig: { ...amounts, window: HOUR_MS, algorithm } });
  return async () => {
    for (let index = 0; index < CALLS_PER_SAMPLE; index++) retain(await check({ key: getKey() }));
  };
}

/** Only the last of the rules matches. */
function createRulesSubject(ruleCount: number) {
  const rules = Array.from({ length: ruleCount }, (_, index) => ({
    limit: HIGH_LIMIT,
    conditions: [{ field: "metadata.plan", operator: "eq" as const, value: `plan${ruleCount - 1 - index}` }],
  }));
  const defaultConfig = { limit: 1, window: HOUR_MS };
  const { check } = createRateLimiter({ defaultConfig, rules, tenantMultipliers: { acme: 0.5 } });
  return async () => {
    for (let index = 0; index < CALLS_PER_SAMPLE; index++) {
      retain(await check({ key: "user:0", tenantId: "acme", metadata: { plan: "plan0" } }));
    }
  };
}

function createFixedWindowSubject(getKey: KeySource) {
  const window = new FixedWindow({ limit: HIGH_LIMIT, windowMs: HOUR_MS });
  return () => {
    for (let index = 0; index < CALLS_PER_SAMPLE; index++) retain(window.check(getKey()));
  };
}

/** Makes one hit per ms of a manual clock, so that each check adds a hit and expires one. */
function createSlidingWindowSubject(hitCount: number) {
  let now = Date.now();
  const window = new SlidingWindow({ limit: hitCount, windowMs: hitCount, clock: { now: () => now } });
  return () => {
    for (let index = 0; index < CALLS_PER_SAMPLE; index++, now++) retain(window.check("key"));
  };
}

function createTokenBucketSubject() {
  const bucket = new TokenBucket({ capacity: HIGH_LIMIT, refillRate: 1 });
  return () => {
    for (let index = 0; index < CALLS_PER_SAMPLE; index++) retain(bucket.consume());
  };
}

type Subjects = Record<string, () => unknown>;

const tables = new Map<string, () => Subjects>();
for (const [workload, createKeys] of Object.entries(WORKLOADS)) {
  tables.set(`Allowed, ${workload}`, () => ({
    "rate-limiter-flexible": createPeerSubject(createKeys()),
    "minimal limiter": createMinimalSubject(createKeys()),
    "limiter.check": createLimiterSubject(createKeys()),
    "FixedWindow.check": createFixedWindowSubject(createKeys()),
  }));
  tables.set(`Allowed, ${workload}, other algorithms`, () => ({
    "rate-limiter-flexible": createPeerSubject(createKeys()),
    "sliding-window": createLimiterSubject(createKeys(), HIGH_LIMIT, "sliding-window"),
    "token-bucket": createLimiterSubject(createKeys(), HIGH_LIMIT, "token-bucket"),
  }));
}
tables.set("Refused, 1 key", () => ({
  "rate-limiter-flexible": createPeerSubject(createPrebuiltKeys(1), 1),
  "minimal limiter": createMinimalSubject(createPrebuiltKeys(1), 1),
  "limiter.check": createLimiterSubject(createPrebuiltKeys(1), 1),
}));
tables.set("Rules, 1 key", () => ({
  "limiter.check": createLimiterSubject(createPrebuiltKeys(1)),
  "with a tenant and 10 rules": createRulesSubject(10),
  "with a tenant and 100 rules": createRulesSubject(100),
}));
tables.set("Other classes, 1 key", () => ({
  "TokenBucket.consume": createTokenBucketSubject(),
  "SlidingWindow.check, 10 live hits": createSlidingWindowSubject(10),
  "SlidingWindow.check, 100,000 live hits": createSlidingWindowSubject(100_000),
}));

/** Prints the median ns per call of each subject's best round. The subjects alternate, so other load affects all. */
async function compareSubjects(subjects: Subjects): Promise<void> {
  // A million calls create nearly every counter, so that the rounds time existing ones.
  for (const runSample of Object.values(subjects)) for (let index = 0; index < 1000; index++) await runSample();
  const bestNs = new Map<string, number>();
  for (let round = 0; round < ROUND_COUNT; round++) {
    for (const [name, runSample] of Object.entries(subjects)) {
      const sampleNs = new Float64Array(SAMPLES_PER_ROUND);
      for (let index = 0; index < SAMPLES_PER_ROUND; index++) {
        const startTime = performance.now();
        await runSample();
        sampleNs[index] = ((performance.now() - startTime) * 1e6) / CALLS_PER_SAMPLE;
      }
      bestNs.set(name, Math.min(bestNs.get(name) ?? Infinity, sampleNs.toSorted()[SAMPLES_PER_ROUND >> 1]!));
    }
  }
  const [baselineNs] = bestNs.values();
  for (const [name, ns] of bestNs) {
    console.log(`  ${name.padEnd(46)}${ns.toFixed(0).padStart(7)} ns${(baselineNs! / ns).toFixed(2).padStart(8)}x`);
  }
}

// Each table runs in its own process, because the peer's timers retain the keys of earlier tables.
const [requestedTitle] = process.argv.slice(2);
if (requestedTitle !== undefined) await compareSubjects(tables.get(requestedTitle)!());
else {
  for (const title of tables.keys()) {
    console.log(`\n${title}`);
    execFileSync(process.execPath, [import.meta.filename, title], { stdio: "inherit" });
  }
}
