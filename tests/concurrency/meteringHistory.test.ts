import { describe, expect, test } from "vitest";
import { createArray, runSequentially } from "../support/collections.ts";
import { createSimulatedApp, NOTIFY_USAGE } from "../support/simulatedApp.ts";
import { createSeededRandom } from "../support/simulator/random.ts";
import { getTableName } from "../support/simulator/store.ts";
import { HOUR_MS, SECOND_MS } from "../support/time.ts";
import { duplicateScheduledFunctions, getHistoryTotal, OWNER } from "./meteringScenario.ts";

const SCENARIO_COUNT = Number(process.env.SCENARIOS ?? 6);
const THRESHOLDS = [0.5, 0.8, 1];
const MAX_LAG_MS = 10 * SECOND_MS;

function createAlertingApp(limit, simulationOptions) {
  const tokens = { limit, window: "1h", history: "90d", thresholds: THRESHOLDS, onThreshold: NOTIFY_USAGE };
  const app = createSimulatedApp({ tokens }, {}, simulationOptions);
  duplicateScheduledFunctions(app.backend, createSeededRandom(simulationOptions.seed));
  return app;
}

const compareText = (a, b) => a.localeCompare(b);
const formatAlert = ({ key, threshold, limit }) => `${key} reached ${threshold} of ${limit}`;
const listAlerts = ({ appCalls }) => appCalls.map(({ args }) => formatAlert(args)).toSorted(compareText);

/**
 * Runs bursts of concurrent checks, holds and recorded usage on two keys. Between bursts, before the history has caught
 * up, the limit rises, a key is reset, or the window ends. Returns the actual and the expected alerts and totals.
 */
async function runAlertScenario(seed, injectFault = (_backend) => {}) {
  const random = createSeededRandom(seed);
  const pickRandom = (...choices) => choices[Math.floor(random() * choices.length)];
  let limit = 200;
  const app = createAlertingApp(limit, { seed, baseMs: pickRandom(10, 40), snapshotLag: pickRandom(0, 30) });
  const { backend } = app;
  injectFault(backend);
  const models = ["a", "b"].map((key) => ({ owner: { ...OWNER, key }, windowUsage: 0, totalUsage: 0 }));
  const expectedAlerts = [];
  let pendingCount = 0;

  function recordSettledUsage(model, cost) {
    for (const threshold of THRESHOLDS) {
      const isCrossed = model.windowUsage < threshold * limit && model.windowUsage + cost >= threshold * limit;
      if (isCrossed) expectedAlerts.push(formatAlert({ key: model.owner.key, threshold, limit }));
    }
    model.windowUsage += cost;
    model.totalUsage += cost;
  }

  /** Retries until the call commits. */
  function submit(method, args, onValue) {
    pendingCount++;
    app.submit(method, args, ({ conflicted, value }) => {
      pendingCount--;
      if (conflicted) submit(method, args, onValue);
      else onValue(value);
    });
  }

  function submitRequest() {
    const model = pickRandom(models[0], ...models);
    const [cost, method] = [Math.ceil(random() * limit * 0.03), pickRandom("check", "check", "hold", "recordUsage")];
    const request = { ...model.owner, cost };
    if (method === "recordUsage") return submit(method, ["tokens", request], () => recordSettledUsage(model, cost));
    if (method === "check") {
      return submit(method, ["tokens", request], ({ allowed }) => allowed && recordSettledUsage(model, cost));
    }
    // The estimate alone often exceeds a threshold that the true cost does not reach.
    submit("check", ["tokens", { ...request, cost: 15 * cost, hold: true }], ({ holdId }) => {
      if (holdId) submit("settle", [{ holdId, cost }], () => recordSettledUsage(model, cost));
    });
  }

  const transitions = {
    async raiseLimit() {
      // The usage is below every threshold of the new limit, so all of them are armed again.
      limit = 3 * Math.max(limit, ...models.map(({ windowUsage }) => windowUsage));
      await app.call("setTenant", { tenantId: OWNER.tenantId, limits: [{ name: "tokens", limit }] });
    },
    async resetKey() {
      await app.call("reset", "tokens", models[0].owner);
      models[0].windowUsage = 0;
    },
    async endWindow() {
      const endTime = backend.now + HOUR_MS;
      backend.enqueue(endTime, app.schedulePurge);
      await backend.drain(() => backend.now >= endTime);
      for (const model of models) model.windowUsage = 0;
    },
    async keepSettings() {},
  };

  for (let burst = 0; burst < 6; burst++) {
    const [requestCount, intervalMs] = [pickRandom(40, 120), pickRandom(2, 30)];
    pendingCount += requestCount;
    for (let index = 0; index < requestCount; index++) {
      backend.enqueue(backend.now + random() * requestCount * intervalMs, () => {
        pendingCount--;
        submitRequest();
      });
    }
    await backend.drain(() => pendingCount === 0);
    await pickRandom(...Object.values(transitions))();
  }
  await backend.drain();

  const totals = await runSequentially(models.length, (index) => getHistoryTotal(app, models[index].owner));
  return {
    actual: { alerts: listAlerts(backend), totals },
    expected: { alerts: expectedAlerts.toSorted(compareText), totals: models.map(({ totalUsage }) => totalUsage) },
  };
}

describe("history and alerts, when scheduled functions conflict and run twice", { timeout: 0 }, () => {
  test.for(createArray(SCENARIO_COUNT, (index) => index + 1))(
    "interleaving %d records the settled usage, and fires each alert once",
    async (seed) => {
      const { actual, expected } = await runAlertScenario(seed);
      expect(actual).toEqual(expected);
      expect(expected.alerts.length).toBeGreaterThan(2);
    },
  );

  test("differ from the expected ones if a usage event is applied twice", async () => {
    const { actual, expected } = await runAlertScenario(1, ({ store }) => {
      const [write, retainedIds] = [store.write.bind(store), new Set()];
      store.write = (id, document) => {
        if (document === null && getTableName(id) === "usageEvents" && !retainedIds.has(id)) retainedIds.add(id);
        else write(id, document);
      };
    });
    expect(actual.totals).not.toEqual(expected.totals);
    expect(actual.alerts).not.toEqual(expected.alerts);
  });

  test("a billing period that ends when a shortened one would have gets its own alerts and no old refund", async () => {
    const window = { every: "month", anchor: "tenant" };
    const { backend, call } = createSimulatedApp({
      tokens: { limit: 100, window, thresholds: [0.8], onThreshold: NOTIFY_USAGE },
    });
    const setBillingDay = (day) =>
      call("setTenant", { tenantId: OWNER.tenantId, billingAnchor: Date.UTC(2026, 5, day) });
    await setBillingDay(1);
    const { holdId } = (await call("check", "tokens", { ...OWNER, cost: 10, hold: true })).value;
    await call("check", "tokens", { ...OWNER, cost: 85 });
    await setBillingDay(10);
    await backend.drain(() => backend.appCalls.length > 0);
    backend.now = Date.UTC(2027, 0, 11);
    await setBillingDay(1);
    await call("check", "tokens", { ...OWNER, cost: 90 });
    await call("settle", { holdId, cost: 0 });
    expect((await call("peek", "tokens", OWNER)).value).toMatchObject({ remaining: 10 });
    await backend.drain();
    expect(backend.appCalls.map(({ args }) => args.used)).toEqual([85, 90]);
  });

  test("at 500 requests a second are exact, and lag by at most 10 s", async () => {
    const [limit, requestCount] = [6000, 7500];
    const app = createAlertingApp(limit, { seed: 1 });
    const { backend } = app;
    const commitTimes = [];
    for (let index = 0; index < requestCount; index++) {
      backend.enqueue(backend.now + 2 * index, () =>
        app.submit("check", ["tokens", OWNER], ({ value }) => value?.allowed && commitTimes.push(backend.now)),
      );
    }
    await backend.drain(() => commitTimes.length === limit);
    const countCommitsBefore = (time) => commitTimes.filter((commitTime) => commitTime < time).length;
    expect(await getHistoryTotal(app)).toBeGreaterThanOrEqual(countCommitsBefore(backend.now - MAX_LAG_MS));
    await backend.drain();

    expect([commitTimes.length, await getHistoryTotal(app)]).toEqual([limit, limit]);
    expect(backend.appCalls.map(({ args }) => args.threshold)).toEqual(THRESHOLDS);
    for (const { at, args } of backend.appCalls) {
      expect(args).toMatchObject({ ...OWNER, name: "tokens", limit });
      expect(args.used).toBeGreaterThanOrEqual(args.threshold * limit);
      expect(at - commitTimes[args.threshold * limit - 1]).toBeLessThanOrEqual(MAX_LAG_MS);
    }
  });
});
