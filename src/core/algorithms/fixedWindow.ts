import { getPeriod } from "../calendar.ts";
import type { Algorithm } from "./algorithm.ts";

export type FixedWindowState = {
  at: number;
  used: number;
  endsAt: number;
  /** The `endsAt` that the window opened with, if a new billing anchor has moved it since. */
  originalEndsAt?: number;
};

/** A window opens at its first request, or follows the calendar. Its usage expires when it ends. */
export const fixedWindow: Algorithm<FixedWindowState> = {
  createState: (_policy, now) => ({ at: now, used: 0, endsAt: now }),

  getUsage: (state, _policy, now) => (now < state.endsAt ? state.used : 0),

  getTimeAtUsage: (state) => state.endsAt,

  getResetTime: (state) => state.endsAt,

  getExpiry: (state) => state.endsAt,

  consume(state, { window, calendar }, now, cost) {
    if (now >= state.endsAt) {
      const previousId = getWindowId(state);
      state.used = 0;
      state.endsAt = calendar ? getPeriod(calendar, now).end : now + window;
      // After a shortened window, the next one can open with the same end. Its id must still be higher.
      if (state.originalEndsAt !== undefined) {
        state.originalEndsAt = state.endsAt > previousId ? undefined : previousId + 1;
      }
    }
    state.used += cost;
    state.at = now;
  },

  createReceipt: getWindowId,

  refund(state, _policy, amount, windowId) {
    if (getWindowId(state) === windowId) state.used = Math.max(0, state.used - amount);
  },
};

/** Identifies the current window among those of one counter. */
export function getWindowId(state: FixedWindowState): number {
  return state.originalEndsAt ?? state.endsAt;
}
