// A model that recomputes the usage of a counter from the list of all its charges. Commits need not be in clock order,
// so a charge is dated by its own clock and evaluated at the latest one. That is a lower bound on the usage, and exact
// for a fixed window.
import { sum } from "../support/collections.ts";

export class History {
  #config;
  #charges = [];
  #rates = [];
  #window = { end: -Infinity };
  #latestTime = -Infinity;

  constructor(config) {
    this.#config = config;
  }

  get isEmpty() {
    return this.#charges.length === 0;
  }

  clampTime(time) {
    return Math.max(this.#latestTime, time);
  }

  /** Records a charge and returns it. Without a `limit`, the last one still applies. */
  addCharge(time, cost, limit) {
    const lastWriteTime = this.#latestTime;
    this.#latestTime = Math.max(lastWriteTime, time);
    if (this.#latestTime >= this.#window.end && !this.#config.refill) {
      this.#window = { end: this.#latestTime + this.#config.window };
    }
    // A bucket refills at the higher of the old and the new limit between the two writes.
    const lastLimit = this.#rates.at(-1)?.limit ?? 0;
    if (limit !== undefined && limit !== lastLimit) {
      this.#rates.push({ from: limit > lastLimit ? lastWriteTime : this.#latestTime, limit });
    }
    this.#charges.push({ time, cost, window: this.#window });
    return this.#charges.at(-1);
  }

  refund(charge, retainedCost) {
    charge.cost = retainedCost;
    charge.window.hasRefund = true;
  }

  /**
   * Interval refill is modelled as a fixed window that ends at the `resetAt` which the component reports. Returns false
   * if `end` differs from that of the current interval although no refund could have restarted it.
   */
  setIntervalEnd(time, end) {
    if (this.clampTime(time) >= this.#window.end) this.#window = { end };
    if (this.#window.hasRefund) this.#window.end = Math.min(this.#window.end, end);
    return end === this.#window.end || this.#window.hasRefund === true;
  }

  getUsage(time, limit = 0) {
    const { algorithm, refill, window } = this.#config;
    const now = this.clampTime(time);
    if (algorithm === "token-bucket" && !refill) return this.#getBucketUsage(now, limit);
    const isLive = (charge) => now < (algorithm === "sliding-window" ? charge.time + window : charge.window.end);
    return sum(this.#charges.filter(isLive).map(({ cost }) => cost));
  }

  #getBucketUsage(now, currentLimit) {
    const { window } = this.#config;
    const boundaries = [...this.#rates.map(({ from }) => from), this.#latestTime, now].map((time) => ({
      time,
      cost: 0,
    }));
    let [scaledUsage, lastTime] = [0, -Infinity];
    for (const { time, cost } of [...this.#charges, ...boundaries].toSorted((a, b) => a.time - b.time)) {
      const storedLimit = this.#rates.findLast(({ from }) => from <= lastTime)?.limit ?? 0;
      const rate = lastTime >= this.#latestTime ? Math.max(storedLimit, currentLimit) : storedLimit;
      if (scaledUsage > 0) scaledUsage = Math.max(0, scaledUsage - (time - lastTime) * rate);
      scaledUsage += cost * window;
      lastTime = time;
    }
    return Math.floor(scaledUsage / window);
  }
}
