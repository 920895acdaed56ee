// The output of stage 2, and the reads that describe a request without deciding it.
import type { Infer } from "convex/values";
import type { DatabaseReader } from "../../_generated/server.ts";
import { createCounter, type Counter, type CounterKey, type Status } from "../core/counter.ts";
import { HOUR_MS } from "../core/duration.ts";
import type { Policy } from "../core/policy.ts";
import type { Policies } from "../core/resolve.ts";
import { createPhase, getCreditedStatus, type Phase, type Snapshot } from "../core/snapshot.ts";
import type { Preview } from "../protocol/validators.ts";
import { readCounter } from "./counters.ts";
import { readCreditBalance, usesCredits } from "./credits.ts";
import type { vStoredLimit } from "./storedValidators.ts";

export const MIN_HOLD_MS = HOUR_MS;

export type StoredLimit = Infer<typeof vStoredLimit>;

/** A request after stages 1 and 2. */
export type ResolvedRequest = Policies & {
  counterKey: CounterKey;
  cost: number;
  hold: boolean;
  /** The hold expires after `MIN_HOLD_MS`, even if its window is longer. */
  isShortHold?: boolean;
  /** The usage has already happened, so it is consumed whatever the limit, and under a block too. */
  isRecordedUsage?: boolean;
  /** The limit has `credits`: see `usesCredits`. */
  hasCredits: boolean;
  /** Present if the limit has credits, is metered, or follows the tenant's billing anchor. */
  storedLimit?: StoredLimit;
  /** The enforced policy after each expiry of a block or a tenant setting, in time order. Usually empty. */
  laterPolicies: TimedPolicy[];
  /** Why `enforced` applies. */
  origin: Pick<Preview, "source" | "plan" | "ruleId">;
};

type TimedPolicy = { from: number; policy: Policy };

/** Stage 2 for a limit that was stored with a hold or a meter. `utils.ts` supplies it. */
export type StoredLimitResolver = (owner: CounterKey & { storedLimit: StoredLimit }) => Promise<ResolvedRequest>;

/** Returns the counter that `policy` consumes from, and the credit balance if it uses one. */
export async function readUsage(
  db: DatabaseReader,
  request: ResolvedRequest,
  policy: Policy,
): Promise<{ counter: Counter | null; credits: number | undefined }> {
  const [counter, credits] = await Promise.all([
    readCounter(db, request.counterKey, policy),
    usesCredits(request, policy) ? readCreditBalance(db, request.counterKey, policy.name) : undefined,
  ]);
  return { counter, credits };
}

export async function readStatus(db: DatabaseReader, request: ResolvedRequest, now: number): Promise<Status> {
  const { enforced } = request;
  const { counter, credits } = await readUsage(db, request, enforced);
  return getCreditedStatus(counter ?? createCounter(enforced, now), enforced, now, credits);
}

export function readPhases(
  db: DatabaseReader,
  request: ResolvedRequest,
  policies: readonly TimedPolicy[],
): Promise<Phase[]> {
  return Promise.all(
    policies.map(async ({ from, policy }) => {
      const { counter, credits } = await readUsage(db, request, policy);
      return createPhase(from, policy, counter, credits);
    }),
  );
}

/** Returns the phase of `request.enforced`, and those after it. */
export function readSnapshot(db: DatabaseReader, request: ResolvedRequest): Promise<Snapshot> {
  return readPhases(db, request, [{ from: 0, policy: request.enforced }, ...request.laterPolicies]);
}
