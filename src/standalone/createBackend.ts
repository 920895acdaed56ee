import { openBackend, type Backend, type BackendProvider, type LimiterConfig } from "./backend.ts";
import { LocalBackend } from "./localBackend.ts";
import { validateMethods } from "./options.ts";
import { AdapterStore } from "./storage/adapterStore.ts";
import { MemoryCounterStore, MemoryStorage } from "./storage/memoryStorage.ts";
import { checkInSpan, detectSdk, recordStorageOperation } from "./telemetry.ts";
import type { RateLimitStorage } from "./types.ts";

/** A `MemoryStorage`, a `RedisStorage`, a `ConvexStorage`, or a custom adapter. */
export type Storage = RateLimitStorage | BackendProvider;

export function validateStorage(storage: unknown): void {
  if (!(openBackend in Object(storage))) validateMethods("storage", storage, ["get", "set", "delete"]);
}

/** Assembles a limiter, for `createRateLimiter` and every middleware: the backend of `storage`, with telemetry. */
export function createBackend(config: LimiterConfig, storage: Storage = new MemoryStorage()): Backend {
  validateStorage(storage);
  const backend = openBackend in storage ? storage[openBackend](config) : createLocalBackend(config, storage);
  return {
    check: (request) => (detectSdk() ? checkInSpan(backend, config, request) : backend.check(request)),
    checkSync: (context, cost) => (detectSdk() ? undefined : backend.checkSync?.(context, cost)),
    reset: (target, signal) => backend.reset(target, signal),
    read: (target, signal) => backend.read(target, signal),
  };
}

function createLocalBackend(config: LimiterConfig, storage: RateLimitStorage): Backend {
  const { map, clock: storageClock } = MemoryStorage.getInternals(storage);
  const clock = config.clock ?? storageClock;
  const store = map ? new MemoryCounterStore(map, clock, recordStorageOperation) : new AdapterStore(storage, clock);
  return new LocalBackend({ ...config, clock }, store);
}
