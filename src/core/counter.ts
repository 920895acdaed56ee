import { getAlgorithm, type AlgorithmState } from "./algorithms/index.ts";
import { DAY_MS } from "./duration.ts";
import type { Policy } from "./policy.ts";

/** Identifies the owner of a counter. The policy supplies the rest of the counter's identity. */
export type CounterKey = { tenantId?: string; key: string };

/** The latest lock on a counter. */
export type Lock = {
  until: number;
  /** The number of consecutive locks, this one included. */
  count: number;
  /** The cost of the request that started the lock. 1 if absent. */
  cost?: number;
  /** The `until` of the lock before, which a refund restores. */
  previousUntil?: number;
};

/** The state of one key under one limit: plain JSON, which hosts store as it is. */
export type Counter = AlgorithmState & { lock?: Lock };

/** The remaining quota of a counter. */
export type Status = {
  /** The number of units that could be consumed now. */
  remaining: number;
  /** The epoch ms at which the full quota is available again, or null if nothing is in use. */
  resetAt: number | null;
  /** The limit that applies, after rules and tenant settings. */
  limit: number;
  /** The balance of purchased units, for a limit with `credits`. `remaining` includes it. */
  credits?: number;
  /** From `recordUsage` only: the key is under concurrent load, so `remaining` and `resetAt` are estimates. */
  approximate?: boolean;
};

/** How long after a lock ends its `count` still selects the next duration. */
const LOCK_HISTORY_MS = DAY_MS;

export function createCounter(policy: Policy, now: number): Counter {
  return getAlgorithm(policy).createState(policy, now);
}

/** Returns `now`, or the time of the counter's last write if the clock has stepped back since. */
export function clampTime(counter: Counter, now: number): number {
  return Math.max(now, counter.at);
}

export function getUsage(counter: Counter, policy: Policy, now: number): number {
  return getAlgorithm(policy).getUsage(counter, policy, clampTime(counter, now));
}

/** Returns the time from which `counter` is equivalent to a new one, so that a host may delete it. */
export function getCounterExpiry(counter: Counter, policy: Policy): number {
  const usageExpiry = getAlgorithm(policy).getExpiry(counter, policy);
  return counter.lock ? Math.max(usageExpiry, counter.lock.until + LOCK_HISTORY_MS) : usageExpiry;
}

/** Returns when the lock in force at `now` ends, or 0 if there is none. */
export function getLockExpiry(counter: Counter, now: number): number {
  return counter.lock && counter.lock.until > clampTime(counter, now) ? counter.lock.until : 0;
}

/** Returns when the lock or block in force at `now` ends, or 0 if there is none. */
export function getLockOrBlockExpiry(counter: Counter, policy: Policy, now: number): number {
  return Math.max(getLockExpiry(counter, now), policy.blockedUntil > now ? policy.blockedUntil : 0);
}

/** Locks `counter` for the next of `durations`, because a request of `cost` exhausted its quota at `now`. */
export function startLock(counter: Counter, durations: readonly number[], now: number, cost: number): void {
  const previous = counter.lock && now < counter.lock.until + LOCK_HISTORY_MS ? counter.lock : undefined;
  const count = previous?.count ?? 0;
  counter.lock = { until: now + durations[Math.min(count, durations.length - 1)]!, count: count + 1 };
  if (cost > 1) counter.lock.cost = cost;
  if (previous) counter.lock.previousUntil = previous.until;
}

/** Returns the refund token of the charge that was just consumed. */
export function createReceipt(counter: Counter, policy: Policy): number {
  return getAlgorithm(policy).createReceipt(counter);
}

/**
 * Refunds `amount` of the charge with `receipt`, and returns whether `counter` changed. `retainedCost` is the part of
 * the charge that stays. A lock that would not have started without the refunded units is removed.
 *
 * A refund applies at the time of the last write, so it reads no clock and moves no window or refill interval.
 */
export function refundCharge(
  counter: Counter,
  policy: Policy,
  amount: number,
  receipt: number,
  retainedCost = 0,
): boolean {
  const { at, lock } = counter;
  const usageBefore = getUsage(counter, policy, at);
  getAlgorithm(policy).refund(counter, policy, amount, receipt);
  const usage = getUsage(counter, policy, at);
  if (usage === usageBefore) return false;
  // Overlapping charges of equal cost are interchangeable, so any of them may stand for the one that started the lock.
  const lockCost = retainedCost > 0 && amount + retainedCost === lock?.cost ? retainedCost : (lock?.cost ?? 1);
  if (lock && lock.until > at && usage + lockCost <= policy.capacity) {
    counter.lock = lock.count > 1 ? { until: lock.previousUntil ?? at, count: lock.count - 1 } : undefined;
  }
  return true;
}
