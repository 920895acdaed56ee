// Stages 3 and 4, load and decide, for the requests of one transaction.
import type { MutationCtx } from "../../_generated/server.ts";
import { createCounter, type CounterKey } from "../core/counter.ts";
import { decide, type Decision } from "../core/decision.ts";
import { getQuotaShortfall, toCreditRefusal, withCreditBalance } from "../core/metering.ts";
import { createPolicy, encodeKind, type Policy } from "../core/policy.ts";
import { openCounter, type CounterHandle, type CounterRequest, type DocumentCharge } from "./counterHandle.ts";
import { findHead } from "./counters.ts";
import { createCreditPolicy, isCreditCounter, usesCredits } from "./credits.ts";
import type { ResolvedRequest } from "./request.ts";

/** A counter that a request consumes from, the policy under which it does, and what it has consumed. */
type LoadedCounter = { handle: CounterHandle; policy: Policy; consumed?: number };

/** A request with its counters. `enforced` is absent under a bypass. */
export type LoadedRequest = {
  request: ResolvedRequest;
  enforced?: LoadedCounter;
  credits?: LoadedCounter;
  shadow?: LoadedCounter;
};

export type DecidedRequest = LoadedRequest & {
  decision: Decision;
  /** The total cost that the batch requires of the enforced counter, up to and including this request. */
  cumulativeCost: number;
  /** With `hold`: what each counter recorded. */
  charges: Map<LoadedCounter, DocumentCharge[]>;
};

type CounterGroup = CounterRequest & { members: LoadedCounter[] };

/** Opens each counter once, for the total cost of the `requests` to it. */
export async function loadRequests(
  ctx: MutationCtx,
  requests: readonly ResolvedRequest[],
  now: number,
): Promise<LoadedRequest[]> {
  const groups = new Map<string, CounterGroup>();
  const loadedRequests = requests.map((request): LoadedRequest => {
    const { counterKey, cost, enforced, shadow, isRecordedUsage } = request;
    const policy = isRecordedUsage ? createPolicy({ ...enforced, blockedUntil: 0 }) : enforced;
    const isForced = isRecordedUsage && !usesCredits(request, policy);
    return {
      request,
      enforced: enforced.bypass ? undefined : addToGroup(groups, counterKey, policy, cost, isForced),
      shadow: shadow && addToGroup(groups, counterKey, shadow, cost, isRecordedUsage),
    };
  });
  await openGroups(ctx, [...groups.values()], now);
  await loadCredits(ctx, loadedRequests, groups, now);
  return loadedRequests;
}

/** Opens each credit balance for the part of the cost that exceeds its windows' quotas. */
async function loadCredits(
  ctx: MutationCtx,
  loadedRequests: readonly LoadedRequest[],
  windowGroups: ReadonlyMap<string, CounterGroup>,
  now: number,
): Promise<void> {
  const groups = new Map<string, CounterGroup>();
  for (const loaded of loadedRequests) {
    const { request, enforced } = loaded;
    if (!enforced || !usesCredits(request, enforced.policy)) continue;
    const { handle, policy } = enforced;
    const totalCost = windowGroups.get(getCounterId(request.counterKey, policy))!.cost;
    const shortfall = Math.min(request.cost, getQuotaShortfall(handle.getRefusal(policy, totalCost), totalCost));
    loaded.credits = addToGroup(
      groups,
      request.counterKey,
      createCreditPolicy(policy.name, 0, policy.shards),
      shortfall,
    );
  }
  await openGroups(ctx, [...groups.values()], now);
}

function getCounterId({ tenantId, key }: CounterKey, policy: Policy): string {
  return JSON.stringify([tenantId, key, policy.name, policy.rule, encodeKind(policy)]);
}

/** The result gets its `handle` from `openGroups`. */
function addToGroup(
  groups: Map<string, CounterGroup>,
  counterKey: CounterKey,
  policy: Policy,
  cost: number,
  isForced = false,
): LoadedCounter {
  const id = getCounterId(counterKey, policy);
  const member = { policy } as LoadedCounter;
  const group = groups.get(id);
  if (group) {
    group.policies.push(policy);
    group.members.push(member);
    group.cost += cost;
    group.isForced &&= isForced;
  } else {
    groups.set(id, { counterKey, policies: [policy], members: [member], cost, isForced });
  }
  return member;
}

async function openGroups(ctx: MutationCtx, groups: readonly CounterGroup[], now: number): Promise<void> {
  const heads = await Promise.all(groups.map(({ counterKey, policies }) => findHead(ctx.db, counterKey, policies[0])));
  // Sequential, because convex-test hides a transaction's writes from all its reads while a snapshot query runs.
  for (const [index, group] of groups.entries()) {
    const head = heads[index]!;
    // The limit of a credit balance is the total granted, which only its head document has.
    for (const policy of group.policies.filter(isCreditCounter)) policy.limit = policy.capacity = head?.limit ?? 0;
    const handle = await openCounter(ctx, head, group, now);
    for (const member of group.members) member.handle = handle;
  }
}

/** Consumes the cost of every request in `batch`, or of none if one is refused. */
export function decideBatch(batch: readonly LoadedRequest[], now: number): DecidedRequest[] {
  const totals = new Map<CounterHandle, number>();
  const refusals = batch.map((loaded) => getBatchRefusal(loaded, totals));
  const isAllowed = refusals.every(({ refusal }) => !refusal);

  const decidedRequests = batch.map((loaded, index): DecidedRequest => {
    const { request, enforced } = loaded;
    const { refusal, cumulativeCost } = refusals[index]!;
    const charges: DecidedRequest["charges"] = new Map();
    const cost = isAllowed && !enforced?.policy.shadow ? request.cost : 0;
    const decision = enforced
      ? (refusal ?? consumeWithCredits(loaded, enforced, cost, charges))
      : decide(createCounter(request.enforced, now), request.enforced, now, 0);
    return { ...loaded, decision, cumulativeCost, charges };
  });
  // Shadow policies go last, so that none consumes capacity that an enforced one was tested against.
  if (isAllowed) decidedRequests.forEach(consumeShadows);
  return decidedRequests;
}

/** Requests to one counter are tested by their running total, so that the longest wait suffices for all of them. */
function getBatchRefusal(
  { request, enforced, credits }: LoadedRequest,
  totals: Map<CounterHandle, number>,
): { refusal?: Decision; cumulativeCost: number } {
  if (!enforced || enforced.policy.shadow || request.isRecordedUsage) return { cumulativeCost: 0 };
  const addToTotal = ({ handle }: LoadedCounter, cost: number): number =>
    cost === 0 ? 0 : totals.set(handle, (totals.get(handle) ?? 0) + cost).get(handle)!;

  const cumulativeCost = addToTotal(enforced, request.cost);
  let refusal = enforced.handle.getRefusal(enforced.policy, cumulativeCost);
  if (!refusal || !credits) return { refusal, cumulativeCost };

  const shortfall = Math.min(request.cost, getQuotaShortfall(refusal, cumulativeCost));
  if (shortfall > 0 && !credits.handle.getRefusal(credits.policy, addToTotal(credits, shortfall))) {
    return { cumulativeCost };
  }
  const balance = credits.handle.consume(credits.policy, 0).remaining;
  if (shortfall > 0) refusal = toCreditRefusal(refusal, cumulativeCost, balance);
  return { refusal: withCreditBalance(refusal, balance), cumulativeCost };
}

/** Consumes the window's quota first, then credits. Recorded usage beyond both is an overdraft on the window. */
function consumeWithCredits(
  { request, credits }: LoadedRequest,
  enforced: LoadedCounter,
  cost: number,
  charges: DecidedRequest["charges"],
): Decision {
  if (!credits) return consumeCounter(request, enforced, cost, charges);
  const shortfall = getQuotaShortfall(enforced.handle.getRefusal(enforced.policy, cost), cost);
  const creditCost = credits.handle.getRefusal(credits.policy, shortfall)?.remaining ?? shortfall;
  const decision = consumeCounter(request, enforced, cost - creditCost, charges);
  const { remaining: balance, approximate } = consumeCounter(request, credits, creditCost, charges);
  return { ...withCreditBalance(decision, balance), consumed: cost, approximate: decision.approximate ?? approximate };
}

function consumeShadows(decided: DecidedRequest): void {
  const { request, enforced, shadow, charges } = decided;
  for (const counter of [enforced, shadow]) {
    if (!counter?.policy.shadow) continue;
    if (!request.isRecordedUsage && counter.handle.getRefusal(counter.policy, request.cost)) {
      decided.decision.wouldRefuse = true;
      continue;
    }
    const decision = consumeCounter(request, counter, request.cost, charges);
    if (counter === enforced) decided.decision = decision;
  }
}

function consumeCounter(
  request: ResolvedRequest,
  counter: LoadedCounter,
  cost: number,
  charges: DecidedRequest["charges"],
): Decision {
  const documentCharges = request.hold ? charges.set(counter, []).get(counter) : undefined;
  counter.consumed = cost;
  return counter.handle.consume(counter.policy, cost, documentCharges);
}
