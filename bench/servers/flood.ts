// Sends distinct keys through the default storage. Run it with a heap cap: --max-old-space-size=512.
import assert from "node:assert/strict";
import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import { getHeapStatistics } from "node:v8";
import { createRateLimiter, MemoryStorage } from "../../src/standalone/index.ts";

const MILLION = 1_000_000;
const KEYS_PER_TURN = 100;

const storage = new MemoryStorage();
const { check } = createRateLimiter({ defaultConfig: { limit: 5, window: "1h" }, storage });

/** The CPU time of this thread in ms, which other processes on the machine do not inflate. */
function readCpuTime(): number {
  const { user, system } = process.threadCpuUsage();
  return (user + system) / 1000;
}

async function measureFlood(title: string, firstIndex: number, keyCount: number): Promise<void> {
  const startCpuTime = readCpuTime();
  let [cpuTime, wallTime] = [startCpuTime, performance.now()];
  let [longestCpuMs, longestWallMs, peakHeapBytes] = [0, 0, 0];
  for (let index = firstIndex; index < firstIndex + keyCount; index++) {
    await check({ key: `user:${index}` });
    if (index % KEYS_PER_TURN > 0) continue;
    // The expiry sweep runs between turns, so it is timed too.
    await yieldToEventLoop();
    longestCpuMs = Math.max(longestCpuMs, -cpuTime + (cpuTime = readCpuTime()));
    longestWallMs = Math.max(longestWallMs, -wallTime + (wallTime = performance.now()));
    if (index % 10_000 === 0) peakHeapBytes = Math.max(peakHeapBytes, getHeapStatistics().used_heap_size);
  }
  const nsPerKey = ((cpuTime - startCpuTime) * MILLION) / keyCount;
  console.log(`\n${title}
  ${nsPerKey.toFixed(0)} ns of CPU per key, ${storage.size} keys stored, peak heap ${(peakHeapBytes / 2 ** 20).toFixed(0)} MiB
  longest turn of ${KEYS_PER_TURN} checks: ${longestCpuMs.toFixed(1)} ms of CPU, ${longestWallMs.toFixed(1)} ms elapsed`);
}

await check({ key: "exhausted" }, { cost: 5 });
await measureFlood("A million new keys into an empty storage", 0, MILLION);
await measureFlood("Two million more, with eviction", MILLION, 2 * MILLION);
assert.equal((await check({ key: "exhausted" })).allowed, false, "the flood evicted a key that was out of quota");
