/** Returns `floor((a × b + c) / d)`, for integers with `a × b + c ≥ 0`. Exact above 2^53. */
export function getQuotient(a: number, b: number, c: number, d: number): number {
  return isSafeDividend(a, b, c) ? Math.floor((a * b + c) / d) : mulAddDivBigInt(a, b, c, d)[0];
}

/** As `getQuotient`, with the remainder. */
export function mulAddDiv(a: number, b: number, c: number, d: number): [quotient: number, remainder: number] {
  if (!isSafeDividend(a, b, c)) return mulAddDivBigInt(a, b, c, d);
  const quotient = Math.floor((a * b + c) / d);
  return [quotient, a * b + c - quotient * d];
}

function isSafeDividend(a: number, b: number, c: number): boolean {
  return a * b + Math.abs(c) <= Number.MAX_SAFE_INTEGER;
}

function mulAddDivBigInt(a: number, b: number, c: number, d: number): [number, number] {
  const dividend = BigInt(a) * BigInt(b) + BigInt(c);
  return [Number(dividend / BigInt(d)), Number(dividend % BigInt(d))];
}

export type Fraction = readonly [numerator: number, denominator: number];

/** Returns the simplest fraction that rounds to a finite `value ≥ 0`: 29/100 for 0.29, and 1/3 for `1 / 3`. */
export function toSimplestFraction(value: number): Fraction {
  // Nearly every call has a multiplier of 1, which needs no BigInt.
  if (Number.isInteger(value)) return [value, 1];
  let [scaledValue, divisor] = [value, 1n];
  while (!Number.isInteger(scaledValue)) [scaledValue, divisor] = [scaledValue * 2, divisor * 2n];

  // Expands the continued fraction of the exact binary value until a convergent rounds to `value`.
  let dividend = BigInt(scaledValue);
  let [p, previousP, q, previousQ] = [1n, 0n, 0n, 1n];
  while (divisor > 0n && Number(p) / Number(q) !== value) {
    const term = dividend / divisor;
    [p, previousP, q, previousQ] = [term * p + previousP, p, term * q + previousQ, q];
    [dividend, divisor] = [divisor, dividend % divisor];
  }
  return [Number(p), Number(q)];
}

/** Returns the remainder with the sign of `divisor`. */
export function modulo(value: number, divisor: number): number {
  return ((value % divisor) + divisor) % divisor;
}
