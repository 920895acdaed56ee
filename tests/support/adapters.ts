import { MemoryStorage } from "../../src/standalone/index.ts";

export const yieldToEventLoop = () => new Promise((resolve) => setImmediate(resolve));

/** Returns an asynchronous get/set adapter. `entries` maps each key to its state as JSON text. */
export function createJsonAdapter() {
  const entries = new Map();
  return {
    entries,
    async get(key) {
      await yieldToEventLoop();
      return JSON.parse(entries.get(key) ?? "null");
    },
    async set(key, state, _ttl) {
      await yieldToEventLoop();
      entries.set(key, JSON.stringify(state));
    },
    async delete(key) {
      entries.delete(key);
    },
    async clear() {
      entries.clear();
    },
  };
}

/** Returns one process's adapter for the entries of `sharedAdapter`, with a compare-and-set `update`. */
export function createAtomicAdapter(sharedAdapter = createJsonAdapter()) {
  const { entries } = sharedAdapter;
  return {
    ...sharedAdapter,
    async update(key, change) {
      for (;;) {
        const expectedJson = entries.get(key);
        const write = change(JSON.parse(expectedJson ?? "null"));
        await yieldToEventLoop();
        if (entries.get(key) !== expectedJson) continue;
        if (write) entries.set(key, JSON.stringify(write.state));
        return;
      }
    },
  };
}

/** Returns an adapter whose `get` rejects with "connection lost". */
export const createFailingAdapter = () => ({
  ...createJsonAdapter(),
  get: () => Promise.reject(new Error("connection lost")),
});

/** Overrides `get`, so a limiter must use the adapter methods instead of the direct memory path. */
export class MemoryStorageSubclass extends MemoryStorage {
  override get(...args) {
    return super.get(...args);
  }
}
