import { createCounter } from "../../src/core/counter.ts";
import { decide } from "../../src/core/decision.ts";
import { createPhase } from "../../src/core/snapshot.ts";
import { parsePolicy } from "./policy.ts";

/** Returns the first phase of a snapshot of the limit `options`, after `requests`, each given as `[time, cost]`. */
export function createPhaseAfter(options, ...requests) {
  const policy = parsePolicy(options);
  const counter = createCounter(policy, 0);
  for (const [time, cost] of requests) decide(counter, policy, time, cost);
  return createPhase(0, policy, counter);
}
