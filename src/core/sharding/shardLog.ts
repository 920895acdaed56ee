// A sharded counter is a head, which holds its state at the start of an epoch, and one log of events per shard.
// Replaying the events through the algorithm gives the state that an unsharded counter would have.
import { getAlgorithm } from "../algorithms/index.ts";
import { compactHits } from "../algorithms/slidingWindow.ts";
import { createReceipt, refundCharge, type Counter } from "../counter.ts";
import type { Policy } from "../policy.ts";

/** A charge, or a refund if it has a `receipt`. */
export type ShardEvent = {
  time: number;
  amount: number;
  /** A Lamport timestamp: 1 more than the highest in any shard. 0 if the writer did not read the other shards. */
  sequence: number;
  /** The charge belongs to a hold, so it can be refunded. */
  isHeld?: boolean;
  receipt?: number;
};

/** Returns the events of all `logs` in the order in which they happened. */
export function sortEvents(logs: readonly (readonly ShardEvent[] | undefined)[]): ShardEvent[] {
  return logs.flatMap((log) => log ?? []).sort((a, b) => a.time - b.time || a.sequence - b.sequence);
}

/** Applies sorted `events` to `counter` in place, and returns it. */
export function replayEvents(counter: Counter, events: readonly ShardEvent[], policy: Policy): Counter {
  for (const { time, amount, isHeld, receipt } of events) {
    if (receipt !== undefined) {
      refundCharge(counter, policy, amount, receipt);
    } else if ("endsAt" in counter) {
      // The charge belongs to the head's window, even if a new billing anchor has since moved its end before `time`.
      counter.used += amount;
      counter.at = time;
    } else {
      getAlgorithm(policy).consume(counter, policy, time, amount);
      if (isHeld) createReceipt(counter, policy);
      if ("hits" in counter) compactHits(counter, policy.window);
    }
  }
  return counter;
}

/** `count` transactions that were in flight together, and the times of the first and the last. */
type Overlap = { startTime: number; endTime: number; count: number };

/**
 * Returns the overlaps among sorted `events`. Two transactions overlapped if they wrote the same `sequence`, because
 * neither saw the other. So a caller that waits for each result never causes one.
 */
export function findOverlaps(events: readonly ShardEvent[]): Overlap[] {
  const groups = new Map<number, Overlap>();
  for (const { time, sequence } of events) {
    const group = groups.get(sequence) ?? { startTime: time, endTime: time, count: 1 };
    if (time > group.endTime) group.count++;
    group.endTime = time;
    if (sequence > 0) groups.set(sequence, group);
  }
  return [...groups.values()].filter(({ count }) => count > 1);
}

export function sumAmounts(events: readonly ShardEvent[]): number {
  return events.reduce((sum, { amount }) => sum + amount, 0);
}
