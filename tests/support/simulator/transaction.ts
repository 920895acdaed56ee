// Optimistic transactions, after Convex's rules: one records the index intervals that it read,
// and fails to commit if a later commit wrote inside any of them.
import { getConvexSize } from "convex/values";
import {
  isAboveLowerBound,
  isBelowUpperBound,
  comparePrefix,
  getTableName,
  isInInterval,
  type Change,
  type Doc,
  type Interval,
  type Key,
  type Store,
} from "./store.ts";

export const createUsage = () => ({ calls: 0, ranges: 0, docsRead: 0, docsWritten: 0, bytesRead: 0, bytesWritten: 0 });
export type Usage = ReturnType<typeof createUsage>;

/** Runs at one instant against the committed state; its writes wait for `commit`. */
export class Transaction {
  readonly store: Store;
  readonly startPosition: number;
  readonly usage: Usage;
  writes = new Map<string, Doc | null>();
  private readonly ids = new Set<string>();
  private readonly intervals: Interval[] = [];

  constructor(store: Store, usage: Usage = createUsage()) {
    this.store = store;
    this.startPosition = store.log.length;
    this.usage = usage;
  }
  /** Returns false on a conflict outside `ignoredTable`. A transaction without writes always commits. */
  commit(ignoredTable?: string): boolean {
    if (this.writes.size === 0) return true;
    if (
      this.store.log.slice(this.startPosition).some((change) => change.table !== ignoredTable && this.dependsOn(change))
    )
      return false;
    for (const [id, doc] of this.writes) this.store.write(id, doc);
    return true;
  }
  private dependsOn({ table, before, after }: Change): boolean {
    return [before, after].some(
      (doc) =>
        doc &&
        (this.ids.has(doc._id) ||
          this.intervals.some((i) => i.index.table === table && isInInterval(i.index.getKey(doc), i))),
    );
  }
  find(id: string): Doc | null {
    this.ids.add(id);
    return (this.writes.has(id) ? this.writes.get(id) : this.store.docs.get(id)) ?? null;
  }
  get(id: string): Doc | null {
    this.usage.ranges++;
    const doc = this.find(id);
    return doc && this.recordRead(doc);
  }
  put(id: string, doc: Doc | null): void {
    this.usage.docsWritten++;
    const before = this.find(id);
    if (before) this.usage.bytesRead += getConvexSize(before); // patch, replace and delete read the document again
    if (doc) {
      this.usage.bytesWritten += getConvexSize(doc);
      for (const index of this.store.indexes.values())
        if (index.table === getTableName(id)) this.usage.bytesWritten += index.getEntrySize(doc);
    }
    this.writes.set(id, doc);
  }
  /** Adds to the read set only the part of `interval` that the caller iterates over. */
  *scan(interval: Interval, descending: boolean): Generator<Doc> {
    this.usage.ranges++;
    const [from, to] = descending ? (["upper", "lower"] as const) : (["lower", "upper"] as const);
    const unreadInterval = { ...interval };
    let readInterval: Interval | undefined;
    for (;;) {
      const entry = this.findFirst(unreadInterval, descending);
      if (!readInterval) this.intervals.push((readInterval = { ...interval }));
      readInterval[to] = entry ? { key: entry.key, inclusive: true } : interval[to];
      if (!entry) return;
      unreadInterval[from] = { key: entry.key, inclusive: false };
      this.usage.bytesRead += interval.index.getEntrySize(entry.doc);
      yield this.recordRead(entry.doc);
    }
  }
  private findFirst(interval: Interval, descending: boolean): { key: Key; doc: Doc } | undefined {
    const { index, lower, upper } = interval;
    const step = descending ? -1 : 1;
    let position = descending
      ? index.findPosition((k) => !isBelowUpperBound(k, upper)) - 1
      : index.findPosition((k) => isAboveLowerBound(k, lower));
    while (index.entries[position] && this.writes.has(index.entries[position].doc._id)) position += step;
    let firstEntry =
      index.entries[position] && isInInterval(index.entries[position].key, interval)
        ? index.entries[position]
        : undefined;
    for (const [id, doc] of this.writes) {
      if (!doc || getTableName(id) !== index.table) continue;
      const key = index.getKey(doc);
      if (isInInterval(key, interval) && (!firstEntry || comparePrefix(key, firstEntry.key) * step < 0))
        firstEntry = { key, doc };
    }
    return firstEntry;
  }
  private recordRead(doc: Doc): Doc {
    this.usage.docsRead++;
    this.usage.bytesRead += getConvexSize(doc);
    return doc;
  }
}
