import type { CounterKey } from "../../core/counter.ts";
import { MINUTE_MS, SECOND_MS } from "../../core/duration.ts";
import { RateLimiterError } from "../../core/errors.ts";
import { MonotonicClock } from "../clock.ts";
import { copyString, hashString, HashTable } from "./hashTable.ts";

const DEFAULT_MAX_SIZE = 1_000_000;
/** The number of entries that one sweep step or one eviction reads. */
const SCAN_SIZE = 1024;
/** One eviction deletes entries whose ranks are at most this far above the lowest, which amortizes its scan. */
const EVICTION_RANK_TOLERANCE = 1 / 16;
const MIN_SWEEP_INTERVAL_MS = 5 * SECOND_MS;
const MAX_SWEEP_INTERVAL_MS = 5 * MINUTE_MS;
const REQUESTS_PER_SWEEP = 5000;

/** How a group of entries expires and is evicted. Namespaces with equal `id` share their entries. */
export type Namespace<Value> = {
  readonly id: string;
  /** `map.hashId(id)`. */
  readonly seed: number;
  readTime(): number;
  getExpiry(value: Value): number;
  /** Returns the fraction of its quota that `value` uses, or `Infinity` if it must not be evicted. */
  getEvictionRank(value: Value, now: number): number;
};

type Entry<Value = unknown> = {
  readonly key: string;
  readonly tenantId: string | undefined;
  namespace: Namespace<Value>;
  value: Value;
};

/** A map of at most `maxSize` entries that deletes expired ones in the background, and when full evicts by rank. */
export class ExpiringMap {
  /** The default clock. It belongs to the map because every user of an entry must read the same time. */
  readonly clock: MonotonicClock = new MonotonicClock();
  readonly #maxSize: number;
  readonly #qps: number | undefined;
  readonly #seed = (Math.random() * 2 ** 30) | 0;
  #table = new HashTable<Entry>();
  #evictionCursor = 0;
  #requestCount = 0;
  #isSweepScheduled = false;

  constructor(maxSize = DEFAULT_MAX_SIZE, qps?: number) {
    this.#maxSize = maxSize;
    this.#qps = qps;
  }

  get size(): number {
    return this.#table.size;
  }

  hashId(id: string): number {
    return hashString(id, this.#seed);
  }

  /** Returns the entry, which may have expired. The caller may replace its `value`, and its `namespace` by an equal. */
  find<Value>(namespace: Namespace<Value>, key: string, tenantId?: string): Entry<Value> | undefined {
    this.#requestCount++;
    const slot = this.#findSlot(namespace, key, tenantId);
    return slot === 0 ? undefined : (this.#table.get(slot) as Entry<Value>);
  }

  /** Adds an entry that `find` did not find. Throws `RATE_STORAGE_ERROR` if the map is full and nothing is evictable. */
  add<Value>(namespace: Namespace<Value>, { key, tenantId }: CounterKey, value: Value): void {
    if (this.size >= this.#maxSize) this.#evictEntries();
    this.#table.add(hashKey(namespace, key, tenantId), {
      key: copyString(key),
      tenantId: tenantId && copyString(tenantId),
      namespace,
      value,
    });
    // No request rate has been measured yet, so the first sweep has the minimum interval.
    if (!this.#isSweepScheduled) this.#scheduleSweep(Infinity);
  }

  delete(namespace: Namespace<unknown>, { key, tenantId }: CounterKey): void {
    const slot = this.#findSlot(namespace, key, tenantId);
    if (slot !== 0) this.#table.delete(slot);
  }

  clear(): void {
    this.#table = new HashTable();
  }

  #findSlot(namespace: Namespace<unknown>, key: string, tenantId: string | undefined): number {
    const hash = hashKey(namespace, key, tenantId);
    let slot = 0;
    while ((slot = this.#table.findSlot(hash, slot)) !== 0) {
      const entry = this.#table.get(slot);
      if (entry.key === key && entry.tenantId === tenantId && entry.namespace.id === namespace.id) break;
    }
    return slot;
  }

  /** Ranks a sample on demand, so that a check, a refund and the passage of time need not maintain an order. */
  #evictEntries(): void {
    const { slots, cursor } = this.#table.scan(this.#evictionCursor, SCAN_SIZE);
    this.#evictionCursor = cursor;
    const readTime = createTimeReader();
    this.#deleteExpired(slots, readTime);
    if (this.size < this.#maxSize) return;

    const candidates = slots
      .map((slot) => {
        const { namespace, value } = this.#table.get(slot);
        return { slot, id: namespace.id, rank: namespace.getEvictionRank(value, readTime(namespace)) };
      })
      .filter(({ rank }) => rank < Infinity);
    if (candidates.length === 0) {
      throw new RateLimiterError(
        "RATE_STORAGE_ERROR",
        `memory is full of keys that are out of quota, which eviction would reset; raise maxSize (${this.#maxSize})`,
      );
    }
    // Evicts keys with no usage first, or else those of the limit with the most keys, so that other limits keep theirs.
    const unused = candidates.filter(({ rank }) => rank === 0);
    const groups = unused.length > 0 ? [unused] : Map.groupBy(candidates, ({ id }) => id).values();
    const largestGroup = [...groups].reduce((a, b) => (b.length > a.length ? b : a)).sort((a, b) => a.rank - b.rank);
    const maxRank = largestGroup[0]!.rank + EVICTION_RANK_TOLERANCE;
    const maxCount = Math.min(SCAN_SIZE / 2, Math.ceil(this.#maxSize / 256));
    for (const { slot, rank } of largestGroup.slice(0, maxCount)) if (rank <= maxRank) this.#table.delete(slot);
  }

  #deleteExpired(slots: number[], readTime: TimeReader): void {
    for (const slot of slots) {
      const { namespace, value } = this.#table.get(slot);
      if (namespace.getExpiry(value) <= readTime(namespace)) this.#table.delete(slot);
    }
  }

  #scheduleSweep(measuredQps: number): void {
    const targetIntervalMs = (REQUESTS_PER_SWEEP / (this.#qps ?? measuredQps)) * SECOND_MS;
    const intervalMs = Math.min(MAX_SWEEP_INTERVAL_MS, Math.max(MIN_SWEEP_INTERVAL_MS, targetIntervalMs));
    this.#isSweepScheduled = true;
    this.#requestCount = 0;
    setUnrefTimeout(() => this.#sweep(0, (this.#requestCount * SECOND_MS) / intervalMs), intervalMs);
  }

  /** Reads the table from `start`, one scan per turn of the event loop. An empty map has no timer. */
  #sweep(start: number, measuredQps: number): void {
    const { slots, cursor, isWrapped } = this.#table.scan(start, SCAN_SIZE);
    this.#deleteExpired(slots, createTimeReader());
    if (this.size === 0) {
      this.clear();
      this.#isSweepScheduled = false;
    } else if (isWrapped) this.#scheduleSweep(measuredQps);
    else setUnrefTimeout(() => this.#sweep(cursor, measuredQps), 0);
  }
}

function hashKey({ seed }: Namespace<unknown>, key: string, tenantId: string | undefined): number {
  return hashString(key, tenantId === undefined ? seed : hashString(tenantId, seed));
}

type TimeReader = (namespace: Namespace<unknown>) => number;

/** Reads the clock of each namespace once. */
function createTimeReader(): TimeReader {
  const times = new Map<Namespace<unknown>, number>();
  return (namespace) => times.getOrInsertComputed(namespace, readTimeOrZero);
}

/** A user's clock that throws fails its own checks. It must not crash a timer, or fail another limiter's check. */
function readTimeOrZero(namespace: Namespace<unknown>): number {
  try {
    return namespace.readTime();
  } catch {
    return 0;
  }
}

function setUnrefTimeout(callback: () => void, delayMs: number): void {
  // Outside Node a timer is a number, and does not keep the process alive.
  setTimeout(callback, delayMs).unref?.();
}
