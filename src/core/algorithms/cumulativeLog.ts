/**
 * Amounts in time order, as a flat array: `[time, prefix sum, time, prefix sum, …]`. Prefix sums make any range sum
 * one subtraction, and one flat array keeps a key small in memory. An entry's index is the even index of its time.
 */
export type CumulativeLog = number[];

export type LogEntry = readonly [time: number, amount: number];

/** Returns the sum of the entries before `index`; by default, of all entries. */
export function getPrefixSum(log: CumulativeLog, index: number = log.length): number {
  return index === 0 ? 0 : log[index - 1]!;
}

/** Returns the first index from `start` whose time is after `time`, or the length of `log`. */
export function findIndexAfterTime(log: CumulativeLog, time: number, start = 0): number {
  return searchUpperBound(log, 0, time, start);
}

/** Returns the first index from `start` whose prefix sum is above `total`, or the length of `log`. */
export function findIndexAboveTotal(log: CumulativeLog, total: number, start = 0): number {
  return searchUpperBound(log, 1, total, start);
}

/** Exponential search, because the result is nearly always adjacent to `start`. */
function searchUpperBound(log: CumulativeLog, column: 0 | 1, value: number, start: number): number {
  let low = start;
  let high = start;
  for (let step = 2; high < log.length && log[high + column]! <= value; step *= 2) {
    low = high + 2;
    high = Math.min(high + step, log.length);
  }
  while (low < high) {
    const middle = ((low + high) >> 2) << 1;
    if (log[middle + column]! <= value) low = middle + 2;
    else high = middle;
  }
  return low;
}

/** Returns `log`, or its replacement, with `amount` added. `time` must not be before that of the last entry. */
export function appendEntry(log: CumulativeLog, time: number, amount: number): CumulativeLog {
  // Pushing onto an empty array would reserve space for many entries, and most keys only ever have one.
  if (log.length === 0) return [time, amount];
  const total = getPrefixSum(log) + amount;
  if (log[log.length - 2] === time) log[log.length - 1] = total;
  else log.push(time, total);
  return log;
}

/** Removes the units between the prefix sums `fromTotal` and `toTotal` in place, and any entry that becomes empty. */
export function removeRange(log: CumulativeLog, fromTotal: number, toTotal: number): void {
  let length = findIndexAboveTotal(log, fromTotal);
  for (let index = length; index < log.length; index += 2) {
    const total = Math.max(fromTotal, log[index + 1]! - (toTotal - fromTotal));
    if (total === getPrefixSum(log, length)) continue;
    log[length++] = log[index]!;
    log[length++] = total;
  }
  log.length = length;
}

/** Returns the entries from `start` on, with prefix sums that restart from zero. */
export function dropEntriesBefore(log: CumulativeLog, start: number): CumulativeLog {
  const droppedTotal = getPrefixSum(log, start);
  const remainingLog = log.slice(start);
  for (let index = 1; index < remainingLog.length; index += 2) remainingLog[index]! -= droppedTotal;
  return remainingLog;
}

/** Returns the time since the previous entry and the amount of each entry, which are shorter to store. */
export function toDeltas(log: CumulativeLog): number[] {
  return log.map((value, index) => (index < 2 ? value : value - log[index - 2]!));
}

/** The inverse of `toDeltas`, in place. */
export function fromDeltas(deltas: number[]): CumulativeLog {
  for (let index = 2; index < deltas.length; index++) deltas[index]! += deltas[index - 2]!;
  return deltas;
}

export function toEntries(log: CumulativeLog, start = 0): LogEntry[] {
  const entries: LogEntry[] = [];
  for (let index = start; index < log.length; index += 2) {
    entries.push([log[index]!, log[index + 1]! - getPrefixSum(log, index)]);
  }
  return entries;
}

export function fromEntries(entries: readonly LogEntry[]): CumulativeLog {
  return entries
    .toSorted(([a], [b]) => a - b)
    .reduce<CumulativeLog>((log, [time, amount]) => appendEntry(log, time, amount), []);
}

/** Moves the amount of each entry that `shouldMerge` selects into the next entry. The last entry always remains. */
export function mergeEntries(log: CumulativeLog, shouldMerge: (index: number) => boolean): CumulativeLog {
  return log.filter((_, index) => index >= log.length - 2 || !shouldMerge(index - (index % 2)));
}
