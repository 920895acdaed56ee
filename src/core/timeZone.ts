// A local time is a zone's wall-clock reading, represented as the epoch ms at which UTC has the same reading.
import { DAY_MS, SECOND_MS } from "./duration.ts";
import { createConfigError, createValueError } from "./errors.ts";

const formatsByTimeZone = new Map<string, Intl.DateTimeFormat>();

function getOffsetFormat(timeZone: string): Intl.DateTimeFormat {
  let format = formatsByTimeZone.get(timeZone);
  if (!format) {
    format = new Intl.DateTimeFormat("en-US", { timeZone, timeZoneName: "longOffset" });
    formatsByTimeZone.set(timeZone, format);
  }
  return format;
}

/** Returns `input` in lower case. It is part of a counter's identity, and canonical names differ between runtimes. */
export function normalizeTimeZone(input = "utc"): string {
  return input.trim().toLowerCase();
}

/** Returns the normalized name of an IANA time zone, UTC by default. */
export function parseTimeZone(field: string, input: unknown = "utc"): string {
  const timeZone = typeof input === "string" ? normalizeTimeZone(input) : "";
  try {
    getOffset(timeZone, 0);
  } catch {
    throw createValueError(field, 'must be an IANA time zone such as "Europe/Paris"', input);
  }
  // ICU accepts these, but reads "BST" as Bangladesh and "EST" as a zone without daylight saving time.
  if (/^(?!gmt|uct|[cemw]et)[a-z]{2}t$/.test(timeZone)) {
    throw createConfigError(
      field,
      `"${timeZone.toUpperCase()}" is ambiguous: an abbreviation does not identify one zone. Write an IANA name such as "America/Chicago" or "Asia/Shanghai"`,
    );
  }
  return timeZone;
}

function getOffset(timeZone: string, instant: number): number {
  if (timeZone === "utc") return 0;
  const text = getOffsetFormat(timeZone).format(instant);
  const [, sign, hours = 0, minutes = 0, seconds = 0] = /GMT([+-])(\d+):(\d+)(?::(\d+))?/.exec(text) ?? [];
  return (sign === "-" ? -SECOND_MS : SECOND_MS) * ((Number(hours) * 60 + Number(minutes)) * 60 + Number(seconds));
}

export function toLocalTime(timeZone: string, instant: number): number {
  return instant + getOffset(timeZone, instant);
}

/** As Temporal's "compatible": a repeated `localTime` is its first occurrence, and a skipped one moves forward. */
export function toInstant(timeZone: string, localTime: number): number {
  const byEarlierOffset = localTime - getOffset(timeZone, localTime - DAY_MS);
  if (toLocalTime(timeZone, byEarlierOffset) === localTime) return byEarlierOffset;
  const byLaterOffset = localTime - getOffset(timeZone, localTime + DAY_MS);
  return toLocalTime(timeZone, byLaterOffset) === localTime ? byLaterOffset : byEarlierOffset;
}
