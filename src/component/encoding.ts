// Converts states and shard logs to and from their stored form. Every call pays for each byte of a document, so a log
// is a sequence of unsigned LEB128 integers rather than an array of 8-byte numbers.
import type { Infer } from "convex/values";
import { fromDeltas, toDeltas, type CumulativeLog } from "../core/algorithms/cumulativeLog.ts";
import type { AlgorithmState } from "../core/algorithms/index.ts";
import { compactHits } from "../core/algorithms/slidingWindow.ts";
import type { Policy } from "../core/policy.ts";
import type { ShardEvent } from "../core/sharding/shardLog.ts";
import type { vState } from "./counterTables.ts";

type EncodedState = Infer<typeof vState>;

/** Compacts the log of a sliding window in place. */
export function encodeState(state: AlgorithmState, { limit, window }: Policy): EncodedState {
  const { at } = state;
  if ("endsAt" in state) return { at, used: state.used, endsAt: state.endsAt, originalEndsAt: state.originalEndsAt };
  if ("hits" in state) {
    compactHits(state, window);
    return { at, hits: encodeLog(state.hits) };
  }
  const { used, part, rate, batch, lows, rateChangedAt } = state;
  const storedRate = rate === limit ? undefined : rate;
  return { at, used, part, rate: storedRate, batch, ...(lows && { lows: encodeLog(lows), rateChangedAt }) };
}

/** `limit` is that of the head document. */
export function decodeState(stored: EncodedState, limit: number): AlgorithmState {
  if ("endsAt" in stored) return { ...stored };
  if ("hits" in stored) return { at: stored.at, start: 0, hits: decodeLog(stored.hits) };
  return { ...stored, rate: stored.rate ?? limit, lows: stored.lows && decodeLog(stored.lows) };
}

function encodeLog(log: CumulativeLog): ArrayBuffer {
  return encodeIntegers(toDeltas(log));
}

function decodeLog(bytes: ArrayBuffer): CumulativeLog {
  return fromDeltas(decodeIntegers(bytes));
}

/**
 * Stores four integers for each event: the time since `baseTime`, the amount, the sequence, and a tag. The tag is 0 for
 * a charge, 1 for a held charge, and the receipt plus 2 for a refund.
 */
export function encodeEvents(events: readonly ShardEvent[], baseTime: number): ArrayBuffer {
  return encodeIntegers(
    events.flatMap(({ time, amount, sequence, isHeld = false, receipt }) => [
      time - baseTime,
      amount,
      sequence,
      receipt === undefined ? Number(isHeld) : receipt + 2,
    ]),
  );
}

export function decodeEvents(bytes: ArrayBuffer, baseTime: number): ShardEvent[] {
  const integers = decodeIntegers(bytes);
  const events: ShardEvent[] = [];
  for (let index = 0; index < integers.length; index += 4) {
    const tag = integers[index + 3]!;
    events.push({
      time: baseTime + integers[index]!,
      amount: integers[index + 1]!,
      sequence: integers[index + 2]!,
      isHeld: tag === 1,
      receipt: tag < 2 ? undefined : tag - 2,
    });
  }
  return events;
}

function encodeIntegers(integers: readonly number[]): ArrayBuffer {
  const bytes: number[] = [];
  for (let value of integers) {
    for (; value >= 128; value = Math.floor(value / 128)) bytes.push(128 + (value % 128));
    bytes.push(value);
  }
  return new Uint8Array(bytes).buffer;
}

function decodeIntegers(bytes: ArrayBuffer): number[] {
  const integers: number[] = [];
  let value = 0;
  let weight = 1;
  for (const byte of new Uint8Array(bytes)) {
    value += (byte % 128) * weight;
    weight *= 128;
    if (byte >= 128) continue;
    integers.push(value);
    value = 0;
    weight = 1;
  }
  return integers;
}
