// Compares the component with @convex-dev/rate-limiter. Arguments name the sections to run; the default is all.
// SEEDS: the number of runs behind each median (odd). BASE_MS: the minimum duration of a modelled transaction.
// CONCURRENCY: the caps on concurrent mutations to model, separated by commas.
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { measureClientTimes } from "./client.ts";
import { measureFeatureCosts } from "./features.ts";
import { measureImportTimes } from "./importTime.ts";
import { getMedian } from "./median.ts";
import { localSubject, peerSubject, UnsupportedError, type Subject } from "./subjects.ts";
import {
  measureAccuracy,
  measureBurst,
  measureCallCost,
  measureHolds,
  measureOverload,
  measurePurge,
  measureSteadyLoad,
  measureThroughput,
  type Metrics,
  type Trial,
  type Variant,
} from "./workloads.ts";

const SEED_COUNT = Number(process.env.SEEDS ?? 3);
const BASE_MS = Number(process.env.BASE_MS ?? 10);
const CONCURRENCY_LEVELS = (process.env.CONCURRENCY ?? "256,16").split(",").map(Number);

type Workload = (trial: Trial) => Promise<Metrics>;
type Row = [label: string, workload: Workload];

async function measureMedians(subject: Subject, workload: Workload, concurrency: number): Promise<Metrics> {
  const runs: Metrics[] = [];
  try {
    for (let seed = 1; seed <= SEED_COUNT; seed++) {
      runs.push(await workload({ subject, options: { seed, baseMs: BASE_MS, concurrency } }));
    }
  } catch (error) {
    if (error instanceof UnsupportedError) return {};
    throw error;
  }
  return Object.fromEntries(Object.keys(runs[0]!).map((name) => [name, getMedian(runs.map((run) => run[name]!))]));
}

async function compareSubjects(rows: Row[], concurrencyLevels = CONCURRENCY_LEVELS): Promise<Record<string, object>> {
  const table: Record<string, Metrics> = {};
  for (const concurrency of concurrencyLevels) {
    for (const [label, workload] of rows) {
      const local = await measureMedians(localSubject, workload, concurrency);
      const peer = await measureMedians(peerSubject, workload, concurrency);
      const row: Metrics = (table[concurrencyLevels.length > 1 ? `${label}, concurrency ${concurrency}` : label] = {});
      for (const [name, value] of Object.entries(local)) {
        row[name] = Number(value.toFixed(2));
        if (name in peer) row[`${name} (peer)`] = Number(peer[name]!.toFixed(2));
      }
    }
  }
  return table;
}

/** Returns a row for each algorithm with each of `variants`. */
function createRows(variants: Variant[], workload: (trial: Trial, variant: Variant) => Promise<Metrics>): Row[] {
  return ALGORITHM_NAMES.flatMap((algorithm) =>
    variants.map((variant): Row => [
      [algorithm, ...Object.entries(variant).map((entry) => entry.join(" "))].join(", "),
      (trial) => workload(trial, { algorithm, ...variant }),
    ]),
  );
}

const addLabel = (rows: Row[], suffix: string): Row[] => rows.map(([label, run]) => [`${label}, ${suffix}`, run]);

const SECTIONS: Record<string, () => Promise<object>> = {
  hot: () => compareSubjects(createRows([{}, { shards: 16 }], measureThroughput)),
  steady: () =>
    compareSubjects(
      [2, 5, 10, 20, 50, 100, 500].flatMap((rate) =>
        addLabel(
          createRows([{}], (trial, variant) => measureSteadyLoad(trial, () => variant, rate)),
          `${rate}/s`,
        ),
      ),
    ),
  zipf: () =>
    compareSubjects(
      createRows([{ limit: 2000, window: 20_000 }], (trial, variant) =>
        measureSteadyLoad(trial, (random) => ({ ...variant, key: `org:${Math.floor(500 ** random())}` }), 1000, 25_000),
      ),
    ),
  burst: () =>
    compareSubjects([
      ...createRows([{}, { shards: 16 }], (trial, variant) => measureBurst(trial, variant, 500)),
      ...createRows([{ limit: 100 }], (trial, variant) => measureBurst(trial, variant, 200)),
    ]),
  overload: () =>
    compareSubjects(
      createRows(
        [
          { limit: 100, window: 1000 },
          { limit: 6000, window: 60_000 },
        ],
        (trial, variant) => measureOverload(trial, variant, variant.limit === 100 ? 8000 : 24_000),
      ),
    ),
  holds: () =>
    compareSubjects(
      [{ limit: 1e8 }, { limit: 20_000, window: 10_000 }].flatMap((limit): Row[] => [
        ...createRows([limit], (trial, variant) => measureHolds(trial, variant, 50)),
        [
          `interval refill, limit ${limit.limit}`,
          (trial) => measureHolds(trial, { algorithm: "token-bucket", refill: "interval", ...limit }, 50),
        ],
      ]),
    ),
  accuracy: () =>
    compareSubjects(
      (
        [
          [100, 10, 1],
          [1000, 50, 1],
          [40_000, 16, 2000],
          [40_000, 16, 10_000],
        ] as const
      ).map(([limit, shards, maxCost]) => [
        `limit ${limit}, shards ${shards}, cost up to ${maxCost}`,
        (trial) => measureAccuracy(trial, limit, shards, maxCost),
      ]),
      [256],
    ),
  cost: () =>
    compareSubjects(
      [1000, 0].flatMap((pauseMs) =>
        addLabel(
          createRows([{}, { shards: 16 }], (trial, variant) => measureCallCost(trial, variant, pauseMs)),
          `${pauseMs} ms pause`,
        ),
      ),
      [256],
    ),
  purge: () => compareSubjects([["40,000 idle keys and one live", (trial) => measurePurge(trial, 40_000)]], [256]),
  features: measureFeatureCosts,
  import: measureImportTimes,
  client: measureClientTimes,
};

for (const name of process.argv.length > 2 ? process.argv.slice(2) : Object.keys(SECTIONS)) {
  const measureSection = SECTIONS[name];
  if (!measureSection) throw new Error(`section must be one of ${Object.keys(SECTIONS).join(", ")}; received ${name}`);
  console.log(`\n${name}`);
  console.table(await measureSection());
}
