// The request side of history and thresholds: a request inserts an event, which conflicts with nothing.
import type { WithoutSystemFields } from "convex/server";
import { internal } from "../../_generated/api.ts";
import type { Doc } from "../../_generated/dataModel.ts";
import type { MutationCtx } from "../../_generated/server.ts";
import { getWindowId } from "../core/algorithms/fixedWindow.ts";
import type { Counter } from "../core/counter.ts";
import type { Decision } from "../core/decision.ts";
import { isMetered } from "../core/metering.ts";
import type { SavedHead } from "./counterHandle.ts";
import type { ResolvedRequest } from "./request.ts";

export type UsageEvent = WithoutSystemFields<Doc<"usageEvents">>;

/** The resolution of history. The offset of every time zone is a multiple of it. */
export const HISTORY_INTERVAL_MS = 900_000;

export function findWindowId(counter: Counter | undefined): number | undefined {
  return counter && "endsAt" in counter ? getWindowId(counter) : undefined;
}

/** Returns the event for an allowed request to a metered limit. A hold is not settled usage, but it can throttle. */
export function createUsageEvent(
  request: ResolvedRequest,
  decision: Decision,
  head: SavedHead,
): UsageEvent | undefined {
  const { counterKey, storedLimit, cost, hold, laterPolicies, isRecordedUsage } = request;
  const { now, remaining, credits = 0, limit, resetAt } = decision;
  if (!storedLimit || !isMetered(storedLimit.options) || (cost === 0 && !isRecordedUsage)) return undefined;
  const amount = hold ? 0 : cost;
  // The expiry of a temporary setting can exhaust a key without any further write.
  const usage = request.enforced.capacity - (remaining - credits);
  const isExhaustedLater = laterPolicies.some(({ from, policy }) => from < resetAt && usage >= policy.capacity);
  const mayBeThrottled = remaining === 0 || isExhaustedLater || undefined;
  if (amount === 0 && !mayBeThrottled) return undefined;
  const windowId = findWindowId(head.counter);
  return { ...counterKey, storedLimit, counterId: head.id, at: now, amount, limit, resetAt, windowId, mayBeThrottled };
}

/** Inserts `events`, merging those of one counter, and starts the aggregator unless it is running. */
export async function saveUsageEvents(ctx: MutationCtx, events: readonly UsageEvent[]): Promise<void> {
  if (events.length === 0) return;
  const mergedEvents = new Map<string, UsageEvent>();
  for (const event of events) {
    const id = `${event.counterId} ${event.windowId} ${Math.floor(event.at / HISTORY_INTERVAL_MS)}`;
    const { amount = 0, mayBeThrottled } = mergedEvents.get(id) ?? {};
    mergedEvents.set(id, {
      ...event,
      amount: amount + event.amount,
      mayBeThrottled: mayBeThrottled ?? event.mayBeThrottled,
    });
  }
  for (const event of mergedEvents.values()) await ctx.db.insert("usageEvents", event);
  // This read conflicts with an aggregator that stops, so no event is left without one.
  if (!(await ctx.db.query("aggregators").first()))
    await ctx.scheduler.runAfter(0, internal.history.startAggregator, {});
}
