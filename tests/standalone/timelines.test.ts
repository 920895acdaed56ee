import { test } from "vitest";
import { FixedWindow, SlidingWindow, TokenBucket } from "../../src/standalone/index.ts";
import { runTimeline, TIMELINES } from "../contract/timelines.ts";
import { createManualClock } from "../support/time.ts";

/** Returns `check(key, cost)` on the class for `algorithm`. */
function createClassCheck({ algorithm, limit, window }, clock) {
  if (algorithm === "token-bucket") {
    const bucketsByKey = new Map();
    const createBucket = () => new TokenBucket({ capacity: limit, refillRate: limit / window, clock });
    return (key, cost) => bucketsByKey.getOrInsertComputed(key, createBucket).consume(cost);
  }
  const limiter = new (algorithm === "fixed-window" ? FixedWindow : SlidingWindow)({ limit, windowMs: window, clock });
  return (key, cost) => limiter.check(key, cost);
}

// The limit of a class cannot change.
const timelines = TIMELINES.filter(({ steps }) => steps.every(({ limit }) => limit === undefined));

test.for(timelines)("the class for $title", async (timeline) => {
  const clock = createManualClock();
  const check = createClassCheck(timeline.config, clock);
  await runTimeline(timeline, ({ key, cost }, now) => {
    clock.time = now;
    return check(key, cost);
  });
});
