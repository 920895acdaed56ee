import { getQuotient, mulAddDiv } from "../arithmetic.ts";
import type { Policy } from "../policy.ts";
import type { Algorithm } from "./algorithm.ts";
import {
  appendEntry,
  findIndexAfterTime,
  getPrefixSum,
  mergeEntries,
  removeRange,
  toEntries,
  type CumulativeLog,
} from "./cumulativeLog.ts";

/**
 * Each millisecond adds `rate` to the refill remainder `part`, and each `window` of it refills `batch` tokens (1 if
 * absent). So continuous refill has `rate = limit`, and interval refill has `rate = 1` and `batch = limit`.
 */
export type TokenBucketState = {
  at: number;
  used: number;
  part: number;
  rate: number;
  batch?: number;
  /**
   * Low-water marks: for the time of each hold, the lowest value of `used` since. A refund is capped at its mark,
   * because the rest of the charge has already been refilled.
   */
  lows?: CumulativeLog;
  /** When `rate` or `batch` last changed while there were `lows`. */
  rateChangedAt?: number;
};

const MAX_LOW_WATER_MARKS = 128;

export const tokenBucket: Algorithm<TokenBucketState> = {
  createState: ({ limit }, now) => ({ at: now, used: 0, part: 0, rate: limit }),

  getUsage(state, policy, now) {
    const source = withFastestRefill(state, policy);
    return subtractRefills(
      source,
      getQuotient(getRefillMs(source, policy, now), source.rate, source.part, policy.window),
    );
  },

  getTimeAtUsage: (state, policy, usage) => getTimeAtUsage(withFastestRefill(state, policy), policy, usage),

  getResetTime: (state, policy) => getTimeAtUsage(withFastestRefill(state, policy), policy, 0),

  getExpiry: (state, policy) => getTimeAtUsage(state, policy, 0),

  consume(state, policy, now, cost) {
    applyRefill(state, policy, now);
    state.used += cost;
  },

  createReceipt(state) {
    const lows = state.lows ?? [];
    state.lows = trimLowWaterMarks(appendEntry(lows, state.at, state.used - getPrefixSum(lows)));
    return state.at;
  },

  refund(state, { window }, amount, chargedAt) {
    if (!state.lows) return;
    const lowWaterMark = getLowWaterMark(state, state.lows, window, amount, chargedAt);
    const refundedAmount = Math.min(amount, lowWaterMark);
    removeRange(state.lows, lowWaterMark - refundedAmount, lowWaterMark);
    state.used -= refundedAmount;
    if (state.used === 0) state.part = 0;
  },
};

/**
 * Returns `state` with the higher of its own and `policy`'s limit, and with continuous refill if either has it.
 * The settings changed at an unknown time after the last write, and a refusal cannot record when. So a raise applies
 * at once, and a state never expires later than its own settings say, which is what the purge relies on.
 */
function withFastestRefill(state: TokenBucketState, policy: Policy): TokenBucketState {
  return hasRefillSettings(state, policy) ? state : mergeRefillSettings(state, policy);
}

function hasRefillSettings({ rate, batch }: TokenBucketState, { limit, stepped }: Policy): boolean {
  return stepped ? batch === limit : batch === undefined && rate === limit;
}

function mergeRefillSettings(state: TokenBucketState, { limit, window, stepped }: Policy): TokenBucketState {
  const { batch } = state;
  if (batch === undefined) return limit > state.rate ? { ...state, rate: limit } : state;
  if (stepped) return limit > batch ? { ...state, batch: limit } : state;
  const [tokens, part] = mulAddDiv(state.part, batch, 0, window);
  return { at: state.at, used: Math.max(0, state.used - tokens), part, rate: Math.max(limit, batch) };
}

function getRefillMs({ at }: TokenBucketState, { refillFrom }: Policy, now: number): number {
  return Math.max(0, now - Math.max(at, refillFrom));
}

function subtractRefills({ used, batch = 1 }: TokenBucketState, refillCount: number): number {
  return Math.max(0, used - refillCount * batch);
}

function getTimeAtUsage(state: TokenBucketState, policy: Policy, usage: number): number {
  const { at, used, part, rate, batch = 1 } = state;
  if (used <= usage) return at;
  const refillCount = Math.ceil((used - usage) / batch);
  // Adding `rate - 1` rounds the wait up.
  return Math.max(at, policy.refillFrom) + getQuotient(refillCount, policy.window, rate - 1 - part, rate);
}

/** Refills `state` up to `now`, and gives it the refill settings of `policy`. A full bucket keeps no remainder. */
export function applyRefill(state: TokenBucketState, policy: Policy, now: number): void {
  const source = withFastestRefill(state, policy);
  const refill = mulAddDiv(getRefillMs(source, policy, now), source.rate, source.part, policy.window);
  state.used = subtractRefills(source, refill[0]);
  state.part = state.used === 0 ? 0 : refill[1];
  state.at = Math.max(state.at, now);
  if (state.lows) removeRange(state.lows, state.used, Infinity);
  if (!hasRefillSettings(state, policy)) setRefillSettings(state, policy);
}

function setRefillSettings(state: TokenBucketState, { limit, stepped }: Policy): void {
  // The remainder of a continuous refill is a fraction of one token; that of an interval refill is elapsed ms.
  if (stepped && state.batch === undefined) state.part = Math.floor(state.part / limit);
  state.rate = stepped ? 1 : limit;
  if (stepped) state.batch = limit;
  else delete state.batch;
  if (state.lows) state.rateChangedAt = state.at;
}

/** Returns a lower bound on `used` since a charge of at least `amount` at `chargedAt`. Exact unless it was trimmed. */
function getLowWaterMark(
  { at, part, rate, batch = 1, rateChangedAt = 0 }: TokenBucketState,
  lows: CumulativeLog,
  window: number,
  amount: number,
  chargedAt: number,
): number {
  const nextIndex = findIndexAfterTime(lows, chargedAt);
  const recordedMark = getPrefixSum(lows, nextIndex);
  if (recordedMark >= amount || nextIndex === lows.length || chargedAt < rateChangedAt) return recordedMark;
  // The charge's mark may have been merged into the next one. Until that mark, only refill could reduce the charge.
  const countRefillsSince = (time: number): number => getQuotient(at - time, rate, window - 1 - part, window);
  const refilledAmount = (countRefillsSince(chargedAt) - countRefillsSince(lows[nextIndex]!)) * batch;
  return Math.max(recordedMark, Math.min(lows[nextIndex + 1]!, amount - refilledAmount));
}

/** Bounds `lows` by merging the smallest steps of its upper half, which refunds rarely reach, into their successors. */
export function trimLowWaterMarks(lows: CumulativeLog): CumulativeLog {
  const excessCount = lows.length / 2 - MAX_LOW_WATER_MARKS;
  if (excessCount <= 0) return lows;
  const mergedTimes = new Set(
    toEntries(lows)
      .slice(MAX_LOW_WATER_MARKS / 2, -1)
      .toSorted(([, a], [, b]) => a - b)
      .slice(0, excessCount)
      .map(([time]) => time),
  );
  return mergeEntries(lows, (index) => mergedTimes.has(lows[index]!));
}
