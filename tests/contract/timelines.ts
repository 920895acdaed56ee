// Request sequences that use only `key`, `cost` and `limit`, so that middleware and the classes can run them too.
import { expect } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { createArray } from "../support/collections.ts";
import { DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS, START_TIME } from "../support/time.ts";

const createForEachAlgorithm = (title, config, steps) =>
  ALGORITHM_NAMES.map((algorithm) => ({ title: `${algorithm} ${title}`, config: { ...config, algorithm }, steps }));

/**
 * A step is `{ at, cost?, limit?, key?, ...expected }`: a request `at` ms after `START_TIME`, and the expected fields of
 * its result. `limit` replaces `config.limit`.
 */
export const TIMELINES = [
  ...createForEachAlgorithm("consumes nothing for a refused request", { limit: 10, window: MINUTE_MS }, [
    { at: 0, cost: 8, allowed: true, remaining: 2 },
    { at: 0, cost: 5, allowed: false, remaining: 2 },
    { at: 0, cost: 1, allowed: true, remaining: 1 },
  ]),
  ...createForEachAlgorithm("allows a refused request after exactly retryAfter", { limit: 1, window: 10 * SECOND_MS }, [
    { at: 0, allowed: true, remaining: 0 },
    { at: 400, allowed: false, retryAfter: 9600 },
    { at: 9999, allowed: false, retryAfter: 1 },
    { at: 10_000, allowed: true },
  ]),
  ...createForEachAlgorithm("omits retryAfter for a cost above the capacity", { limit: 10, window: MINUTE_MS }, [
    { at: 0, cost: 11, allowed: false, remaining: 10, retryAfter: undefined },
    { at: 0, cost: 10, allowed: true },
  ]),
  ...createForEachAlgorithm("consumes nothing and opens no window at cost 0", { limit: 1, window: MINUTE_MS }, [
    { at: 0, cost: 0, allowed: true, remaining: 1 },
    { at: 30_000, allowed: true },
    { at: 30_000, cost: 0, allowed: true, remaining: 0 },
    { at: MINUTE_MS, allowed: false, retryAfter: 30_000 },
  ]),
  ...createForEachAlgorithm("keeps its usage when the limit is raised", { limit: 10, window: HOUR_MS }, [
    { at: 0, cost: 10, allowed: true },
    { at: 0, cost: 89, limit: 100, allowed: true, remaining: 1 },
    { at: 0, limit: 100, allowed: true, remaining: 0 },
    { at: 0, limit: 100, allowed: false },
  ]),
  ...createForEachAlgorithm("keeps its usage when the limit is lowered", { limit: 100, window: HOUR_MS }, [
    { at: 0, cost: 50, allowed: true },
    { at: 0, limit: 10, allowed: false, remaining: 0 },
  ]),
  ...createForEachAlgorithm("keeps its usage when the clock steps back", { limit: 2, window: MINUTE_MS }, [
    { at: HOUR_MS, allowed: true, remaining: 1 },
    { at: HOUR_MS - 40 * SECOND_MS, allowed: true, remaining: 0 },
    { at: HOUR_MS - 40 * SECOND_MS, allowed: false },
    { at: HOUR_MS, allowed: false },
    { at: HOUR_MS + MINUTE_MS, cost: 2, allowed: true },
  ]),
  ...createForEachAlgorithm("enforces a window of 30 days", { limit: 1, window: 30 * DAY_MS }, [
    ...createArray(5, (index) => ({ at: 20 * index, allowed: index === 0 })),
    { at: 9 * DAY_MS, allowed: false, retryAfter: 21 * DAY_MS },
  ]),
  ...createForEachAlgorithm(
    "counts keys that are named after properties of Object.prototype",
    { limit: 1, window: MINUTE_MS },
    [true, false].flatMap((allowed) =>
      ["__proto__", "constructor", "toString"].map((key) => ({ at: 0, key, allowed })),
    ),
  ),
  {
    title: "sliding-window expires each hit one window later",
    config: { algorithm: "sliding-window", limit: 10, window: 10 * SECOND_MS },
    steps: [
      ...createArray(10, (index) => ({ at: index * SECOND_MS, allowed: true })),
      { at: 9999, allowed: false, retryAfter: 1 },
      { at: 10_000, allowed: true, remaining: 0 },
      { at: 10_000, cost: 3, allowed: false, retryAfter: 3 * SECOND_MS },
    ],
  },
  {
    title: "token-bucket refills 59 tokens a minute in exactly one minute",
    config: { algorithm: "token-bucket", limit: 59, window: MINUTE_MS },
    steps: [
      { at: 0, cost: 59, allowed: true },
      { at: MINUTE_MS - 1, cost: 59, allowed: false, remaining: 58, retryAfter: 1 },
      { at: MINUTE_MS, cost: 59, allowed: true },
    ],
  },
  {
    title: "token-bucket does not refill above its capacity",
    config: { algorithm: "token-bucket", limit: 5, window: MINUTE_MS },
    steps: [
      { at: 0, cost: 5, allowed: true },
      ...createArray(6, (index) => ({ at: 2 * MINUTE_MS, allowed: index < 5 })),
    ],
  },
  {
    title: "token-bucket refills a billion tokens a month without rounding drift",
    config: { algorithm: "token-bucket", limit: 1e9, window: 30 * DAY_MS },
    steps: [
      { at: 0, cost: 1e9, allowed: true },
      ...createArray(9, (index) => ({ at: (index + 1) * 3 * DAY_MS - 7, cost: 1, allowed: true })),
      { at: 30 * DAY_MS, cost: 1e9 - 8, allowed: false, remaining: 1e9 - 9, retryAfter: 3 },
    ],
  },
];

/** `check(request, now)` decides `{ key, cost?, algorithm, limit, window }` at the epoch ms `now`. */
export async function runTimeline({ config, steps }, check) {
  for (const [index, { at, cost, limit = config.limit, key = "key", ...expected }] of steps.entries()) {
    const result = await check({ ...config, key, cost, limit }, START_TIME + at);
    const actual = Object.fromEntries(Object.keys(expected).map((field) => [field, result[field]]));
    expect(actual, `step ${index}`).toEqual(expected);
  }
}
