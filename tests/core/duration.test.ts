import * as fc from "fast-check";
import { expect, test } from "vitest";
import { parseDuration } from "../../src/core/duration.ts";

const parseWindow = (duration) => parseDuration("window", duration);

test.for([
  [1, 1],
  ["500ms", 500],
  ["30s", 30_000],
  ["15m", 900_000],
  ["1h30m", 5_400_000],
  ["1h 30m", 5_400_000],
  ["1 hour, 30 minutes", 5_400_000],
  ["1 hour and 30 mins", 5_400_000],
  ["1.5h", 5_400_000],
  ["1.1h", 3_960_000],
  [".5s", 500],
  ["10 s", 10_000],
  [" 10\u00a0sec\n", 10_000],
  ["2 Hours", 7_200_000],
  ["1 MIN", 60_000],
  ["7D", 604_800_000],
  ["1w", 604_800_000],
  ["400d", 34_560_000_000],
])("parseDuration(%j) is %d ms", ([input, expectedMs]) => {
  expect(parseWindow(input)).toBe(expectedMs);
});

test.for([
  ["1M", /"M" could be minutes or months/],
  ["1H30M", /"M" could be minutes or months/],
  ["60", /has no unit/],
  ["1.5", /has no unit/],
  ["1 month", /months and years vary/],
  ["1y", /months and years vary/],
])("parseDuration rejects the ambiguous %j with %s", ([input, messagePattern]) => {
  expect(() => parseWindow(input)).toThrow(messagePattern);
});

test.for([
  0,
  -1,
  1.5,
  NaN,
  Infinity,
  34_560_000_001,
  null,
  undefined,
  "",
  "m",
  "0s",
  "-1m",
  "0.5ms",
  "1,5h",
  "1h30",
  "1m30m",
  "30m1h",
  "1e3s",
  "5 bananas",
  `${"0".repeat(64)}1s`,
])("parseDuration rejects %j", (input) => {
  expect(() => parseWindow(input)).toThrow(/^window must be integer milliseconds or a duration/);
});

test("parseDuration returns a duration in range or throws a coded error, for any text", async () => {
  const token = fc.oneof(
    fc.constantFrom("1", "09", ".", " ", ",", "ms", "s", "M", "h", "days", "and", "-", "e"),
    fc.string({ unit: "binary", maxLength: 2 }),
  );
  const isValidOrRejected = (text) => {
    try {
      const ms = parseWindow(text);
      return Number.isInteger(ms) && ms >= 1 && ms <= 34_560_000_000;
    } catch (error) {
      return error.code === "RATE_INVALID_CONFIG";
    }
  };
  await fc.assert(
    fc.property(fc.string({ unit: token, maxLength: 8 }), (text) => {
      expect(isValidOrRejected(text)).toBe(true);
    }),
    { seed: 1, numRuns: 5000 },
  );
});
