// Writes and reads the `usageHistory` table.
import type { DatabaseReader, DatabaseWriter } from "../../_generated/server.ts";
import { findIndexAfterTime, fromEntries, getPrefixSum, type LogEntry } from "../core/algorithms/cumulativeLog.ts";
import { getPeriod, toCalendar, validateRecentTimestamp, type Period } from "../core/calendar.ts";
import type { CounterKey } from "../core/counter.ts";
import { DAY_MS, parseDuration } from "../core/duration.ts";
import { createValueError } from "../core/errors.ts";
import { getOrCreate } from "../core/maps.ts";
import { parseTimeZone } from "../core/timeZone.ts";
import { parseTimestamp } from "../core/validation.ts";
import { MIN_HOLD_MS } from "./request.ts";
import { HISTORY_INTERVAL_MS, type UsageEvent } from "./usageEvents.ts";

/** A result must fit one Convex array of 8,192 items, and the computation one query. */
const MAX_RANGE_DAYS = { hour: 100, day: 410 };

const MAX_EXPIRED_HOLDS = 1000;

type HistoryQuery = CounterKey & {
  name: string;
  from: number;
  to: number;
  interval: "hour" | "day";
  timeZone?: string;
};

function queryDays(db: DatabaseReader, { tenantId, key }: CounterKey, name: string, from: number, to: number) {
  return db.query("usageHistory").withIndex("by_key", (q) =>
    q
      .eq("tenantId", tenantId)
      .eq("key", key)
      .eq("name", name)
      .gt("dayStart", from - DAY_MS)
      .lt("dayStart", to),
  );
}

/** `events` are those of one counter. */
export async function addToHistory(db: DatabaseWriter, events: readonly UsageEvent[]): Promise<void> {
  const eventsByDay = new Map<number, UsageEvent[]>();
  for (const event of events) {
    if (event.amount === 0 || event.storedLimit.options.history === undefined) continue;
    const dayStart = event.at - (event.at % DAY_MS);
    getOrCreate(eventsByDay, dayStart, () => []).push(event);
  }
  for (const [dayStart, dayEvents] of eventsByDay) {
    const { tenantId, key, storedLimit } = dayEvents.at(-1)!;
    const name = storedLimit.options.name!;
    const document = await queryDays(db, { tenantId, key }, name, dayStart, dayStart + 1).unique();
    const amounts = document?.amounts ?? [];
    for (const { at, amount } of dayEvents) {
      const index = Math.floor((at - dayStart) / HISTORY_INTERVAL_MS);
      while (amounts.length <= index) amounts.push(0);
      amounts[index]! += amount;
    }
    const expiresAt =
      dayStart + amounts.length * HISTORY_INTERVAL_MS + parseDuration("history", storedLimit.options.history);
    if (document) await db.patch("usageHistory", document._id, { amounts, expiresAt });
    else await db.insert("usageHistory", { tenantId, key, name, dayStart, amounts, expiresAt });
  }
}

/** Returns the usage of each local hour or day that overlaps the range from `from` up to but not including `to`. */
export async function readUsageHistory(
  db: DatabaseReader,
  query: HistoryQuery,
  now: number,
): Promise<{ start: number; used: number }[]> {
  const [from, to] = [parseTimestamp("from", query.from), parseTimestamp("to", query.to)];
  validateRecentTimestamp("to", to);
  if (to < from) throw createValueError("to", `must not be before from (${from})`, to);
  if (to - from > MAX_RANGE_DAYS[query.interval] * DAY_MS) {
    throw createValueError(
      "to",
      `must be at most ${MAX_RANGE_DAYS[query.interval]} days after from (${from}) with interval "${query.interval}"`,
      to,
    );
  }
  const calendar = toCalendar({ every: query.interval, timeZone: parseTimeZone("timeZone", query.timeZone) });
  const periods: Period[] = [];
  for (let time = from; time < to; time = periods.at(-1)!.end) periods.push(getPeriod(calendar, time));
  if (periods.length === 0) return [];

  const [rangeStart, rangeEnd] = [periods[0]!.start, periods.at(-1)!.end];
  const days = await queryDays(db, query, query.name, rangeStart, rangeEnd).collect();
  const usageLog = fromEntries([
    ...days.flatMap(({ dayStart, amounts }) =>
      amounts.flatMap((amount, index): LogEntry[] =>
        amount > 0 ? [[dayStart + index * HISTORY_INTERVAL_MS, amount]] : [],
      ),
    ),
    ...(await readExpiredHolds(db, query, rangeStart, now)),
  ]);
  const getUsageBefore = (time: number): number => getPrefixSum(usageLog, findIndexAfterTime(usageLog, time - 1));
  return periods.map(({ start, end }) => ({ start, used: getUsageBefore(end) - getUsageBefore(start) }));
}

/** An expired hold counts at its estimate. The daily purge records that, and until then it is read here. */
async function readExpiredHolds(
  db: DatabaseReader,
  { tenantId, key, name }: HistoryQuery,
  from: number,
  now: number,
): Promise<LogEntry[]> {
  const holds = await db
    .query("holds")
    .withIndex("by_key", (q) =>
      q
        .eq("tenantId", tenantId)
        .eq("key", key)
        .gte("_creationTime", from)
        .lt("_creationTime", now - MIN_HOLD_MS),
    )
    .take(MAX_EXPIRED_HOLDS);
  return holds
    .filter(
      ({ storedLimit, expiresAt }) =>
        now > expiresAt && storedLimit?.options.name === name && storedLimit.options.history,
    )
    .map(({ _creationTime, cost }) => [Math.floor(_creationTime), cost]);
}
