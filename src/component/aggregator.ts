// Adds usage events to history and meters, and schedules alerts. An event is deleted in the transaction that applies
// it, so each counts exactly once, however often the function is retried.
import type { FunctionHandle, WithoutSystemFields } from "convex/server";
import { internal } from "../../_generated/api.ts";
import type { Doc, Id } from "../../_generated/dataModel.ts";
import type { MutationCtx } from "../../_generated/server.ts";
import { getOrCreate } from "../core/maps.ts";
import type { ThresholdEvent } from "../core/metering.ts";
import type { UsageEvent } from "./usageEvents.ts";
import { addToHistory } from "./usageHistory.ts";

type Meter = WithoutSystemFields<Doc<"meters">>;

const RUN_INTERVAL_MS = 3000;
/** Requests insert at the end of the table, so a run that read the newest events would conflict with them. */
const MIN_EVENT_AGE_MS = 1000;
/** How long after its creation time an event may commit. A run rereads that much, instead of every tombstone. */
const MAX_COMMIT_DELAY_MS = 10_000;
/** A run's budget. It stays within Convex's 4,096 index ranges, 1,000 scheduled functions and 16 MiB of reads. */
const MAX_RUN_OPERATIONS = 2000;
const CHARACTERS_PER_OPERATION = 1000;

/** Replaces any running aggregator, which stops at its next run. */
export async function restartAggregator(ctx: MutationCtx, previous: Doc<"aggregators"> | null): Promise<void> {
  if (previous) await ctx.db.delete("aggregators", previous._id);
  const aggregatorId = await ctx.db.insert("aggregators", {});
  await ctx.scheduler.runAfter(RUN_INTERVAL_MS, internal.history.aggregate, { aggregatorId, from: 0 });
}

/** Applies a batch of the events created since `from`. Schedules the next run, or stops if no event remains. */
export async function runAggregator(
  ctx: MutationCtx,
  aggregatorId: Id<"aggregators">,
  from: number,
  now: number,
): Promise<void> {
  const { db } = ctx;
  if (!(await db.get("aggregators", aggregatorId))) return;
  const queryEvents = (start: number, end = Infinity) =>
    db
      .query("usageEvents")
      .withIndex("by_creation_time", (q) => q.gte("_creationTime", start).lt("_creationTime", end));

  const eventsByCounter = new Map<string, Doc<"usageEvents">[]>();
  const windowIds = new Set<string>();
  let operationCount = 0;
  for await (const event of queryEvents(from, now - MIN_EVENT_AGE_MS)) {
    getOrCreate(eventsByCounter, event.counterId, () => []).push(event);
    const { counterId, windowId, storedLimit } = event;
    const weight = Math.ceil(JSON.stringify(event).length / CHARACTERS_PER_OPERATION);
    const isNewWindow = windowIds.size < windowIds.add(`${counterId} ${windowId}`).size;
    operationCount += isNewWindow ? 5 * weight + 3 * (storedLimit.options.thresholds?.length ?? 0) : weight;
    if (operationCount >= MAX_RUN_OPERATIONS) break;
  }
  for (const events of eventsByCounter.values()) {
    await updateMeter(ctx, events);
    await addToHistory(db, events);
    for (const { _id } of events) await db.delete("usageEvents", _id);
  }

  const nextEvent = (await queryEvents(from).first()) ?? (await queryEvents(0).first());
  if (!nextEvent) return db.delete("aggregators", aggregatorId);
  await ctx.scheduler.runAfter(operationCount >= MAX_RUN_OPERATIONS ? 0 : RUN_INTERVAL_MS, internal.history.aggregate, {
    aggregatorId,
    from: Math.min(nextEvent._creationTime, now) - MAX_COMMIT_DELAY_MS,
  });
}

/** `events` are those of one counter, in order of creation. */
async function updateMeter(ctx: MutationCtx, events: readonly UsageEvent[]): Promise<void> {
  const { tenantId, key, counterId, storedLimit, at } = events.at(-1)!;
  const document = await ctx.db
    .query("meters")
    .withIndex("by_key", (q) => q.eq("tenantId", tenantId).eq("key", key).eq("counterId", counterId))
    .unique();
  const { windows = [], throttledUntil } = document ?? {};
  const meter: Meter = { tenantId, key, counterId, storedLimit, windows, throttledUntil };
  for (const event of events) {
    if (event.mayBeThrottled) meter.throttledUntil = Math.max(meter.throttledUntil ?? 0, event.resetAt);
    await countTowardsThresholds(ctx, meter, event);
  }
  // An event can arrive after one of the next window. The last window stays, since a new billing anchor may extend it.
  meter.windows = windows.filter((window) => window === windows.at(-1) || window.resetAt > at - MAX_COMMIT_DELAY_MS);
  await (document ? ctx.db.replace("meters", document._id, meter) : ctx.db.insert("meters", meter));
}

async function countTowardsThresholds(ctx: MutationCtx, { windows }: Meter, event: UsageEvent): Promise<void> {
  const { tenantId, key, windowId, amount, limit, resetAt } = event;
  const { name, thresholds, onThreshold } = event.storedLimit.options;
  // A rule has its own counter, and thresholds are fractions of the limit's own quota.
  if (!thresholds || windowId === undefined || event.storedLimit.ruleId !== undefined) return;
  let window = windows.find(({ id }) => id === windowId);
  if (!window) windows.push((window = { id: windowId, resetAt, used: 0, alerts: [] }));
  const usedBefore = window.used;
  window.used += amount;
  window.resetAt = resetAt;

  for (const threshold of thresholds.toSorted((a, b) => a - b)) {
    const alert = window.alerts.find((entry) => entry.threshold === threshold);
    const shouldAlert = !alert || (limit > alert.limit && usedBefore / limit < threshold);
    if (!shouldAlert || window.used / limit < threshold) continue;
    if (alert) alert.limit = limit;
    else window.alerts.push({ threshold, limit });
    const args: ThresholdEvent = { name: name!, key, tenantId, threshold, used: window.used, limit, resetAt };
    try {
      await ctx.scheduler.runAfter(0, onThreshold as FunctionHandle<"mutation">, args);
    } catch (error) {
      console.error(`onThreshold of the limit ${JSON.stringify(name)} could not be scheduled`, error);
    }
  }
}
