// Deleting and merging a sharded counter, on the simulator.
import { expect, test } from "vitest";
import { createSimulatedApp } from "../support/simulatedApp.ts";
import { runLoad } from "../support/simulator/load.ts";
import { DAY_MS } from "../support/time.ts";

const owner = { tenantId: "acme", key: "organization" };

function openApp() {
  const app = createSimulatedApp({ api: { limit: 1e6, window: { every: "year" } } });
  const runChecks = (load) => runLoad(app.backend, () => app.createCall("check", "api", owner), load);
  return { ...app, runChecks };
}

test("erase commits on a key with 200 requests a second", async () => {
  const { backend, createCall, runChecks } = openApp();
  const results = [];
  backend.submit(backend.now + 1500, ...createCall("erase", owner), ({ value }) => results.push(value));
  await runChecks({ rate: 200, count: 600 });
  expect(results).toEqual([{ done: true }]);
});

test("the purge merges an idle sharded counter into one document, and keeps its usage", async () => {
  const { backend, call, runChecks, schedulePurge } = openApp();
  await runChecks({ rate: 1000, count: 900 });
  const before = await call("peek", "api", owner);
  expect(backend.store.docs.size).toBeGreaterThan(100);
  backend.now += DAY_MS;
  schedulePurge();
  await backend.drain();
  expect([backend.store.docs.size, (await call("peek", "api", owner)).value]).toEqual([1, before.value]);
});
