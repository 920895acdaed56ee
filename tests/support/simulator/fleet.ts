// Simulates servers that each keep one batch in flight.
import { setImmediate as yieldToEventLoop } from "node:timers/promises";
import { createArray } from "../collections.ts";
import { Backend, EPOCH } from "./backend.ts";
import { createSeededRandom } from "./random.ts";

const ROUND_TRIP_MS = 20;
const CONFLICT_MESSAGE =
  'Documents read from or written to the "counters" table changed while this mutation was being run';

/**
 * `runBatch(items, runTransaction)` executes one batch. `selectKey(index, random)` returns the key of a batch's item,
 * or undefined for a new key.
 */
export async function runFleet({ runBatch, serverCount, batchSize, selectKey, durationMs, limit = 1e9 }) {
  const backend = new Backend();
  const random = createSeededRandom(7);
  const stats = { checkCount: 0, failureCount: 0, transactionCount: 0, batchDurationsMs: [], allowedKeys: [] };
  let newKeyCount = 0;

  // Virtual time must not advance until the continuation has run.
  const scheduleResume = (time, resume) => backend.enqueue(time, () => (resume(), yieldToEventLoop()));
  const sleep = (ms) => new Promise((resolve) => scheduleResume(backend.now + ms, resolve));

  function runTransaction(items) {
    stats.transactionCount++;
    const { promise, resolve, reject } = Promise.withResolvers();
    backend.submit(backend.now, "fleet:checkEach", { limits: items.map((item) => JSON.stringify(item)) }, (outcome) =>
      scheduleResume(backend.now, () =>
        outcome.value ? resolve(outcome.value) : reject(outcome.error ?? new Error(CONFLICT_MESSAGE)),
      ),
    );
    return promise;
  }

  async function runServer() {
    await sleep(random() * ROUND_TRIP_MS);
    while (backend.now < EPOCH + durationMs) {
      const keys = createArray(batchSize, (index) => selectKey(index, random) ?? `new${newKeyCount++}`);
      const sentAt = backend.now;
      const items = keys.map((key) => ({ name: "api", key, limit, window: "1h" }));
      const results = await runBatch(items, runTransaction);
      await sleep(ROUND_TRIP_MS);
      stats.batchDurationsMs.push(backend.now - sentAt);
      stats.checkCount += results.length;
      stats.failureCount += results.filter(({ error }) => error).length;
      stats.allowedKeys.push(...keys.filter((_, index) => results[index].allowed));
    }
  }

  await Promise.all([...createArray(serverCount, runServer), backend.drain()]);
  return stats;
}
