// Generates load on a simulated deployment.
import type { Backend, Outcome } from "./backend.ts";
import { createSeededRandom } from "./random.ts";

export type Call = [path: string, args: unknown];
export type LoadOutcome = Outcome & { arrivedAt: number };
export type LoadOptions = {
  /** Calls per second. */
  rate: number;
  count: number;
  seed?: number;
  /** The run stops once more calls than this have failed. */
  maxFailures?: number;
  /** Called as each call completes. It may submit further calls. */
  onOutcome?: (outcome: LoadOutcome) => void;
};

/** Submits calls as Poisson arrivals, and returns their outcomes in commit order. Throws the error of any call. */
export async function runLoad(
  backend: Backend,
  createCall: (random: () => number) => Call,
  { rate, count, seed = 1, maxFailures = Infinity, onOutcome }: LoadOptions,
): Promise<LoadOutcome[]> {
  const random = createSeededRandom(seed + 1000);
  const outcomes: LoadOutcome[] = [];
  let failureCount = 0;
  const submitCall = (arrivedAt: number, remainingCount: number): void => {
    const [path, args] = createCall(random);
    backend.submit(arrivedAt, path, args, (outcome) => {
      if (outcome.error) throw outcome.error;
      if (outcome.conflicted) failureCount++;
      outcomes.push({ ...outcome, arrivedAt });
      onOutcome?.(outcomes.at(-1)!);
    });
    if (remainingCount === 1) return;
    const gapMs = (-Math.log(1 - random()) * 1000) / rate;
    backend.enqueue(arrivedAt, () => submitCall(arrivedAt + gapMs, remainingCount - 1));
  };
  submitCall(backend.now, count);
  await backend.drain(() => failureCount > maxFailures);
  return outcomes;
}

export function countFailures(outcomes: readonly Outcome[]): number {
  return outcomes.filter(({ conflicted }) => conflicted).length;
}
