// Measures heap and ArrayBuffer bytes per key at a million keys, including the key's text. Requires --expose-gc.
import { RateLimiterMemory } from "rate-limiter-flexible";
import { createRateLimiter, type RateLimitAlgorithm } from "../../src/standalone/index.ts";

const KEY_COUNT = 1_000_000;

function getHeapBytes(): number {
  // An ArrayBuffer is freed one collection after it becomes unreachable.
  gc!();
  gc!();
  const { heapUsed, arrayBuffers } = process.memoryUsage();
  return heapUsed + arrayBuffers;
}

/** Stays reachable, so that nothing measured earlier is freed during a later measurement. */
const subjects: Record<string, (key: string) => unknown> = {};

const peer = new RateLimiterMemory({ points: 100, duration: 3600 });
subjects["rate-limiter-flexible"] = (key) => peer.consume(key);
const counts = new Map<string, number>();
subjects["a Map of numbers"] = (key) => counts.set(key, 1);
for (const algorithm of ["fixed-window", "sliding-window", "token-bucket"] satisfies RateLimitAlgorithm[]) {
  // The window is long enough that no counter expires during the run.
  const { check } = createRateLimiter({ defaultConfig: { limit: 100, window: "1d", algorithm } });
  subjects[algorithm] = (key) => check({ key });
}

console.log("\nBytes per key, at a million keys");
for (const [name, addKey] of Object.entries(subjects)) {
  const initialBytes = getHeapBytes();
  for (let index = 0; index < KEY_COUNT; index++) await addKey(`user:${index}`);
  console.log(`  ${name.padEnd(46)}${((getHeapBytes() - initialBytes) / KEY_COUNT).toFixed(0).padStart(7)}`);
}
