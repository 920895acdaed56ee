import { describe, expect, test } from "vitest";
import { runSequentially, sum } from "../support/collections.ts";
import { createSimulatedApp } from "../support/simulatedApp.ts";
import { OWNER, runMeteringScenario } from "./meteringScenario.ts";

/** Set SCENARIOS for a longer search. */
const SCENARIO_COUNT = Number(process.env.SCENARIOS ?? 12);

async function runScenarios(count, options = {}) {
  const results = await runSequentially(count, (index) => runMeteringScenario(index + 1, options));
  return {
    // Later violations of a scenario follow from its first.
    violations: results.flatMap(({ violations }) => violations.slice(0, 1)),
    getCount: (name) => sum(results.map(({ counts }) => counts[name])),
  };
}

describe("with plans, holds, resets, anchor changes, recorded usage and the purge", { timeout: 0 }, () => {
  test("a sequential caller gets the reference model's results, balance and history total", async () => {
    const { violations, getCount } = await runScenarios(SCENARIO_COUNT / 2, { isSequential: true });
    expect(violations).toEqual([]);
    for (const name of ["fromQuota", "fromCredits", "fromBoth", "refused", "settled", "returnedOverage"]) {
      expect(getCount(name), name).toBeGreaterThan(SCENARIO_COUNT / 2);
    }
    expect(getCount("approximate")).toBe(0);
  });

  test("every interleaving keeps granted = consumed + balance, and the history sums to the settled usage", async () => {
    const { violations, getCount } = await runScenarios(SCENARIO_COUNT);
    expect(violations).toEqual([]);
    for (const name of ["fromQuota", "fromCredits", "fromBoth", "refused", "settled", "returnedOverage", "retried"]) {
      expect(getCount(name), name).toBeGreaterThan(SCENARIO_COUNT);
    }
  });

  const isCreditHead = (document) => document?.rule === "credits";

  test.for([
    ["the head document", isCreditHead],
    ["a shard", (document, store) => isCreditHead(store.docs.get(document.head))],
  ])("the comparison detects one lost update to %s of the balance", async ([, isTarget]) => {
    function injectFault({ store }) {
      const write = store.write.bind(store);
      let updateCount = 0;
      store.write = (id, document) => {
        const isLost = document && store.docs.has(id) && isTarget(document, store) && ++updateCount === 5;
        if (!isLost) write(id, document);
      };
    }
    const { violations } = await runScenarios(4, { injectFault });
    expect(violations).toContainEqual(expect.stringContaining("the balance"));
  });
});

test.for([
  ["is still open", false, 450],
  ["has been refunded", true, 500],
])(
  "a refund returns its window's overage while a credit hold of the previous window %s",
  async ([, isRefunded, expectedCredits]) => {
    const { backend, call } = createSimulatedApp({ tokens: { limit: 100, window: "10s", credits: true } });
    const check = async (cost, hold) => (await call("check", "tokens", { ...OWNER, cost, hold })).value.holdId;
    await call("grantCredits", "tokens", { ...OWNER, amount: 500, idempotencyKey: "purchase" });
    const previousHoldId = await check(150, true);
    backend.now += 10_000;
    const holdId = await check(100, true);
    await check(30, false);
    if (isRefunded) await call("settle", { holdId: previousHoldId, cost: 0 });
    await call("settle", { holdId, cost: 0 });
    expect((await call("peek", "tokens", OWNER)).value).toMatchObject({ credits: expectedCredits });
  },
);
