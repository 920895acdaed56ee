import { afterEach, beforeEach, vi } from "vitest";
import { runSequentially } from "./collections.ts";
import { START_TIME } from "./time.ts";

/** Freezes the clock at `START_TIME` for each test of the calling file. `options` go to `vi.useFakeTimers`. */
export function useFrozenClock(options = {}) {
  beforeEach(() => void vi.useFakeTimers({ now: START_TIME, ...options }));
  afterEach(() => void vi.useRealTimers());
}

/** Moves the frozen clock by `ms`, which may be negative. Runs no timers. */
export const advanceTime = (ms) => vi.setSystemTime(Date.now() + ms);

/** As `runSequentially`, and advances the frozen clock by `intervalMs` after each call. */
export const runAtInterval = (count, intervalMs, operation) =>
  runSequentially(count, async (index) => {
    const result = await operation(index);
    advanceTime(intervalMs);
    return result;
  });
