import { createConfigError, createValueError } from "./errors.ts";

export const SECOND_MS = 1000;
export const MINUTE_MS = 60_000;
export const HOUR_MS = 3_600_000;
export const DAY_MS = 86_400_000;
export const WEEK_MS = 604_800_000;
export const MAX_DURATION_MS = 34_560_000_000;

/** An integer number of milliseconds, or text such as `"30s"`, `"1h30m"`, `"1.5h"` or `"2 hours"`. At most 400 days. */
export type Duration = number | string;

const MAX_TEXT_LENGTH = 64;

/** Returns `duration` in milliseconds. */
export function parseDuration(field: string, duration: unknown): number {
  const ms = typeof duration === "string" ? parseDurationText(field, duration) : duration;
  if (typeof ms === "number" && Number.isInteger(ms) && ms >= 1 && ms <= MAX_DURATION_MS) return ms;
  throw createValueError(
    field,
    'must be integer milliseconds or a duration such as "30s", "15m" or "1h30m", from 1 ms to 400 days',
    duration,
  );
}

/** Returns NaN if `input` is not a duration, and throws if it is ambiguous. */
function parseDurationText(field: string, input: string): number {
  if (input.length > MAX_TEXT_LENGTH) return NaN;
  const text = input.trim();
  const createAmbiguityError = (cause: string): Error =>
    createConfigError(field, `${JSON.stringify(text)} is ambiguous: ${cause}`);
  if (/^\d+(\.\d+)?$/.test(text)) {
    throw createAmbiguityError(`it has no unit. Write "${text}ms" or "${text}s", or pass a number of ms`);
  }
  const termPattern = /(?=\.?\d)(\d*)(?:\.(\d+))?\s*([a-z]+)(?:,?\s+(?:and\s+)?)?/iy;
  let totalMs = 0;
  let previousUnitMs = Infinity;
  while (termPattern.lastIndex < text.length) {
    const match = termPattern.exec(text);
    if (!match) return NaN;
    const [, integerDigits = "", fractionDigits = "", unit = ""] = match;
    if (unit === "M") {
      throw createAmbiguityError('"M" could be minutes or months. Write "m" for minutes, or days such as "30d"');
    }
    if (/^(mo|mos|months?|y|yrs?|years?)$/i.test(unit)) {
      throw createAmbiguityError(
        'months and years vary in length. Write days such as "30d", or for a window { every: "month" }',
      );
    }
    const unitMs = getUnitMs(unit);
    // Units must decrease, so that a typo such as "1m30m" is not parsed as 31 minutes.
    if (!(unitMs < previousUnitMs)) return NaN;
    previousUnitMs = unitMs;
    // Scaling the digits first keeps "1.1h" an integer, which 1.1 × 3,600,000 is not.
    totalMs += (Number(integerDigits + fractionDigits) * unitMs) / 10 ** fractionDigits.length;
  }
  return totalMs;
}

function getUnitMs(unit: string): number {
  if (/^(ms|msecs?|millis|milliseconds?)$/i.test(unit)) return 1;
  if (/^(s|secs?|seconds?)$/i.test(unit)) return SECOND_MS;
  if (/^(m|mins?|minutes?)$/i.test(unit)) return MINUTE_MS;
  if (/^(h|hrs?|hours?)$/i.test(unit)) return HOUR_MS;
  if (/^(d|days?)$/i.test(unit)) return DAY_MS;
  if (/^(w|wks?|weeks?)$/i.test(unit)) return WEEK_MS;
  return NaN;
}
