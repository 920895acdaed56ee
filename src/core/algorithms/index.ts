import type { Policy } from "../policy.ts";
import type { Algorithm } from "./algorithm.ts";
import { fixedWindow, type FixedWindowState } from "./fixedWindow.ts";
import { slidingWindow, type SlidingWindowState } from "./slidingWindow.ts";
import { tokenBucket, type TokenBucketState } from "./tokenBucket.ts";

export type AlgorithmState = FixedWindowState | SlidingWindowState | TokenBucketState;

/** The algorithm is part of a counter's identity, so a state is only ever passed to the algorithm that created it. */
export function getAlgorithm({ algorithm }: Policy): Algorithm<AlgorithmState> {
  // Several times faster than a lookup by name, once a process uses more than one algorithm.
  return algorithm === "fixed-window" ? fixedWindow : algorithm === "sliding-window" ? slidingWindow : tokenBucket;
}
