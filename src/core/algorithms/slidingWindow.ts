import type { Policy } from "../policy.ts";
import type { Algorithm } from "./algorithm.ts";
import {
  appendEntry,
  dropEntriesBefore,
  findIndexAboveTotal,
  findIndexAfterTime,
  getPrefixSum,
  mergeEntries,
  removeRange,
  type CumulativeLog,
} from "./cumulativeLog.ts";

/** Hits before index `start` have expired. They are removed in bulk, so a check takes amortized constant time. */
export type SlidingWindowState = { at: number; start: number; hits: CumulativeLog };

/** An exact log: a hit at `t` counts until `t + window`. */
export const slidingWindow: Algorithm<SlidingWindowState> = {
  createState: (_policy, now) => ({ at: now, start: 0, hits: [] }),

  getUsage: ({ hits, start }, { window }, now) =>
    getPrefixSum(hits) - getPrefixSum(hits, findIndexAfterTime(hits, now - window, start)),

  getTimeAtUsage: ({ hits, start }, { window }, usage) =>
    hits[findIndexAboveTotal(hits, getPrefixSum(hits) - usage - 1, start)]! + window,

  getResetTime: getExpiry,

  getExpiry,

  consume(state, { window }, now, cost) {
    state.start = findIndexAfterTime(state.hits, now - window, state.start);
    if (state.start > 0 && state.start * 2 >= state.hits.length) dropExpiredHits(state);
    state.hits = appendEntry(state.hits, now, cost);
    state.at = now;
  },

  createReceipt: (state) => state.at,

  refund({ at, hits }, { window }, amount, chargedAt) {
    if (chargedAt + window <= at) return;
    // `compactHits` only moves a hit later, so the charge is at or after `chargedAt`.
    const earlierTotal = getPrefixSum(hits, findIndexAfterTime(hits, chargedAt - 1));
    removeRange(hits, earlierTotal, earlierTotal + amount);
  },
};

function getExpiry({ at, hits }: SlidingWindowState, { window }: Policy): number {
  return hits.length === 0 ? at : hits[hits.length - 2]! + window;
}

function dropExpiredHits(state: SlidingWindowState): void {
  state.hits = dropEntriesBefore(state.hits, state.start);
  state.start = 0;
}

const MAX_EXACT_HITS = 128;

/**
 * Bounds the size of the log, for hosts that transfer it. Above 128 live hits, those in the same hundredth of `window`
 * take the time of the last of them, so capacity returns up to 1% late and never early.
 */
export function compactHits(state: SlidingWindowState, window: number): void {
  state.start = findIndexAfterTime(state.hits, state.at - window, state.start);
  dropExpiredHits(state);
  const { hits } = state;
  if (hits.length <= 2 * MAX_EXACT_HITS) return;
  const getIntervalIndex = (index: number): number => Math.floor(hits[index]! / (Math.floor(window / 100) + 1));
  state.hits = mergeEntries(hits, (index) => getIntervalIndex(index) === getIntervalIndex(index + 2));
}
