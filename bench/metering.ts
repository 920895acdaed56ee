// The modelled cost of plans, credits, history and the purge, on the simulator. Arguments name the sections to run.
import { getConvexSize } from "convex/values";
import { runSequentially, sum } from "../tests/support/collections.ts";
import { createSimulatedApp, NOTIFY_USAGE } from "../tests/support/simulatedApp.ts";
import { EPOCH } from "../tests/support/simulator/backend.ts";
import { countFailures, runLoad } from "../tests/support/simulator/load.ts";
import { DAY_MS, HOUR_MS, SECOND_MS } from "../tests/support/time.ts";

const OWNER = { tenantId: "acme", key: "organization" };
const QUOTA = { limit: 1e9, window: { every: "month" } };
const HISTORY = { history: "90d", thresholds: [0.8, 1], onThreshold: NOTIFY_USAGE };

/** Each variant is the options of the limit `tokens`, and the calls that prepare its key. */
const VARIANTS = {
  plain: { options: {} },
  plan: { options: {}, setupCalls: [["setTenant", { tenantId: OWNER.tenantId, plan: "pro" }]] },
  "credits, on quota": { options: { credits: true }, setupCalls: [createGrantCall()] },
  "credits, on credits": {
    options: { credits: true, limit: 1 },
    setupCalls: [createGrantCall(), ["check", "tokens", OWNER]],
  },
  history: { options: HISTORY },
};

function createGrantCall() {
  return ["grantCredits", "tokens", { ...OWNER, amount: 1e9, idempotencyKey: "purchase" }];
}

async function openVariant({ options, setupCalls = [] }, simulationOptions = {}) {
  const plans = { pro: { tokens: { limit: 2e9 } } };
  const app = createSimulatedApp({ tokens: { ...QUOTA, ...options } }, { plans }, simulationOptions);
  for (const [method, ...args] of setupCalls) await app.call(method, ...args);
  return app;
}

/** Runs a load of checks. `createRequest` receives the index of each. */
function runChecks({ backend, createCall }, loadOptions, createRequest = (_index) => OWNER) {
  let index = 0;
  return runLoad(backend, () => createCall("check", "tokens", createRequest(index++)), loadOptions);
}

/** Returns whether 99% of the checks of 6 s at `rate` commit within Convex's retries. */
async function isRateSustained(variant, concurrency, rate) {
  const count = Math.round(6 * rate);
  const overload = new Error(`more than 1% of ${count} checks failed`);
  let failureCount = 0;
  function onOutcome({ conflicted }) {
    if (conflicted && ++failureCount > count / 100) throw overload;
  }
  try {
    await runChecks(await openVariant(variant, { concurrency }), { rate, count, onOutcome });
    return true;
  } catch (error) {
    if (error !== overload) throw error;
    return false;
  }
}

/** Returns the highest sustained rate on one key, to within 10%. It ascends, because an overload is slow to simulate. */
async function findSustainedRate(variant, concurrency) {
  let sustainedRate = 0;
  for (let rate = 450; await isRateSustained(variant, concurrency, rate); rate *= 1.1) sustainedRate = rate;
  return sustainedRate === 0 ? "below 450" : Math.round(sustainedRate);
}

async function mapVariants(names, measure) {
  const table = {};
  for (const name of names) table[name] = await measure(VARIANTS[name]);
  return table;
}

const measureHotKey = (concurrency) =>
  mapVariants(["plain", "credits, on credits", "history"], async (variant) => ({
    [`checks/s, ${concurrency} mutations`]: await findSustainedRate(variant, concurrency),
  }));

/** The mean usage of one check at one a second. The last column includes scheduled functions. */
const measureCallCost = () =>
  mapVariants(Object.keys(VARIANTS), async (variant) => {
    const app = await openVariant(variant);
    const writtenBefore = app.backend.total.docsWritten;
    const outcomes = await runChecks(app, { rate: 1, count: 1000 });
    const getMean = (field) => sum(outcomes.map(({ usage }) => usage[field])) / outcomes.length;
    return {
      "index ranges": getMean("ranges"),
      "documents read": getMean("docsRead"),
      "documents written": getMean("docsWritten"),
      bytes: Math.round(getMean("bytesRead") + getMean("bytesWritten")),
      "documents written in total": (app.backend.total.docsWritten - writtenBefore) / outcomes.length,
    };
  });

/** Polls the history during 30 s of checks, for the age of the oldest committed check that it lacks. */
async function measureLag(rate, concurrency) {
  const app = await openVariant(VARIANTS.history, { concurrency });
  const { backend } = app;
  const commitTimes = [];
  let maxLagMs = 0;
  function recordLag({ value, startedAt }) {
    const oldestMissingTime = commitTimes[sum(value.map(({ used }) => used))] ?? startedAt;
    maxLagMs = Math.max(maxLagMs, startedAt - oldestMissingTime);
  }
  const range = { ...OWNER, from: EPOCH, to: EPOCH + DAY_MS, interval: "day" };
  for (let time = EPOCH; time < EPOCH + 45 * SECOND_MS; time += 250) {
    backend.enqueue(time, () => app.submit("getUsageHistory", ["tokens", range], recordLag));
  }
  const onOutcome = ({ conflicted }) => conflicted || commitTimes.push(backend.now);
  const outcomes = await runChecks(app, { rate, count: 30 * rate, onOutcome });
  const { docs } = backend.store;
  return {
    "maximum lag, ms": Math.round(maxLagMs),
    "failed checks": countFailures(outcomes),
    "documents left": docs.size,
    "bytes left": sum([...docs.values()].map(getConvexSize)),
  };
}

const describeRead = ({ usage }) => ({
  "index ranges": usage.ranges,
  "documents read": usage.docsRead,
  "bytes read": usage.bytesRead,
});

/** Reads 90 days of a key that was used every quarter of an hour. */
async function measureChart() {
  const app = await openVariant(VARIANTS.history);
  for (let time = EPOCH; time < EPOCH + 90 * DAY_MS; time += HOUR_MS / 4) {
    app.backend.now = time;
    await app.call("check", "tokens", OWNER);
    await app.backend.drain();
  }
  const table = {};
  for (const interval of ["day", "hour"]) {
    const range = { from: EPOCH, to: EPOCH + 90 * DAY_MS, interval, timeZone: "Asia/Kathmandu" };
    const outcome = await app.call("getUsageHistory", "tokens", { ...OWNER, ...range });
    table[`90 days by ${interval}`] = { intervals: outcome.value.length, ...describeRead(outcome) };
  }
  return table;
}

/** Exhausts 20 keys. The others are copies of the documents of one key with quota left, which are faster to create. */
async function measureListThrottled(keyCount) {
  const app = await openVariant({ options: { ...HISTORY, limit: 10 } });
  const { store } = app.backend;
  await app.call("check", "tokens", OWNER);
  await app.backend.drain();
  const templates = [...store.docs.values()];
  for (let index = 1; index < keyCount - 20; index++) {
    const key = `user${String(index).padStart(6, "0")}`;
    for (const { _id, counterId, ...fields } of templates) {
      store.write(key + _id, {
        ...fields,
        _id: key + _id,
        key,
        ...(counterId && { counterId: key + (counterId as string) }),
      });
    }
  }
  await runChecks(app, { rate: 1, count: 20 }, (index) => ({ ...OWNER, key: `exhausted${index}`, cost: 10 }));
  const outcome = await app.call("listThrottled", {});
  return { entries: outcome.value.entries.length, ...describeRead(outcome) };
}

/** Counts the functions that run after the last request. `drain` returns only when nothing is scheduled. */
async function measureIdleDeployment() {
  const { backend, call } = await openVariant(VARIANTS.history);
  await runSequentially(100, () => call("check", "tokens", OWNER));
  const [lastRequestTime, callsBefore] = [backend.now, backend.total.calls];
  await backend.drain();
  return {
    "after 100 checks": {
      "further function calls": backend.total.calls - callsBefore,
      "ms until nothing is scheduled": Math.round(backend.now - lastRequestTime),
    },
  };
}

/** The rate at which the purge deletes expired keys, which is the highest rate of new keys that it keeps up with. */
async function measurePurge(keyCount) {
  const app = await openVariant({ options: { limit: 5, window: "1m" } });
  const { backend } = app;
  await runChecks(app, { rate: 500, count: keyCount }, (index) => ({ key: `ip:${index}` }));
  const startTime = (backend.now += DAY_MS);
  app.schedulePurge();
  await backend.drain();
  return {
    "keys/s": Math.round((keyCount * SECOND_MS) / (backend.now - startTime)),
    "documents left": backend.store.docs.size,
  };
}

const SECTIONS = {
  cost: measureCallCost,
  hot: () => measureHotKey(16),
  lag: async () => ({
    "50/s, 16 mutations": await measureLag(50, 16),
    "500/s, 16 mutations": await measureLag(500, 16),
  }),
  chart: measureChart,
  throttled: async () => ({ "20 of 100,000 keys": await measureListThrottled(100_000) }),
  idle: measureIdleDeployment,
  purge: async () => ({ "4,000 keys": await measurePurge(4000), "40,000 keys": await measurePurge(40_000) }),
};

const sectionNames = process.argv.length > 2 ? process.argv.slice(2) : Object.keys(SECTIONS);
for (const name of sectionNames) {
  if (!Object.hasOwn(SECTIONS, name)) {
    throw new Error(`section must be one of ${Object.keys(SECTIONS).join(", ")}; received ${name}`);
  }
  console.log(`\n${name}`);
  console.table(await SECTIONS[name]());
}
