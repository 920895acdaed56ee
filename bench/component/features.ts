// Measures the cost of one call to each of the component's features, on a typical input and on a large one.
import type { Rule } from "../../src/core/rules/rule.ts";
import { createArray } from "../../tests/support/collections.ts";
import { Backend, type Outcome } from "../../tests/support/simulator/backend.ts";
import type { Call } from "../../tests/support/simulator/load.ts";
import { getMedian } from "./median.ts";

const CALL_COUNT = 201;

/** Sets up a backend, and returns a function that sets up and returns each measured call. */
type Feature = (backend: Backend) => Promise<() => Call | Promise<Call>>;

// The calls come back to back, which would shard the counter by default.
const limit = { key: "user:k57d2m9q4x8v1b6n3c0z5w7y2h", limit: 1e9, window: "1h", shards: 1 };
const namedLimit = {
  ...limit,
  name: "api",
  tenantId: "acme",
  context: { path: "/v1/chat/stream", metadata: { plan: "none" } },
};
const createCheck = (overrides: object): Call => ["rateLimits:checkRateLimit", { ...limit, ...overrides }];

const measureAfter =
  (setup: Call[], measured: Call): Feature =>
  async (backend) => {
    for (const call of setup) await backend.call(...call);
    return () => measured;
  };
const measureCall = (measured: Call): Feature => measureAfter([], measured);

const createPlanRule = (i: number): Rule => ({
  limit: 100 + i,
  conditions: [{ field: "metadata.plan", operator: "eq", value: `plan${i}` }],
});
const createPathRule = (i: number): Rule => ({
  limit: 100 + i,
  conditions: [{ field: "path", operator: "matches", value: `^/v1/r${i}/\\d+` }],
});
const createSetRules = (rules: Rule[]): Call => ["admin:setRules", { name: "api", rules }];
const createBatch = (size: number): Call => [
  "rateLimits:checkRateLimits",
  { limits: createArray(size, (i) => ({ ...limit, key: `${limit.key}${i}` })) },
];

const measureSettle: Feature = async (backend) => async () => {
  const { value } = await backend.call(...createCheck({ cost: 100, hold: true }));
  return ["rateLimits:settle", { holdId: value.holdId, cost: 60 }];
};

const measureAfterEach =
  (before: Call, measured: Call): Feature =>
  async (backend) =>
  async () => {
    await backend.call(...before);
    return measured;
  };

const FEATURES: Record<string, Feature> = {
  "check, fixed window": measureCall(createCheck({})),
  "check, 2 KB key": measureCall(createCheck({ key: "k".repeat(2048) })),
  "check, token bucket": measureCall(createCheck({ algorithm: "token-bucket", maxWait: "1s" })),
  "check, sliding window, 10 hits": measureCall(createCheck({ algorithm: "sliding-window", window: 130 })),
  "check, sliding window, 120 hits": measureAfter(
    createArray(120, () => createCheck({ algorithm: "sliding-window", window: 1500 })),
    createCheck({ algorithm: "sliding-window", window: 1500 }),
  ),
  "check, month in a time zone": measureCall(createCheck({ window: { every: "month", timeZone: "Europe/Paris" } })),
  "check, refused by a lock": measureCall(createCheck({ limit: 1, lockout: "1h" })),
  "check, name and tenant": measureAfter(
    [["admin:setTenant", { tenantId: "acme", multiplier: 2.5 }]],
    createCheck(namedLimit),
  ),
  ...Object.fromEntries(
    [10, 100, 300].flatMap((count) => [
      [
        `check, ${count} stored rules`,
        measureAfter([createSetRules(createArray(count, createPlanRule))], createCheck(namedLimit)),
      ],
      [
        `check, ${count} rules in code`,
        measureCall(createCheck({ ...namedLimit, rules: createArray(count, createPlanRule) })),
      ],
      [
        `check, ${count} stored patterns`,
        measureAfter([createSetRules(createArray(count, createPathRule))], createCheck(namedLimit)),
      ],
    ]),
  ),
  "batch of 6": measureCall(createBatch(6)),
  "batch of 64": measureCall(createBatch(64)),
  hold: measureCall(createCheck({ hold: true })),
  settle: measureSettle,
  peek: measureAfter([createCheck({})], ["rateLimits:peek", limit]),
  "watch's query": measureAfter([createCheck(namedLimit)], ["live:snapshot", namedLimit]),
  reset: measureAfterEach(createCheck({}), ["rateLimits:reset", limit]),
  "setRules, 100 rules": measureCall(createSetRules(createArray(100, createPlanRule))),
  "setRules, 1,000 rules": measureCall(createSetRules(createArray(1000, createPlanRule))),
  "list, 64 counters": measureAfter([createBatch(64)], ["admin:list", {}]),
  "erase a key": measureAfterEach(createCheck({ hold: true }), ["admin:erase", { key: limit.key }]),
};

/** Returns medians. `ms` is JavaScript time in a warm process, the simulator's included. */
export async function measureFeatureCosts(): Promise<Record<string, Record<string, number>>> {
  const costs: Record<string, Record<string, number>> = {};
  for (const [name, feature] of Object.entries(FEATURES)) {
    const backend = new Backend();
    const prepareCall = await feature(backend);
    const samples: (Outcome["usage"] & { ms: number })[] = [];
    for (let i = 0; i < CALL_COUNT; i++) {
      const call = await prepareCall();
      const start = performance.now();
      const { usage } = await backend.call(...call);
      samples.push({ ...usage, ms: performance.now() - start });
    }
    const getSampleMedian = (getValue: (sample: (typeof samples)[number]) => number): number =>
      getMedian(samples.map(getValue));
    costs[name] = {
      calls: getSampleMedian(({ calls }) => calls),
      read: getSampleMedian(({ docsRead }) => docsRead),
      written: getSampleMedian(({ docsWritten }) => docsWritten),
      bytes: getSampleMedian(({ bytesRead, bytesWritten }) => bytesRead + bytesWritten),
      ms: Number(getSampleMedian(({ ms }) => ms).toPrecision(2)),
    };
  }
  return costs;
}
