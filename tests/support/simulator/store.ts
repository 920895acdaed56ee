// Indexed documents, and the log of every change to them.
import { compareValues, getConvexSize, type Value } from "convex/values";

export type Doc = Record<string, Value> & { _id: string; _creationTime: number };
export type Key = (Value | undefined)[];
/** A bound compares as a prefix: every key that starts with `key` counts as equal to it. */
export type Bound = { key: Key; inclusive: boolean };
export type Interval = { index: Index; lower: Bound; upper: Bound };
export type Change = { id: string; table: string; before: Doc | null; after: Doc | null };

export function comparePrefix(key: Key, prefix: Key): number {
  for (let i = 0; i < prefix.length; i++) {
    const order = compareValues(key[i], prefix[i]);
    if (order !== 0) return order;
  }
  return 0;
}
export const isAboveLowerBound = (key: Key, bound: Bound): boolean =>
  comparePrefix(key, bound.key) >= (bound.inclusive ? 0 : 1);
export const isBelowUpperBound = (key: Key, bound: Bound): boolean =>
  comparePrefix(key, bound.key) <= (bound.inclusive ? 0 : -1);
export const isInInterval = (key: Key, { lower, upper }: Interval): boolean =>
  isAboveLowerBound(key, lower) && isBelowUpperBound(key, upper);

const getField = (doc: Doc, path: string): Value | undefined =>
  path.split(".").reduce<any>((value, name) => value?.[name], doc);
export const getTableName = (id: string): string => id.slice(id.indexOf(";") + 1);

export class Index {
  readonly table: string;
  readonly fields: string[];
  readonly entries: { key: Key; doc: Doc }[] = [];

  constructor(table: string, fields: string[]) {
    this.table = table;
    this.fields = [...fields, "_creationTime", "_id"];
  }
  getKey(doc: Doc): Key {
    return this.fields.map((field) => getField(doc, field));
  }
  /** Returns the billed bytes of a document's entry. The built-in index on creation time is free. */
  getEntrySize(doc: Doc): number {
    return this.fields.length > 2 ? getConvexSize(this.getKey(doc).map((value) => value ?? null)) : 0;
  }
  /** Returns the position of the first entry that satisfies `predicate`, which must be monotonic in the key. */
  findPosition(predicate: (key: Key) => boolean): number {
    let [low, high] = [0, this.entries.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (predicate(this.entries[middle].key)) high = middle;
      else low = middle + 1;
    }
    return low;
  }
  applyChange({ before, after }: Change): void {
    const getPosition = (key: Key): number => this.findPosition((k) => comparePrefix(k, key) >= 0);
    if (before) this.entries.splice(getPosition(this.getKey(before)), 1);
    if (after) {
      const key = this.getKey(after);
      this.entries.splice(getPosition(key), 0, { key, doc: after });
    }
  }
}

export class Store {
  readonly docs = new Map<string, Doc>();
  readonly indexes = new Map<string, Index>();
  readonly log: Change[] = [];
  nextId = 0;

  constructor(tables: { tableName: string; indexes: { indexDescriptor: string; fields: string[] }[] }[]) {
    for (const { tableName, indexes } of tables) {
      for (const { indexDescriptor, fields } of [{ indexDescriptor: "by_creation_time", fields: [] }, ...indexes]) {
        this.indexes.set(`${tableName}.${indexDescriptor}`, new Index(tableName, fields));
      }
    }
  }
  write(id: string, after: Doc | null): void {
    const change = { id, table: getTableName(id), before: this.docs.get(id) ?? null, after };
    for (const index of this.indexes.values()) if (index.table === change.table) index.applyChange(change);
    if (after) this.docs.set(id, after);
    else this.docs.delete(id);
    this.log.push(change);
  }
  getDocuments(table: string): any[] {
    return [...this.docs.values()].filter(({ _id }) => getTableName(_id) === table);
  }
}
