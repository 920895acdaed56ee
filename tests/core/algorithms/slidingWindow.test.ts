import { expect, test } from "vitest";
import { fromEntries, toEntries } from "../../../src/core/algorithms/cumulativeLog.ts";
import { compactHits } from "../../../src/core/algorithms/slidingWindow.ts";
import { createCounter, getUsage } from "../../../src/core/counter.ts";
import { consume } from "../../../src/core/decision.ts";
import { createArray } from "../../support/collections.ts";
import { parsePolicy } from "../../support/policy.ts";

test.for([10_000, 10_099, 150])(
  "compactHits leaves at most 101 entries of a %d ms window, and delays a hit by at most a hundredth of it",
  (window) => {
    const times = createArray(window, (index) => 1e6 + 7 + index);
    const state = { at: times.at(-1), start: 0, hits: fromEntries(times.map((time) => [time, 1])) };
    compactHits(state, window);
    const entries = toEntries(state.hits);
    const delays = entries
      .flatMap(([time, count]) => createArray(count, () => time))
      .map((time, index) => time - times[index]);
    expect(entries.length).toBeLessThanOrEqual(101);
    expect(delays).toHaveLength(window);
    expect([Math.min(...delays), Math.max(...delays)]).toEqual([0, Math.floor(window / 100)]);
  },
);

test("slidingWindow drops expired hits, so its log stays small and its prefix sums stay safe integers", () => {
  const policy = parsePolicy({ algorithm: "sliding-window", limit: 1e12, window: 10 });
  const counter = createCounter(policy, 0);
  for (let now = 0; now < 200_000; now++) consume(counter, policy, now, 1e11 - 1);
  expect(counter.hits.length).toBeLessThanOrEqual(40);
  expect(getUsage(counter, policy, 199_999)).toBe(1e12 - 10);
});
