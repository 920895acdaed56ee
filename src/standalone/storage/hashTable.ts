/** Each further entry in a chain costs a cache miss. */
const BUCKETS_PER_ENTRY = 2;

/**
 * A chained hash table that grows one bucket at a time (linear hashing), so that no insertion rehashes the table.
 * A native Map pauses for over 100 ms to rehash a million strings, is slower to look up a string that it has not
 * hashed before, such as a key read from a request, and cannot be sampled.
 *
 * Each entry has a slot, a positive integer; 0 ends a chain. The chains are in typed arrays, so that the garbage
 * collector visits entries in slot order, which is several times faster than in hash order.
 */
export class HashTable<Entry> {
  size = 0;
  readonly #entries: (Entry | undefined)[] = [undefined];
  /** For each slot, the hash of its entry and then the next slot in its chain or in the free list. */
  #links: Int32Array = new Int32Array(2);
  #firstFreeSlot = 0;
  /** The first slot of each chain. */
  #buckets: Int32Array = new Int32Array(1);
  #bucketCount = 1;
  /** The smallest `2^n - 1` that covers every bucket index. */
  #mask = 0;

  /** Returns the first slot, after `previousSlot` if given, whose entry has `hash`; or 0. */
  findSlot(hash: number, previousSlot = 0): number {
    let slot = previousSlot === 0 ? this.#buckets[this.#getBucketIndex(hash)]! : this.#links[2 * previousSlot + 1]!;
    while (slot !== 0 && this.#links[2 * slot] !== hash) slot = this.#links[2 * slot + 1]!;
    return slot;
  }

  /** `slot` must be in use. */
  get(slot: number): Entry {
    return this.#entries[slot]!;
  }

  add(hash: number, entry: Entry): void {
    this.size++;
    while (this.#bucketCount < this.size * BUCKETS_PER_ENTRY) this.#splitBucket();
    const slot = this.#firstFreeSlot || this.#entries.length;
    if (2 * slot === this.#links.length) this.#links = doubleArray(this.#links);
    this.#firstFreeSlot = this.#links[2 * slot + 1]!;
    this.#entries[slot] = entry;
    this.#links[2 * slot] = hash;
    this.#link(slot);
  }

  /** `slot` must be in use. */
  delete(slot: number): void {
    const links = this.#links;
    const index = this.#getBucketIndex(links[2 * slot]!);
    let previousSlot = this.#buckets[index]!;
    if (previousSlot === slot) this.#buckets[index] = links[2 * slot + 1]!;
    else {
      while (links[2 * previousSlot + 1] !== slot) previousSlot = links[2 * previousSlot + 1]!;
      links[2 * previousSlot + 1] = links[2 * slot + 1]!;
    }
    links[2 * slot + 1] = this.#firstFreeSlot;
    this.#firstFreeSlot = slot;
    this.#entries[slot] = undefined;
    this.size--;
  }

  /**
   * Returns the slots of about `entryCount` entries from bucket `cursor` on, wrapping around, and the next cursor.
   * Buckets are in hash order, so the entries are a uniform sample. `isWrapped` means that the last bucket was read.
   */
  scan(cursor: number, entryCount: number): { slots: number[]; cursor: number; isWrapped: boolean } {
    const end = cursor + Math.min(entryCount * BUCKETS_PER_ENTRY, this.#bucketCount);
    const slots: number[] = [];
    for (let index = cursor; index < end; index++) {
      const firstSlot = this.#buckets[index % this.#bucketCount]!;
      for (let slot = firstSlot; slot !== 0; slot = this.#links[2 * slot + 1]!) slots.push(slot);
    }
    return { slots, cursor: end % this.#bucketCount, isWrapped: end >= this.#bucketCount };
  }

  #getBucketIndex(hash: number): number {
    const index = hash & this.#mask;
    return index < this.#bucketCount ? index : index & (this.#mask >> 1);
  }

  #link(slot: number): void {
    const index = this.#getBucketIndex(this.#links[2 * slot]!);
    this.#links[2 * slot + 1] = this.#buckets[index]!;
    this.#buckets[index] = slot;
  }

  /** Appends a bucket, and redistributes the chain of the one that held its hashes. */
  #splitBucket(): void {
    const newIndex = this.#bucketCount++;
    if (newIndex > this.#mask) {
      this.#mask = this.#mask * 2 + 1;
      this.#buckets = doubleArray(this.#buckets);
    }
    const oldIndex = newIndex & (this.#mask >> 1);
    let slot = this.#buckets[oldIndex]!;
    this.#buckets[oldIndex] = 0;
    while (slot !== 0) {
      const nextSlot = this.#links[2 * slot + 1]!;
      this.#link(slot);
      slot = nextSlot;
    }
  }
}

function doubleArray(array: Int32Array): Int32Array {
  const doubled = new Int32Array(2 * array.length);
  doubled.set(array);
  return doubled;
}

/** Returns a 30-bit hash, which V8 stores without allocating. A secret `seed` keeps clients from choosing collisions. */
export function hashString(text: string, seed: number): number {
  let state = seed;
  for (let index = 0; index < text.length; index++) {
    state = Math.imul(state ^ text.charCodeAt(index), 0x9e3779b1);
    state ^= state >>> 15;
  }
  return state >>> 2;
}

/** V8 stores a shorter string flat, never as a reference to others. */
const MIN_SLICED_STRING_LENGTH = 13;

/** Returns a flat copy of `text`. In V8 a substring retains its parent, such as the header that a key was read from. */
export function copyString(text: string): string {
  return text.length < MIN_SLICED_STRING_LENGTH ? text : [text.slice(0, 1), text.slice(1)].join("");
}
