import * as fc from "fast-check";
import { expect, test } from "vitest";
import { getPeriod, toCalendar } from "../../src/core/calendar.ts";
import { HOUR_MS } from "../support/time.ts";

// These include a transition at midnight, one of half an hour, offsets of 45 minutes, and a skipped day.
const TIME_ZONES = [
  "UTC",
  "America/New_York",
  "Europe/London",
  "America/Santiago",
  "America/Havana",
  "Australia/Lord_Howe",
  "Asia/Kathmandu",
  "Pacific/Chatham",
  "Pacific/Apia",
  "Africa/Casablanca",
];

const getWindowPeriod = (window, now) => getPeriod(toCalendar(window), now);
const toZonedDateTime = (instant, timeZone) =>
  Temporal.Instant.fromEpochMilliseconds(instant).toZonedDateTimeISO(timeZone);

/** Adds each number of periods to the anchor itself, so that a short month does not shift the months after it. */
function getPeriodWithTemporal({ every, timeZone, anchor }, now) {
  const origin =
    anchor === undefined
      ? Temporal.PlainDateTime.from("2024-01-01")
      : toZonedDateTime(anchor, timeZone).toPlainDateTime();
  const unit = `${every}s`;
  const elapsedPeriods = origin.until(toZonedDateTime(now, timeZone).toPlainDateTime(), { largestUnit: unit })[unit];
  const starts = [-3, -2, -1, 0, 1, 2, 3].map(
    (step) => origin.add({ [unit]: elapsedPeriods + step }).toZonedDateTime(timeZone).epochMilliseconds,
  );
  return { start: starts.findLast((start) => start <= now), end: starts.find((start) => start > now) };
}

const anyInstant = fc
  .integer({ min: 0, max: 30 * 365 * 96 })
  .map((quarterHours) => Date.UTC(2008, 0) + (quarterHours * HOUR_MS) / 4);
const instantNearTransition = (timeZone) =>
  fc
    .tuple(anyInstant, fc.integer({ min: -120, max: 120 }), fc.constantFrom(-1, 0, 0, 777))
    .map(([from, quarterHours, ms]) => {
      const transition = toZonedDateTime(from, timeZone).getTimeZoneTransition("next")?.epochMilliseconds ?? from;
      return transition + (quarterHours * HOUR_MS) / 4 + ms;
    });

test.for(TIME_ZONES)("getPeriod agrees with Temporal on days, weeks, months and years in %s", async (timeZone) => {
  const time = fc.oneof(anyInstant, instantNearTransition(timeZone));
  const property = fc.property(
    fc.constantFrom("day", "week", "month", "year"),
    fc.option(time, { nil: undefined, freq: 3 }),
    time,
    (every, anchor, now) => {
      const window = { every, timeZone, anchor };
      const expected = getPeriodWithTemporal(window, now);
      for (const at of [now, expected.start, expected.end - 1]) expect(getWindowPeriod(window, at)).toEqual(expected);
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 300 });
});

test.for(TIME_ZONES)(
  "getPeriod starts an hour in %s when the local clock reads the anchor's minute",
  async (timeZone) => {
    const property = fc.property(anyInstant, instantNearTransition(timeZone), (anchor, now) => {
      const { start, end } = getWindowPeriod({ every: "hour", timeZone, anchor }, now);
      const getMinute = (at) => toZonedDateTime(at, timeZone).minute;
      expect(start <= now && now < end && end - start <= 1.5 * HOUR_MS).toBe(true);
      expect([getMinute(start), getMinute(end)]).toEqual([getMinute(anchor), getMinute(anchor)]);
    });
    await fc.assert(property, { seed: 1, numRuns: 300 });
  },
);

test.for([
  ["a month on 31 January", { every: "month" }, "2027-01-31T12:00Z", "2027-01-01T00:00Z", "2027-02-01T00:00Z"],
  ["a week, from Monday", { every: "week" }, "2027-01-03T23:59Z", "2026-12-28T00:00Z", "2027-01-04T00:00Z"],
  [
    "a month from the 31st in a leap year",
    { every: "month", anchor: Date.parse("2027-01-31T09:00Z") },
    "2028-03-01T00:00Z",
    "2028-02-29T09:00Z",
    "2028-03-31T09:00Z",
  ],
  [
    "a year from 29 February",
    { every: "year", anchor: Date.parse("2024-02-29T09:00Z") },
    "2027-06-01T00:00Z",
    "2027-02-28T09:00Z",
    "2028-02-29T09:00Z",
  ],
  [
    "a year from its last millisecond",
    { every: "year", anchor: Date.parse("2025-12-31T23:59:59.999Z") },
    "2028-01-01T00:00Z",
    "2027-12-31T23:59:59.999Z",
    "2028-12-31T23:59:59.999Z",
  ],
  [
    "a day of 23 hours",
    { every: "day", timeZone: " america/new_york" },
    "2027-03-14T12:00Z",
    "2027-03-14T05:00Z",
    "2027-03-15T04:00Z",
  ],
  [
    "the repeated hour",
    { every: "hour", timeZone: "America/New_York" },
    "2027-11-07T06:10Z",
    "2027-11-07T06:00Z",
    "2027-11-07T07:00Z",
  ],
])("getPeriod returns the bounds of %s", ([, window, now, start, end]) => {
  expect(getWindowPeriod(window, Date.parse(now))).toEqual({ start: Date.parse(start), end: Date.parse(end) });
});

test("toCalendar returns equal calendars for anchors that start the same periods", () => {
  const createCalendar = (anchor) =>
    toCalendar({ every: "month", timeZone: "Europe/Paris", anchor: Date.parse(anchor) });
  expect(createCalendar("2027-01-15T10:00+01:00")).toEqual(createCalendar("2027-07-15T10:00+02:00"));
  expect(toCalendar({ every: "day", anchor: 1_750_222_681_271.6697 }).phase).toBe(17_881_271);
});
