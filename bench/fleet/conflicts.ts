// How often the batches of different servers fail on write conflicts. Modelled: the durations are assumed.
import { runInTransactions } from "../../src/client/endpoint/transactions.ts";
import { runFleet } from "../../tests/support/simulator/fleet.ts";

const DEFAULT_TIMEOUT_MS = 3000;

const STRATEGIES: Record<string, typeof runInTransactions> = {
  "one transaction": (items, runTransaction) => runTransaction(items).catch((error) => items.map(() => ({ error }))),
  runInTransactions,
};

const WORKLOADS: Record<string, (index: number, random: () => number) => string | undefined> = {
  "one hot key, once per batch": (index) => (index === 0 ? "hot" : undefined),
  "one hot key, 10% of checks": (index) => (index % 10 === 0 ? "hot" : undefined),
  "Zipf over a million keys": (_index, random) => `key${Math.floor(1e6 ** random())}`,
};

const FLEET_SIZES = [
  { serverCount: 4, batchSize: 100 },
  { serverCount: 16, batchSize: 25 },
];

const rows = [];
for (const [workload, selectKey] of Object.entries(WORKLOADS)) {
  for (const fleetSize of FLEET_SIZES) {
    for (const [strategy, runBatch] of Object.entries(STRATEGIES)) {
      const stats = await runFleet({ runBatch, selectKey, durationMs: 10_000, ...fleetSize });
      const durationsMs: number[] = stats.batchDurationsMs.toSorted((a, b) => a - b);
      const timeoutCount = durationsMs.filter((ms) => ms > DEFAULT_TIMEOUT_MS).length;
      rows.push({
        workload,
        ...fleetSize,
        strategy,
        checks: stats.checkCount,
        "failed %": +((100 * stats.failureCount) / stats.checkCount).toFixed(2),
        "batch p50 ms": Math.round(durationsMs[durationsMs.length >> 1]!),
        "batches over 3 s %": +((100 * timeoutCount) / durationsMs.length).toFixed(1),
        "mutations per batch": +(stats.transactionCount / durationsMs.length).toFixed(1),
      });
    }
  }
}
console.log("\nConflicts between servers (modelled)");
console.table(rows);
