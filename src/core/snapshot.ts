// A limit's state as a function of time. The browser, `previewCheck` and the server's `retryAfter` all use it.
import { createCounter, type Counter, type Status } from "./counter.ts";
import { createDecision, getRefusal, toStatus, type Decision, type Reason } from "./decision.ts";
import { getQuotaShortfall, toCreditRefusal, withCreditBalance } from "./metering.ts";
import { createPolicy, type Policy } from "./policy.ts";
import { parseTimestamp, validateCost } from "./validation.ts";

/** A policy and its counter, from `from` until the next phase. A phase ends when a block or a tenant setting expires. */
export type Phase = Pick<Policy, "algorithm" | "limit" | "capacity" | "window" | "maxWait"> & {
  from: number;
  stepped?: boolean;
  blockedUntil?: number;
  /** Nothing is refused: the limit is bypassed, or runs in shadow. */
  unlimited?: boolean;
  /** Absent if nothing has been consumed. */
  counter?: Counter;
  /** The credit balance, for a limit with `credits`. */
  credits?: number;
};

/** Everything needed to compute a quota at any time until the next write. The first phase is from 0. */
export type Snapshot = Phase[];

/** The remaining quota, and the decision that a request would get. */
export type Quota = Status & {
  /** Whether the request would be allowed now. */
  allowed: boolean;
  /** The maximum of `remaining`: a token bucket's burst size, or else `limit` plus any credits. */
  capacity: number;
  /** Why the request would be refused. */
  reason?: Reason;
  /** The ms until the request would be allowed. Absent if it would be now, or never. */
  retryAfter?: number;
};

/** Copies only the fields that the arithmetic needs, so that no name, rule or tenant setting reaches a browser. */
export function createPhase(from: number, policy: Policy, counter: Counter | null, credits?: number): Phase {
  const { algorithm, limit, capacity, window, maxWait, blockedUntil } = policy;
  const phase = { from, algorithm, limit, capacity, window, maxWait, stepped: policy.stepped || undefined };
  if (policy.shadow || policy.bypass) return { ...phase, unlimited: true };
  return { ...phase, blockedUntil, counter: counter ?? undefined, credits };
}

/**
 * Computes a quota from a snapshot.
 *
 * @param snapshot The result of the query from `limiter.watch`.
 * @param now The server's time, in epoch ms.
 * @param cost The cost of the request that `allowed`, `reason` and `retryAfter` describe.
 * @returns The remaining quota at `now`, and the decision that a request of `cost` would get.
 * @throws `RATE_INVALID_CONFIG` if `now` is not a timestamp or `cost` is not an integer from 0.
 */
export function quotaAt(snapshot: Snapshot, now: number, cost = 1): Quota {
  const phases = getPhasesFrom(snapshot, parseTimestamp("now", now));
  const [phase, ...laterPhases] = phases;
  const status = getCreditedStatus(...getPhaseState(phase, now), now, phase.credits);
  const quota: Quota = { allowed: true, ...status, capacity: phase.capacity + (phase.credits ?? 0) };
  const refusal = getPhaseRefusal(phase, now, validateCost(cost));
  if (!refusal) return quota;
  const { reason, retryAfter } = adjustRefusalForPhases(refusal, laterPhases, cost);
  return { ...quota, allowed: false, reason, ...(retryAfter !== undefined && { retryAfter }) };
}

/**
 * Finds when a display of `quotaAt(snapshot, now, cost)` next needs an update.
 *
 * @returns The epoch ms before which only `retryAfter` changes, or `Infinity`.
 * @throws As `quotaAt` does, whose parameters it takes.
 */
export function nextChangeAt(snapshot: Snapshot, now: number, cost = 1): number {
  const { remaining, resetAt, retryAfter = Infinity } = quotaAt(snapshot, now, cost);
  const [phase, nextPhase] = getPhasesFrom(snapshot, now);
  const nextUnitTime = getRetryTime([{ ...phase, maxWait: undefined }], now, remaining + 1);
  const lockedUntil = phase.counter?.lock?.until;
  const times = [now + retryAfter, nextUnitTime, resetAt, lockedUntil, phase.blockedUntil, nextPhase?.from];
  return Math.min(...times.map((time) => (time && time > now ? time : Infinity)));
}

/** Returns the status of `counter`, with a balance of `credits` if the limit has them. */
export function getCreditedStatus(counter: Counter, policy: Policy, now: number, credits: number | undefined): Status {
  const decision = createDecision(counter, policy, now, true);
  return credits === undefined ? toStatus(decision) : { ...toStatus(withCreditBalance(decision, credits)), credits };
}

/** Returns whether the wait of `refusal` is still running at `time`. */
export function isWaitingAt({ now, retryAfter = Infinity }: Decision, time: number | undefined): boolean {
  return time !== undefined && now + retryAfter >= time;
}

/** Recomputes a wait that outlasts its phase, because `laterPhases` may end it sooner, later or never. */
export function adjustRefusalForPhases(refusal: Decision, laterPhases: readonly Phase[], cost: number): Decision {
  if (!isWaitingAt(refusal, laterPhases[0]?.from)) return refusal;
  const retryTime = getRetryTime(laterPhases, refusal.now, cost);
  if (retryTime === Infinity) return { ...refusal, retryAfter: undefined };
  const reason = refusal.reason === "too-large" ? "limit" : refusal.reason;
  return { ...refusal, reason, retryAfter: retryTime - refusal.now };
}

/** Returns the phase in force at `now`, and those after it. */
function getPhasesFrom(snapshot: Snapshot, now: number): [Phase, ...Phase[]] {
  return snapshot.slice(snapshot.findLastIndex(({ from }) => from <= now)) as [Phase, ...Phase[]];
}

/** Returns the first time from `now` at which `phases` allow `cost`. */
function getRetryTime(phases: readonly Phase[], now: number, cost: number): number {
  for (const [index, phase] of phases.entries()) {
    const start = Math.max(now, phase.from);
    const refusal = getPhaseRefusal(phase, start, cost);
    const time = refusal ? start + (refusal.retryAfter ?? Infinity) : start;
    if (time < (phases[index + 1]?.from ?? Infinity)) return time;
  }
  return Infinity;
}

function getPhaseRefusal(phase: Phase, now: number, cost: number): Decision | undefined {
  const refusal = phase.unlimited ? undefined : getRefusal(...getPhaseState(phase, now), now, cost);
  const shortfall = getQuotaShortfall(refusal, cost);
  if (!refusal || !phase.credits || shortfall === 0) return refusal;
  return shortfall <= phase.credits ? undefined : toCreditRefusal(refusal, cost, phase.credits);
}

/** The policy fields that a phase omits matter only to a write. */
function getPhaseState(phase: Phase, now: number): [Counter, Policy] {
  const policy = createPolicy(phase);
  return [phase.counter ?? createCounter(policy, now), policy];
}
