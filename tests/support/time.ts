export { DAY_MS, HOUR_MS, MINUTE_MS, SECOND_MS } from "../../src/core/duration.ts";

/** Not a multiple of any window, so that no test passes only because it is aligned with the epoch. */
export const START_TIME = Date.UTC(2027, 0, 4, 9, 30, 7, 123);

/** Returns a `Clock` that moves only when its `time` is assigned. */
export function createManualClock(time = START_TIME) {
  const clock = { time, now: () => clock.time };
  return clock;
}
