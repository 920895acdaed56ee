// A credit balance is a counter of its own: a fixed window that never ends, whose limit is the total granted.
// So granted = consumed + balance by construction, it shards like any other counter, and no reset or purge reaches it.
import type { DatabaseReader, MutationCtx } from "../../_generated/server.ts";
import type { FixedWindowState } from "../core/algorithms/fixedWindow.ts";
import type { Counter, CounterKey } from "../core/counter.ts";
import { createValueError } from "../core/errors.ts";
import { createPolicy, type Policy } from "../core/policy.ts";
import {
  findHead,
  mergeShards,
  raiseLimit,
  readMergedCounter,
  unshardCounter,
  writeCounter,
  type Head,
} from "./counters.ts";
import { estimateCounter } from "./shardSelection.ts";

/** No rule id has this form. */
const CREDIT_RULE = "credits";
const CREDIT_WINDOW_MS = 4e15;
const MAX_TOTAL_GRANTED = 4e15;

export function isCreditCounter({ rule }: { rule?: string }): boolean {
  return rule === CREDIT_RULE;
}

/** Credits extend the limit's own quota: not that of a rule, which has its own counter, nor a shadow limit. */
export function usesCredits({ hasCredits }: { hasCredits: boolean }, { rule, shadow }: Policy): boolean {
  return hasCredits && rule === undefined && !shadow;
}

export function createCreditPolicy(name: string | undefined, granted = 0, shards?: Policy["shards"]): Policy {
  return createPolicy({
    name,
    rule: CREDIT_RULE,
    algorithm: "fixed-window",
    window: CREDIT_WINDOW_MS,
    limit: granted,
    shards,
  });
}

export function findCreditHead(
  db: DatabaseReader,
  counterKey: CounterKey,
  name: string | undefined,
): Promise<Head | null> {
  return findHead(db, counterKey, createCreditPolicy(name));
}

export async function readCreditBalance(
  db: DatabaseReader,
  counterKey: CounterKey,
  name: string | undefined,
): Promise<number> {
  const head = await findCreditHead(db, counterKey, name);
  return head ? getBalance(head, await readMergedCounter(db, head)) : 0;
}

function getBalance({ limit }: Head, counter: Counter): number {
  return limit - (counter as FixedWindowState).used;
}

/** Adds `amount` to a balance, which does not fall below 0, and returns the new balance. */
export async function addCredits(
  ctx: MutationCtx,
  counterKey: CounterKey,
  name: string | undefined,
  amount: number,
  now: number,
): Promise<number> {
  const { db } = ctx;
  const head = await findCreditHead(db, counterKey, name);
  if (!head) {
    if (amount <= 0) return 0;
    const counter = { at: now, used: 0, endsAt: now + CREDIT_WINDOW_MS };
    await writeCounter(db, null, counterKey, createCreditPolicy(name, amount), { counter, events: [] });
    return amount;
  }
  if (head.limit + amount > MAX_TOTAL_GRANTED) {
    throw createValueError("amount", `would raise the total granted to this key above ${MAX_TOTAL_GRANTED}`, amount);
  }
  if (amount >= 0) {
    await raiseLimit(db, head, head.limit + amount);
    return getBalance(head, await estimateCounter(ctx, head)) + amount;
  }
  // Lowering the limit requires the exact balance, and must not leave shards with their old capacity.
  const merged = await mergeShards(db, head);
  const balance = getBalance(head, merged.counter);
  const removedAmount = Math.min(-amount, balance);
  await unshardCounter(db, head, merged);
  await db.patch("counters", head._id, { limit: head.limit - removedAmount });
  return balance - removedAmount;
}
