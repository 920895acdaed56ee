import type { Policy } from "../policy.ts";

/**
 * A rate limiting algorithm over a plain JSON state that records usage, never the remaining capacity.
 *
 * Times and amounts are integers. `now` is never before `state.at`, the time of the last write, because the caller
 * clamps it. Only `consume`, `createReceipt` and `refund` modify the state, and they do so in place.
 */
export interface Algorithm<State extends { at: number }> {
  createState(policy: Policy, now: number): State;
  /** Returns the units in use, which exceed the capacity after an overdraft or after the limit is lowered. */
  getUsage(state: State, policy: Policy, now: number): number;
  /** Returns when usage falls to `usage` if nothing is written. The current usage must be higher. */
  getTimeAtUsage(state: State, policy: Policy, usage: number): number;
  /** Returns when usage falls to 0 if nothing is written. */
  getResetTime(state: State, policy: Policy): number;
  /** Returns the time from which `state` is equivalent to a new one, whatever `policy.limit` is. */
  getExpiry(state: State, policy: Policy): number;
  /** Records `cost`, even above the capacity. */
  consume(state: State, policy: Policy, now: number, cost: number): void;
  /** Returns the refund token of the charge that was just consumed. */
  createReceipt(state: State): number;
  /** Refunds up to `amount` of a charge as of `state.at`, except for any part that had expired by then. */
  refund(state: State, policy: Policy, amount: number, receipt: number): void;
}
