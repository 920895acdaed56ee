// Workloads that run either rate limiter on the simulator.
import { DAY_MS, HOUR_MS } from "../../src/core/duration.ts";
import { createReferenceCounter } from "../../tests/support/reference.ts";
import { Backend, type Outcome, type SimulationOptions } from "../../tests/support/simulator/backend.ts";
import { countFailures, runLoad, type LoadOptions, type LoadOutcome } from "../../tests/support/simulator/load.ts";
import type { Usage } from "../../tests/support/simulator/transaction.ts";
import type { LimitRequest, Subject } from "./subjects.ts";

export type Trial = { subject: Subject; options: SimulationOptions & { seed: number } };
export type Metrics = Record<string, number>;
/** Overrides the fields of a request to one key that is far below its limit. */
export type Variant = Partial<LimitRequest>;

const createRequest = (variant: Variant): LimitRequest => ({
  key: "hot",
  limit: 100_000_000,
  window: HOUR_MS,
  algorithm: "fixed-window",
  ...variant,
});
const createBackend = ({ subject, options }: Trial): Backend =>
  new Backend({ ...options, component: subject.component });
const getBytes = ({ bytesRead, bytesWritten }: Usage): number => bytesRead + bytesWritten;
const countAllowed = ({ subject }: Trial, outcomes: Outcome[]): number =>
  outcomes.filter(({ value }) => subject.isAllowed(value)).length;

function runRequests(
  trial: Trial,
  createVariant: (random: () => number) => Variant,
  rate: number,
  count: number,
  backend = createBackend(trial),
  options: Partial<LoadOptions> = {},
): Promise<LoadOutcome[]> {
  const createCall = (random: () => number) => trial.subject.createCall(createRequest(createVariant(random)));
  return runLoad(backend, createCall, { rate, count, seed: trial.options.seed, ...options });
}

/** Higher rates are slow to simulate, and would meet limits of a deployment that are not modelled. */
const MAX_RATE = 4096;

/** Finds the highest rate, up to `MAX_RATE`, at which 99% of requests commit within Convex's retries. */
export async function measureThroughput(trial: Trial, variant: Variant): Promise<Metrics> {
  const isSustained = async (rate: number): Promise<boolean> => {
    const count = Math.max(4000, Math.round(rate * 4));
    const maxFailures = count / 100;
    const outcomes = await runRequests(trial, () => variant, rate, count, createBackend(trial), { maxFailures });
    return countFailures(outcomes) <= maxFailures;
  };
  if (await isSustained(MAX_RATE)) return { "requests/s": MAX_RATE };
  let [low, high] = [4, MAX_RATE];
  for (let step = 0; step < 8; step++) {
    const rate = Math.sqrt(low * high);
    if (await isSustained(rate)) low = rate;
    else high = rate;
  }
  return { "requests/s": Math.round(low) };
}

/** The bytes include those of retries and of failed requests. */
export async function measureSteadyLoad(
  trial: Trial,
  createVariant: (random: () => number) => Variant,
  rate: number,
  count = Math.max(3000, rate * 15),
): Promise<Metrics> {
  const backend = createBackend(trial);
  const failureCount = countFailures(await runRequests(trial, createVariant, rate, count, backend));
  return {
    "% failed": (100 * failureCount) / count,
    "bytes per commit": Math.round(getBytes(backend.total) / (count - failureCount)),
  };
}

/** All `count` requests reach one cold key within about a millisecond. */
export async function measureBurst(trial: Trial, variant: Variant, count: number): Promise<Metrics> {
  const outcomes = await runRequests(trial, () => variant, count * 1000, count);
  return { allowed: countAllowed(trial, outcomes), failed: countFailures(outcomes) };
}

/** Requests twice the limit within one fixed window. A refusal is false if its cost was within the remaining quota. */
export async function measureAccuracy(trial: Trial, limit: number, shards: number, maxCost: number): Promise<Metrics> {
  const costs: number[] = [];
  const createVariant = (random: () => number): Variant => {
    costs.push(1 + Math.floor(random() * maxCost));
    return { limit, shards, cost: costs.at(-1) };
  };
  const outcomes = await runRequests(trial, createVariant, 2, Math.ceil((4 * limit) / (1 + maxCost)));
  const costsByOutcome = new Map(outcomes.toSorted((a, b) => a.arrivedAt - b.arrivedAt).map((o, i) => [o, costs[i]!]));
  let [consumed, falseRefusalCount] = [0, 0];
  for (const outcome of outcomes) {
    const cost = costsByOutcome.get(outcome)!;
    if (trial.subject.isAllowed(outcome.value)) consumed += cost;
    else if (!outcome.conflicted && consumed + cost <= limit) falseRefusalCount++;
  }
  return { consumed, "false refusals": falseRefusalCount };
}

/** Offers twice the limit's rate. The allowed count is relative to that of one exact counter with the same arrivals. */
export async function measureOverload(trial: Trial, variant: Variant, count: number): Promise<Metrics> {
  const request = createRequest(variant);
  const backend = createBackend(trial);
  const outcomes = await runRequests(trial, () => variant, (2000 * request.limit) / request.window, count, backend);
  const reference = createReferenceCounter(request);
  const arrivalTimes = outcomes.map(({ arrivedAt }) => Math.floor(arrivedAt)).toSorted((a, b) => a - b);
  let expectedCount = 0;
  for (const time of arrivalTimes) {
    if (reference.getUsage(time) >= request.limit) continue;
    reference.consume(time, 1);
    expectedCount++;
  }
  return {
    "% allowed": (100 * countAllowed(trial, outcomes)) / expectedCount,
    "% failed": (100 * countFailures(outcomes)) / count,
    "bytes per request": Math.round(getBytes(backend.total) / count),
  };
}

/** Each allowed hold is settled within 2 s, at 0 to 120% of its cost. */
export async function measureHolds(trial: Trial, variant: Variant, rate: number): Promise<Metrics> {
  const [cost, count] = [100, rate * 40];
  const backend = createBackend(trial);
  const settles: Outcome[] = [];
  const settleHold = ({ value, arrivedAt }: LoadOutcome): void => {
    if (!value?.holdId) return;
    const args = { holdId: value.holdId, cost: Math.floor((arrivedAt % 1) * 1.2 * cost) };
    backend.submit(backend.now + ((arrivedAt * 997) % 2000), "rateLimits:settle", args, (o) => settles.push(o));
  };
  const holds = await runRequests(trial, () => ({ ...variant, cost, hold: true }), rate, count, backend, {
    onOutcome: settleHold,
  });
  return {
    "% allowed": (100 * countAllowed(trial, holds)) / count,
    "% holds failed": (100 * countFailures(holds)) / count,
    "% settles failed": (100 * countFailures(settles)) / settles.length,
  };
}

/** Purges `count` keys that have been idle for nine days, beside one exhausted 30-day key. */
export async function measurePurge(trial: Trial, count: number): Promise<Metrics> {
  const backend = createBackend(trial);
  let serial = 0;
  await runRequests(trial, () => ({ key: `ip:${serial++}`, limit: 5, window: 60_000 }), 500, count, backend);
  const liveCall = trial.subject.createCall(createRequest({ key: "live", limit: 1, window: 30 * DAY_MS }));
  await backend.call(...liveCall);
  backend.now += 9 * DAY_MS;
  if ("purge" in trial.subject.component.modules) backend.schedule({ at: backend.now, path: "purge:run", args: {} });
  await backend.drain();
  return {
    documents: backend.store.docs.size,
    "allowed on the live key": countAllowed(trial, [await backend.call(...liveCall)]),
  };
}

/** One caller exhausts a key, and waits `pauseMs` after each result. */
export async function measureCallCost(trial: Trial, variant: Variant, pauseMs: number): Promise<Metrics> {
  const backend = createBackend(trial);
  const limit = 1600;
  const key = "user:k57d2m9q4x8v1b6n3c0z5w7y2h";
  const call = trial.subject.createCall(createRequest({ key, limit, window: 365 * DAY_MS, ...variant }));
  const usages: Usage[] = [];
  for (let index = 0; index < 2 * limit; index++, backend.now += pauseMs) {
    usages.push((await backend.call(...call)).usage);
  }
  const getMean = (values: number[]): number => values.reduce((sum, value) => sum + value, 0) / values.length;
  const allowedUsages = usages.slice(limit / 4, limit / 2);
  return {
    functions: getMean(allowedUsages.map(({ calls }) => calls)),
    "documents read": getMean(allowedUsages.map(({ docsRead }) => docsRead)),
    "bytes allowed": Math.round(getMean(allowedUsages.map(getBytes))),
    "bytes refused": Math.round(getMean(usages.slice(-limit / 2).map(getBytes))),
  };
}
