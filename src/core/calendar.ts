import { modulo } from "./arithmetic.ts";
import { DAY_MS, HOUR_MS, WEEK_MS } from "./duration.ts";
import { createValueError } from "./errors.ts";
import { normalizeTimeZone, parseTimeZone, toInstant, toLocalTime } from "./timeZone.ts";
import { validateEnum, validateKnownFields } from "./validation.ts";

export const CALENDAR_UNITS = ["hour", "day", "week", "month", "year"] as const;
export type CalendarUnit = (typeof CALENDAR_UNITS)[number];

/** A fixed window that follows the calendar. */
export type CalendarWindow = {
  every: CalendarUnit;
  /** An IANA name. UTC by default. */
  timeZone?: string;
  /**
   * An epoch ms whose local date and time start each period; the 31st falls on the last day of a shorter month.
   * `"tenant"` uses the tenant's `billingAnchor`.
   */
  anchor?: number | "tenant";
};

export type Calendar = {
  every: CalendarUnit;
  timeZone: string;
  /** The period offset: ms from the start of the unit to the start of a period. Equivalent anchors have the same one. */
  phase: number;
  /** `phase` follows the tenant's settings, and is therefore not part of the counter's identity. */
  isTenantAnchored?: boolean;
};

export type Period = { start: number; end: number };

/** Exact except for months, years, and periods in which the zone's offset changes. */
export const NOMINAL_PERIOD_MS = {
  hour: HOUR_MS,
  day: DAY_MS,
  week: WEEK_MS,
  month: 2_592_000_000,
  year: 31_536_000_000,
} as const;

/** 1970-01-05, the first Monday of the epoch. */
const FIRST_MONDAY = 345_600_000;
/** A year's period offset counts every month as 31 days, so that it encodes the same date in leap years. */
const LONGEST_MONTH_MS = 2_678_400_000;

export function validateCalendarWindow(field: string, window: CalendarWindow): void {
  validateKnownFields(field, window, ["every", "timeZone", "anchor"]);
  validateEnum(`${field}.every`, window.every, CALENDAR_UNITS);
  parseTimeZone(`${field}.timeZone`, window.timeZone);
  if (window.anchor !== undefined && window.anchor !== "tenant")
    validateRecentTimestamp(`${field}.anchor`, window.anchor);
}

export const MAX_RECENT_TIMESTAMP = 1e13;

/** Accepts 1973 to 2286, which excludes a day of the month, and a timestamp in seconds or microseconds. */
export function validateRecentTimestamp(field: string, value: unknown): void {
  if (typeof value === "number" && value >= 1e11 && value < MAX_RECENT_TIMESTAMP) return;
  const hint = typeof value === "number" && value >= 1e9 && value < 1e11 ? ", not seconds" : "";
  throw createValueError(field, `must be a timestamp in milliseconds${hint}, such as Date.UTC(2027, 0, 28)`, value);
}

/** Converts a window that was validated, by this release or by the one that stored it. */
export function toCalendar({ every, timeZone, anchor }: CalendarWindow): Calendar {
  const calendar = { every, timeZone: normalizeTimeZone(timeZone), phase: 0 };
  if (anchor === undefined) return calendar;
  return anchor === "tenant" ? { ...calendar, isTenantAnchored: true } : withAnchor(calendar, anchor);
}

/** Returns `calendar` with periods that start at the local date and time of `anchor`. */
export function withAnchor(calendar: Calendar, anchor: number): Calendar {
  const localTime = toLocalTime(calendar.timeZone, Math.floor(anchor));
  const unit = calendar.every === "year" ? "month" : calendar.every;
  const index = getPeriodIndex(unit, localTime);
  const monthOffset = calendar.every === "year" ? modulo(index, 12) * LONGEST_MONTH_MS : 0;
  return { ...calendar, phase: monthOffset + localTime - getLocalStart(unit, 0, index) };
}

/** Returns the period that contains `now`. */
export function getPeriod({ every, timeZone, phase: offset }: Calendar, now: number): Period {
  if (every === "hour") return getHourPeriod(timeZone, offset, now);
  const getStart = (index: number): number => toInstant(timeZone, getLocalStart(every, offset, index));
  let index = getPeriodIndex(every, toLocalTime(timeZone, now)) + 1;
  while (getStart(index) > now) index--;
  return { start: getStart(index), end: getStart(index + 1) };
}

/** An hour starts whenever the local clock reads `offset`, so an hour that daylight saving repeats is two periods. */
function getHourPeriod(timeZone: string, offset: number, now: number): Period {
  const getElapsedMs = (instant: number): number => modulo(toLocalTime(timeZone, instant) - offset, HOUR_MS);
  // A zone's offset can change by half an hour, so candidates come from both the earlier and the later offset.
  const starts = [...new Set([getElapsedMs(now - 2 * HOUR_MS), getElapsedMs(now + 2 * HOUR_MS)])]
    .flatMap((elapsedMs) => [-1, 0, 1, 2].map((hours) => now - elapsedMs + hours * HOUR_MS))
    .filter((start) => getElapsedMs(start) === 0);
  return {
    start: Math.max(...starts.filter((start) => start <= now)),
    end: Math.min(...starts.filter((start) => start > now)),
  };
}

/** Returns the index, counted from 1970, of the `unit` that contains `localTime`. */
function getPeriodIndex(unit: CalendarUnit, localTime: number): number {
  if (unit !== "month" && unit !== "year") return Math.floor((localTime - FIRST_MONDAY) / NOMINAL_PERIOD_MS[unit]);
  const date = new Date(localTime);
  const yearIndex = date.getUTCFullYear() - 1970;
  return unit === "year" ? yearIndex : yearIndex * 12 + date.getUTCMonth();
}

function getLocalStart(unit: CalendarUnit, offset: number, index: number): number {
  if (unit === "year") {
    return getLocalStart("month", offset % LONGEST_MONTH_MS, index * 12 + Math.floor(offset / LONGEST_MONTH_MS));
  }
  if (unit !== "month") return FIRST_MONDAY + index * NOMINAL_PERIOD_MS[unit] + offset;
  const lastDay = Date.UTC(1970, index + 1, 0);
  return Math.min(Date.UTC(1970, index) + offset, lastDay + (offset % DAY_MS));
}
