import { describe, expect, test } from "vitest";
import { LIMIT_VARIANTS } from "../support/simulator/variants.ts";
import { runScenario } from "./scenario.ts";

/** Set SCENARIOS for a longer search. */
const SCENARIO_COUNT = Number(process.env.SCENARIOS ?? 10);

describe("concurrent checks, settles, resets and setting changes", { timeout: 0 }, () => {
  test.for([
    ...LIMIT_VARIANTS,
    { algorithm: "token-bucket", maxWait: 500 },
    { algorithm: "fixed-window", lockout: 300 },
  ])("never exceed the limit with %j", async (variant) => {
    const totals = {};
    for (let seed = 1; seed <= SCENARIO_COUNT; seed++) {
      const { violations, operationCounts } = await runScenario(variant, seed);
      expect(violations).toEqual([]);
      for (const [kind, count] of Object.entries(operationCounts)) totals[kind] = (totals[kind] ?? 0) + count;
    }
    const untestedKinds = Object.keys(totals).filter((kind) => totals[kind] === 0);
    expect(untestedKinds).toEqual(variant.lockout ? ["approximate"] : []);
  });

  test.for(LIMIT_VARIANTS.flatMap((variant) => ["shards", "counters"].map((table) => [variant, table])))(
    "exceed the limit with %j if the simulator ignores conflicts on %s",
    async ([variant, ignoredConflictTable]) => {
      let isExceeded = false;
      for (let seed = 1; seed <= 100 && !isExceeded; seed++) {
        // A lost update can also leave a document that makes a later call throw.
        const result = await runScenario(variant, seed, { ignoredConflictTable }).catch(() => undefined);
        isExceeded = result?.violations.some((message) => message.includes("exceeds limit"));
      }
      expect(isExceeded).toBe(true);
    },
  );
});
