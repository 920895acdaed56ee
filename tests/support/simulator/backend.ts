// Simulates a Convex deployment in virtual time. Unlike in convex-test, transactions overlap, conflict and retry.
import component from "../../../src/test.ts";
import { createSeededRandom } from "./random.ts";
import { Execution, findFunction, type Job, type Modules } from "./runtime.ts";
import { Store } from "./store.ts";
import { createUsage, Transaction, type Usage } from "./transaction.ts";

export const EPOCH = Date.UTC(2027, 0, 4, 9, 30);

/** Convex's defaults. The backoff has full jitter. */
const MAX_RETRIES = 4;
const INITIAL_BACKOFF_MS = 100;
const QUEUE_TIMEOUT_MS = 5000;
/** Assumed, not measured: what each function call and index range adds to the duration of an attempt. */
const MS_PER_CALL = 2;
const MS_PER_RANGE = 0.5;

export type Component = { schema: any; modules: Modules };

export const localComponent: Component = {
  schema: component.schema,
  modules: Object.fromEntries(
    await Promise.all(
      Object.entries(component.modules).map(async ([path, load]) => [
        path.slice("./".length, -".js".length),
        await load(),
      ]),
    ),
  ),
};

export type SimulationOptions = {
  seed?: number;
  component?: Component;
  /** The app's Convex functions, by module path. They call the component by path, as in `"rateLimits:peek"`. */
  appModules?: Modules;
  /** The maximum number of mutations that execute at once: 16 on the free plan, 256 on the professional plan. */
  concurrency?: number;
  /** The minimum duration of an attempt, ±25%. Assumed, not measured. */
  baseMs?: number;
  /** The maximum lag of an attempt's clock. */
  skewMs?: number;
  /** The maximum number of document changes that a stale snapshot omits. */
  snapshotLag?: number;
  /** Fault injection: conflicts on this table are not detected. */
  ignoredConflictTable?: string;
};

export type Outcome = {
  value?: any;
  error?: any;
  /** The call failed: it ran out of retries, or timed out in the queue. */
  conflicted?: true;
  /** `Date.now()` in the last attempt. */
  startedAt: number;
  /** The position in the serial order: that of the commit or, without writes, just after the last commit read. */
  position: number;
  attempts: number;
  /** The usage of the last attempt. */
  usage: Usage;
};

export class Backend {
  now = EPOCH;
  readonly store: Store;
  /** The usage of all attempts, scheduled functions included. */
  readonly total = createUsage();
  /** The scheduled function handles that have become due, in order. One that is in `appModules` also runs. */
  readonly appCalls: Job[] = [];
  readonly #options: Required<SimulationOptions>;
  readonly #modules: Modules;
  readonly #random: () => number;
  /** In descending order of time. */
  readonly #events: { at: number; run: () => Promise<void> | void }[] = [];
  /** When each execution permit is next free, in ascending order. */
  readonly #permitFreeTimes: number[];
  readonly #replica: Store;
  /** The length of the log after each commit. */
  readonly #commitPositions: number[] = [];
  #maxSnapshotPosition = Infinity;

  constructor(options: SimulationOptions = {}) {
    this.#options = {
      seed: 1,
      component: localComponent,
      appModules: {},
      concurrency: 256,
      baseMs: 10,
      skewMs: 0,
      snapshotLag: 0,
      ignoredConflictTable: "",
      ...options,
    };
    const { seed, component, appModules, concurrency } = this.#options;
    const { tables } = JSON.parse(component.schema.export());
    this.store = new Store(tables);
    this.#replica = new Store(tables);
    this.#modules = { ...component.modules, ...appModules };
    this.#random = createSeededRandom(seed);
    this.#permitFreeTimes = Array.from({ length: concurrency }, () => -Infinity);
  }

  /** Queues a call that arrives at time `at`; `drain` runs it. `onOutcome` is called in commit order. */
  submit(at: number, path: string, args: unknown, onOutcome: (outcome: Outcome) => void, attempts = 1): void {
    this.enqueue(at, async () => {
      const { baseMs, skewMs, ignoredConflictTable } = this.#options;
      // A mutation takes its snapshot before it queues for a permit, so queueing lengthens its conflict window.
      const transaction = new Transaction(this.store);
      const startTime = Math.max(this.now, this.#permitFreeTimes[0]!);
      const now = Math.floor(startTime - this.#random() * skewMs);
      const { usage } = transaction;
      const outcome: Outcome = { startedAt: now, position: transaction.startPosition + 0.5, attempts, usage };
      if (startTime - this.now > QUEUE_TIMEOUT_MS) {
        return this.enqueue(this.now + QUEUE_TIMEOUT_MS, () => onOutcome({ ...outcome, conflicted: true }));
      }

      const execution = new Execution(transaction, {
        modules: this.#modules,
        now,
        random: this.#random,
        getStaleSnapshot: () => this.#getStaleSnapshot(),
      });
      await execution.run(path, args).then(
        (value) => (outcome.value = value),
        (error) => (outcome.error = error),
      );
      for (const [name, amount] of Object.entries(usage)) this.total[name as keyof Usage] += amount;

      const jitter = 0.75 + this.#random() / 2;
      const commitTime = startTime + (baseMs + usage.calls * MS_PER_CALL + usage.ranges * MS_PER_RANGE) * jitter;
      // Assumed: the commit takes half of `baseMs`, and holds no permit.
      this.#holdPermit(commitTime - (baseMs / 2) * jitter);
      this.enqueue(commitTime, () => {
        if (outcome.error) return onOutcome(outcome);
        if (transaction.commit(ignoredConflictTable)) {
          if (transaction.writes.size > 0) outcome.position = this.store.log.length;
          this.#commitPositions.push(this.store.log.length);
          for (const job of execution.scheduledJobs) this.schedule(job);
          return onOutcome(outcome);
        }
        if (attempts > MAX_RETRIES) return onOutcome({ ...outcome, value: undefined, conflicted: true });
        const backoffMs = INITIAL_BACKOFF_MS * 2 ** (attempts - 1) * this.#random();
        this.submit(this.now + backoffMs, path, args, onOutcome, attempts + 1);
      });
    });
  }

  /** Runs queued events until `shouldStop` returns true or none is left. */
  async drain(shouldStop: () => boolean = () => false): Promise<void> {
    while (this.#events.length > 0 && !shouldStop()) {
      const event = this.#events.pop()!;
      this.now = Math.max(this.now, event.at);
      await event.run();
    }
  }

  /** Runs one call to completion, and throws its error if it has one. */
  async call(path: string, args: unknown): Promise<Outcome> {
    let result: Outcome | undefined;
    this.submit(this.now, path, args, (outcome) => (result = outcome));
    await this.drain(() => result !== undefined);
    if (result!.error) throw result!.error;
    return result!;
  }

  /** Runs `job` at its time, and retries it until it commits. `drain` throws its error. */
  schedule(job: Job): void {
    const submitJob = (): void => {
      this.submit(this.now, job.path, job.args, ({ conflicted, error }) => {
        if (error) throw error;
        if (conflicted) submitJob();
      });
    };
    this.enqueue(job.at, () => {
      if (job.isHandle) this.appCalls.push(job);
      if (!job.isHandle || findFunction(this.#modules, job.path)) submitJob();
    });
  }

  /** Calls `run` at virtual time `at`. */
  enqueue(at: number, run: () => Promise<void> | void): void {
    let [low, high] = [0, this.#events.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.#events[middle]!.at <= at) high = middle;
      else low = middle + 1;
    }
    this.#events.splice(low, 0, { at, run });
  }

  /** Hides every later commit from stale snapshots. */
  freezeSnapshots(): void {
    this.#maxSnapshotPosition = this.store.log.length;
  }

  #holdPermit(releaseTime: number): void {
    this.#permitFreeTimes.shift();
    this.#permitFreeTimes.splice(
      this.#permitFreeTimes.findLastIndex((time) => time <= releaseTime) + 1,
      0,
      releaseTime,
    );
  }

  #getStaleSnapshot(): Store {
    const { log } = this.store;
    const lag = Math.floor(this.#random() * this.#options.snapshotLag);
    const maxPosition = Math.min(this.#maxSnapshotPosition, log.length - lag);
    // A snapshot contains all of a transaction's writes or none.
    const position =
      maxPosition === log.length ? log.length : (this.#commitPositions.findLast((end) => end <= maxPosition) ?? 0);
    for (const { id, after } of log.slice(this.#replica.log.length, position)) this.#replica.write(id, after);
    return this.#replica;
  }
}
