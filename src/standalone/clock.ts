import type { Clock } from "./types.ts";

/**
 * `Date.now()`, except that it keeps advancing when the system clock steps back. It follows `Date` forwards, so that
 * fake timers and a resumed machine behave as expected. For state in this process only: processes would disagree.
 */
export class MonotonicClock implements Clock {
  /** The ms by which this clock is ahead of `Date`: the sum of the steps so far. */
  offset = 0;
  #systemTime = -Infinity;
  #performanceTime = 0;

  now(): number {
    const systemTime = Date.now();
    // Under load most calls share their millisecond with the previous one, and so read only one clock.
    if (systemTime !== this.#systemTime) this.#synchronize(systemTime);
    return systemTime + this.offset;
  }

  #synchronize(systemTime: number): void {
    const performanceTime = performance.now();
    if (systemTime < this.#systemTime) {
      // Installing fake timers restarts `performance.now()`, so the difference can be negative.
      const elapsedMs = Math.max(0, Math.floor(performanceTime - this.#performanceTime));
      this.offset += this.#systemTime + elapsedMs - systemTime;
    }
    this.#systemTime = systemTime;
    this.#performanceTime = performanceTime;
  }
}
