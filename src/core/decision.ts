// Stage 4, decide, for one counter.
import { getAlgorithm } from "./algorithms/index.ts";
import { getPeriod, type Calendar } from "./calendar.ts";
import {
  clampTime,
  getLockExpiry,
  getLockOrBlockExpiry,
  getUsage,
  startLock,
  type Counter,
  type Status,
} from "./counter.ts";
import type { Policy } from "./policy.ts";

/** Why a request was refused. `"too-large"` is a cost above the capacity. */
export type Reason = "limit" | "lockout" | "blocked" | "too-large";

/** The result of a check. */
export type Result = {
  /** Whether the request may proceed. */
  allowed: boolean;
  /** The number of units that could be consumed now. */
  remaining: number;
  /** The epoch ms at which the full quota is available again. */
  resetAt: number;
  /** The limit that applied, after rules and tenant settings. */
  limit: number;
  /** In ms. For a calendar window, the length of the current period. */
  window: number;
  /** The name of the limit, if it has one. */
  name?: string;
  /** Why the request was refused. */
  reason?: Reason;
  /** The ms until the same request would be allowed. Absent if it never would. */
  retryAfter?: number;
  /** If an allowed request left nothing: the epoch ms at which one unit is available, if that is before `resetAt`. */
  nextUnitAt?: number;
  /** The epoch ms at which the key's lock ends. */
  lockedUntil?: number;
  /** With `maxWait`: the ms to wait before doing the work. */
  delay?: number;
  /** With `hold`: the id to pass to `settle`. */
  holdId?: string;
  /** With `credits`: the balance of purchased units. `remaining` includes it. */
  credits?: number;
  /** The key is under concurrent load, so `remaining` and `resetAt` are estimates. */
  approximate?: boolean;
  /** A rule exempted the request, and nothing was counted. */
  bypassed?: boolean;
  /** A shadow limit or rule would have refused the request. */
  wouldRefuse?: boolean;
};

/** The internal result. Each host converts it to its public one in stage 6. */
export type Decision = Result & {
  /** The time of the decision, on the clock of `resetAt`. */
  now: number;
  /** The number of units recorded. The counter changed if and only if it is above 0. */
  consumed: number;
  /** Absent if Convex decided remotely. */
  policy?: Policy;
};

/** Decides one request, and consumes `cost` from `counter` in place if it is within capacity. */
export function decide(counter: Counter, policy: Policy, now: number, cost: number): Decision {
  const usage = getUsage(counter, policy, now);
  if (policy.bypass) return consume(counter, policy, now, 0, usage);
  const refusal = getRefusal(counter, policy, now, cost, usage);
  if (refusal === undefined) return consume(counter, policy, now, cost, usage);
  return policy.shadow ? { ...consume(counter, policy, now, 0, usage), wouldRefuse: true } : refusal;
}

/** Returns the refusal of a request of `cost`, or undefined if it can be allowed. Does not modify `counter`. */
export function getRefusal(
  counter: Counter,
  policy: Policy,
  now: number,
  cost: number,
  usage = getUsage(counter, policy, now),
): Decision | undefined {
  const isWithinCapacity = usage + cost <= policy.capacity || cost === 0;
  if (isWithinCapacity && !hasLockOrBlock(counter, policy)) return undefined;
  const retryTime = Math.max(
    isWithinCapacity ? now : getAvailableTime(counter, policy, now, cost),
    getLockOrBlockExpiry(counter, policy, now),
  );
  if (retryTime <= now) return undefined;

  const refusal = createDecision(counter, policy, now, false, usage);
  if (policy.blockedUntil > now) refusal.reason = "blocked";
  else if (cost > policy.capacity) refusal.reason = "too-large";
  else refusal.reason = refusal.lockedUntil === undefined ? "limit" : "lockout";
  if (retryTime < Infinity) refusal.retryAfter = retryTime - now;
  return refusal;
}

/** Records `cost` in `counter`, even above the capacity. Starts a lock if the same cost would now be refused. */
export function consume(
  counter: Counter,
  policy: Policy,
  now: number,
  cost: number,
  usageBefore = getUsage(counter, policy, now),
): Decision {
  const usage = usageBefore + cost;
  if (cost > 0) getAlgorithm(policy).consume(counter, policy, clampTime(counter, now), cost);
  if (cost > 0 && usage + cost > policy.capacity) return handleExhaustion(counter, policy, now, cost, usage);
  const decision = createDecision(counter, policy, now, true, usage);
  decision.consumed = cost;
  if (policy.maxWait !== undefined) decision.delay = 0;
  return decision;
}

/** Completes a `consume` that leaves less than `cost`: starts the lock, and reports `delay` and `nextUnitAt`. */
function handleExhaustion(counter: Counter, policy: Policy, now: number, cost: number, usage: number): Decision {
  const { capacity, lockout, maxWait } = policy;
  if (lockout && getLockOrBlockExpiry(counter, policy, now) === 0) startLock(counter, lockout, counter.at, cost);
  const decision = createDecision(counter, policy, now, true, usage);
  const getTimeAtUsage = (target: number): number =>
    usage > target ? getAlgorithm(policy).getTimeAtUsage(counter, policy, target) : now;
  decision.consumed = cost;
  if (maxWait !== undefined) decision.delay = getTimeAtUsage(capacity) - now;
  if (decision.remaining === 0) {
    const nextUnitAt = Math.max(getTimeAtUsage(capacity - 1), getLockOrBlockExpiry(counter, policy, now));
    if (nextUnitAt < decision.resetAt) decision.nextUnitAt = nextUnitAt;
  }
  return decision;
}

/** Returns when a `cost` that exceeds the remaining capacity is allowed. With `maxWait` that can be `now`. */
function getAvailableTime(counter: Counter, policy: Policy, now: number, cost: number): number {
  const { capacity, maxWait } = policy;
  if (cost > capacity) return Infinity;
  const algorithm = getAlgorithm(policy);
  let high = algorithm.getTimeAtUsage(counter, policy, capacity - cost);
  if (maxWait === undefined) return high;

  // A bucket changes to a lowered refill rate when it is written, so the delay is that of a copy after the write.
  const isWithinMaxWait = (time: number): boolean => {
    const copy = { ...counter, lows: undefined };
    algorithm.consume(copy, policy, clampTime(counter, time), cost);
    return algorithm.getTimeAtUsage(copy, policy, capacity) - time <= maxWait;
  };
  let low = Math.max(now, high - maxWait);
  if (isWithinMaxWait(low)) return low;
  while (high - low > 1) {
    const middle = Math.floor((low + high) / 2);
    if (isWithinMaxWait(middle)) high = middle;
    else low = middle;
  }
  return high;
}

/** Describes `counter` at `now`. Every decision starts here. Rare cases are separate, so that V8 inlines it. */
export function createDecision(
  counter: Counter,
  policy: Policy,
  now: number,
  allowed: boolean,
  usage = getUsage(counter, policy, now),
): Decision {
  const decision: Decision = {
    allowed,
    remaining: Math.max(0, policy.capacity - usage),
    resetAt: usage > 0 ? getAlgorithm(policy).getResetTime(counter, policy) : now,
    limit: policy.limit,
    window: policy.calendar === undefined ? policy.window : getPeriodLength(policy.calendar, clampTime(counter, now)),
    name: policy.name,
    now,
    consumed: 0,
    policy,
  };
  if (hasLockOrBlock(counter, policy)) reportLockOrBlock(decision, counter, policy);
  if (policy.bypass) decision.bypassed = true;
  return decision;
}

/** Returns whether there is a lock or a block, which may have ended. */
function hasLockOrBlock(counter: Counter, policy: Policy): boolean {
  return counter.lock !== undefined || policy.blockedUntil !== 0;
}

function reportLockOrBlock(decision: Decision, counter: Counter, policy: Policy): void {
  const unavailableUntil = getLockOrBlockExpiry(counter, policy, decision.now);
  if (unavailableUntil === 0) return;
  decision.remaining = 0;
  if (unavailableUntil < Infinity) decision.resetAt = Math.max(decision.resetAt, unavailableUntil);
  const lockedUntil = getLockExpiry(counter, decision.now);
  if (lockedUntil > 0) decision.lockedUntil = lockedUntil;
}

function getPeriodLength(calendar: Calendar, now: number): number {
  const { start, end } = getPeriod(calendar, now);
  return end - start;
}

export function getStatus(counter: Counter, policy: Policy, now: number): Status {
  return toStatus(createDecision(counter, policy, now, true));
}

export function toStatus({ remaining, resetAt, limit, now }: Decision): Status {
  return { remaining, resetAt: resetAt > now ? resetAt : null, limit };
}

/** Returns the refusal with the longest `retryAfter`. One without `retryAfter` counts as the longest. */
export function findLongestRefusal<T extends Result>(results: readonly T[]): T | undefined {
  const getWait = ({ retryAfter = Number.MAX_VALUE }: Result): number => retryAfter;
  return results.filter(({ allowed }) => !allowed).toSorted((a, b) => getWait(b) - getWait(a))[0];
}
