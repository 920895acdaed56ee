import * as fc from "fast-check";
import { expect, test } from "vitest";
import { modulo, mulAddDiv, toSimplestFraction } from "../../src/core/arithmetic.ts";

test("mulAddDiv returns the quotient and remainder that BigInt does", async () => {
  const operand = fc.integer({ min: 1, max: 2 ** 36 });
  const property = fc.property(operand, operand, operand, fc.integer({ min: 2 ** 20, max: 2 ** 36 }), (a, b, c, d) => {
    const dividend = BigInt(a) * BigInt(b) + BigInt(c);
    expect(mulAddDiv(a, b, c, d)).toEqual([Number(dividend / BigInt(d)), Number(dividend % BigInt(d))]);
  });
  await fc.assert(property, { seed: 1, numRuns: 500 });
});

test("mulAddDiv is exact if only the addend takes the dividend above 2^53", () => {
  expect(mulAddDiv(2 ** 26, 2 ** 27 - 1, 2 ** 26 + 1, 2)).toEqual([2 ** 52, 1]);
});

test.for([
  [0, [0, 1]],
  [3, [3, 1]],
  [0.29, [29, 100]],
  [1 / 3, [1, 3]],
  [7 / 3_600_000, [7, 3_600_000]],
])("toSimplestFraction(%d) is %j", ([value, expected]) => {
  expect(toSimplestFraction(value)).toEqual(expected);
});

test("modulo of a negative value is not negative", () => {
  expect([modulo(-1, 12), modulo(-12, 12), modulo(13, 12)]).toEqual([11, 0, 1]);
});
