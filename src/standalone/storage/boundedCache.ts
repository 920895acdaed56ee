const ENTRY_OVERHEAD = 128;

/** A cache that is cleared when its size would exceed `maxSize`. For values whose loss costs only a round trip. */
export class BoundedCache<Value> {
  readonly #entries = new Map<string, { value: Value; size: number }>();
  readonly #maxSize: number;
  #size = 0;

  /** @param maxSize In approximate bytes: each key's length, each `valueSize`, and 128 for each entry. */
  constructor(maxSize: number) {
    this.#maxSize = maxSize;
  }

  get(key: string): Value | undefined {
    return this.#entries.get(key)?.value;
  }

  set(key: string, value: Value, valueSize = 0): void {
    const size = key.length + valueSize + ENTRY_OVERHEAD;
    if (this.#size + size > this.#maxSize) {
      this.#entries.clear();
      this.#size = 0;
    }
    this.#size += size - (this.#entries.get(key)?.size ?? 0);
    this.#entries.set(key, { value, size });
  }
}
