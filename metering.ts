// Recorded usage, previews, credits and the settlement of several holds.
import { v } from "convex/values";
import type { MutationCtx } from "./_generated/server.ts";
import { internalQuery, mutation, query } from "./src/component/builders.ts";
import { checkBatches } from "./src/component/check.ts";
import { addCredits, readCreditBalance } from "./src/component/credits.ts";
import { settleHolds } from "./src/component/holds.ts";
import { readSettledOverage, type SettledOverage } from "./src/component/overage.ts";
import { readPhases, readStatus, readUsage, type ResolvedRequest } from "./src/component/request.ts";
import { createCounter, getUsage, type Status } from "./src/core/counter.ts";
import { toStatus } from "./src/core/decision.ts";
import { DAY_MS } from "./src/core/duration.ts";
import { createConfigError } from "./src/core/errors.ts";
import { isMetered, validateCreditAmount, validateIdempotencyKey } from "./src/core/metering.ts";
import { createPhase, getCreditedStatus, quotaAt } from "./src/core/snapshot.ts";
import { validateArray, validateIncurredCost } from "./src/core/validation.ts";
import {
  createLazyValidator,
  MAX_BATCH_SIZE,
  vDeclarations,
  vLimitArgs,
  vPreview,
  vQueryArgs,
  vStatus,
  type Preview,
} from "./src/protocol/validators.ts";
import { createStoredLimitResolver, resolveRequest } from "./utils.ts";

const IDEMPOTENCY_TTL_MS = 30 * DAY_MS;

/** Returns false if `operation` has used `idempotencyKey` for this tenant, key and name, and otherwise stores it. */
async function claimIdempotencyKey(
  { db }: MutationCtx,
  { counterKey: { tenantId, key }, enforced: { name } }: ResolvedRequest,
  operation: "usage" | "grant",
  idempotencyKey: string,
  now: number,
): Promise<boolean> {
  const id = `${operation} ${validateIdempotencyKey(idempotencyKey)}`;
  const document = await db
    .query("idempotencyKeys")
    .withIndex("by_key", (q) => q.eq("tenantId", tenantId).eq("key", key).eq("name", name).eq("id", id))
    .unique();
  if (document && now <= document.expiresAt) return false;
  if (document) await db.delete("idempotencyKeys", document._id);
  await db.insert("idempotencyKeys", { tenantId, key, name, id, expiresAt: now + IDEMPOTENCY_TTL_MS });
  return true;
}

/** Consumes a `cost` that has already been incurred, whatever the limit. Returns what `peek` would. */
export const recordUsage = mutation({
  args: createLazyValidator(() =>
    vLimitArgs()
      .omit("cost", "hold")
      .extend({ cost: v.number(), idempotencyKey: v.optional(v.string()) }),
  ),
  returns: createLazyValidator(vStatus),
  handler: async (ctx, { idempotencyKey, ...args }): Promise<Status> => {
    const now = Date.now();
    validateIncurredCost(args.cost);
    const request = await resolveRequest(ctx, args, now);
    if (idempotencyKey === undefined || (await claimIdempotencyKey(ctx, request, "usage", idempotencyKey, now))) {
      const [result] = await checkBatches(ctx, [[{ ...request, isRecordedUsage: true }]], now);
      const { credits, approximate } = result!;
      // The result ignores a block. Otherwise it saves reading every shard, which would conflict on a hot key.
      if (request.enforced.blockedUntil === 0)
        return { ...toStatus({ ...result!, now, consumed: 0 }), credits, approximate };
    }
    return readStatus(ctx.db, request, now);
  },
});

/** Returns the decision that `checkRateLimit` would make and the origin of the limit, and consumes nothing. */
export const previewCheck = query({
  args: createLazyValidator(vQueryArgs),
  returns: createLazyValidator(vPreview),
  handler: async (ctx, args): Promise<Preview> => {
    const now = Date.now();
    const request = await resolveRequest(ctx, args, now);
    const { enforced, laterPolicies, cost, origin } = request;
    const { counter: storedCounter, credits } = await readUsage(ctx.db, request, enforced);
    const counter = storedCounter ?? createCounter(enforced, now);
    const phases = [createPhase(0, enforced, counter, credits), ...(await readPhases(ctx.db, request, laterPolicies))];
    const { allowed, reason, retryAfter } = quotaAt(phases, now, cost);
    const status = getCreditedStatus(counter, enforced, now, credits);
    return { allowed, reason, retryAfter, ...status, used: getUsage(counter, enforced, now), ...origin };
  },
});

/** Corrects each hold to the true `cost`, in one transaction. */
export const settleAll = mutation({
  args: { holdIds: v.array(v.string()), cost: v.number(), declarations: vDeclarations() },
  returns: v.object({ results: v.array(v.object({ settled: v.boolean() })) }),
  handler: async (ctx, { holdIds, cost, declarations }): Promise<{ results: { settled: boolean }[] }> => {
    const now = Date.now();
    const resolveStoredLimit = createStoredLimitResolver(ctx, now, declarations);
    validateArray("holdIds", holdIds, 0, MAX_BATCH_SIZE);
    const isSettled = await settleHolds(ctx, holdIds, cost, now, resolveStoredLimit);
    return { results: isSettled.map((settled) => ({ settled })) };
  },
});

/** Adds `amount` to a key's credits, or removes it if negative. Returns the balance. */
export const grantCredits = mutation({
  args: createLazyValidator(() =>
    vLimitArgs().omit("cost", "hold").extend({ amount: v.number(), idempotencyKey: v.string() }),
  ),
  returns: v.object({ credits: v.number() }),
  handler: async (ctx, { amount, idempotencyKey, ...args }): Promise<{ credits: number }> => {
    const now = Date.now();
    validateCreditAmount(amount);
    if (!args.credits) throw createConfigError("grantCredits", "requires a fixed-window limit with credits: true");
    const request = await resolveRequest(ctx, args, now);
    if (!(await claimIdempotencyKey(ctx, request, "grant", idempotencyKey, now))) {
      return { credits: await readCreditBalance(ctx.db, request.counterKey, args.name) };
    }
    const credits = await addCredits(ctx, request.counterKey, args.name, amount, now);
    // Recording a cost of 0 marks the key for `listThrottled` if it is now exhausted.
    if (credits === 0 && isMetered(args))
      await checkBatches(ctx, [[{ ...request, cost: 0, isRecordedUsage: true }]], now);
    return { credits };
  },
});

export const getSettledOverage = internalQuery({
  args: { overageId: v.id("overages") },
  returns: v.object({ amount: v.number(), lastWriteTime: v.number() }),
  handler: (ctx, { overageId }): Promise<SettledOverage> => readSettledOverage(ctx.db, overageId),
});
