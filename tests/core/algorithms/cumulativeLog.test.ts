import * as fc from "fast-check";
import { expect, test } from "vitest";
import { fromEntries, removeRange, toEntries } from "../../../src/core/algorithms/cumulativeLog.ts";

test("fromEntries sorts entries by time and merges those of one millisecond", () => {
  const log = fromEntries([
    [5, 1],
    [3, 4],
    [5, 2],
  ]);
  expect(toEntries(log)).toEqual([
    [3, 4],
    [5, 3],
  ]);
});

test("removeRange removes the same units as a splice of an array with one item per unit", async () => {
  const property = fc.property(fc.array(fc.nat(9), { maxLength: 30 }), fc.nat(30), fc.nat(30), (times, from, count) => {
    const toLog = (unitTimes) => fromEntries(unitTimes.map((time) => [time, 1]));
    const log = toLog(times);
    removeRange(log, from, from + count);
    expect(log).toEqual(toLog(times.toSorted((a, b) => a - b).toSpliced(from, count)));
  });
  await fc.assert(property, { seed: 1, numRuns: 300 });
});
