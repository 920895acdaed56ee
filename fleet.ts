// The functions behind the HTTP endpoint of `ConvexStorage`. Items are JSON text, so that one which a validator would
// reject, or which Convex cannot serialize, does not fail its whole batch.
import { v } from "convex/values";
import type { MutationCtx } from "./_generated/server.ts";
import { mutation, query } from "./src/component/builders.ts";
import { checkBatches } from "./src/component/check.ts";
import { deleteCounter, readCounter, resetCounters } from "./src/component/counters.ts";
import { settleHolds } from "./src/component/holds.ts";
import type { ResolvedRequest } from "./src/component/request.ts";
import { getCounterExpiry } from "./src/core/counter.ts";
import type { Result } from "./src/core/decision.ts";
import { createConfigError, RateLimiterError } from "./src/core/errors.ts";
import { parseLimit } from "./src/core/limit.ts";
import { decodeKind, encodeKind } from "./src/core/policy.ts";
import { CONTEXT_FIELDS } from "./src/core/rules/validate.ts";
import { validateArray, validateBoolean, validateKnownFields } from "./src/core/validation.ts";
import { MAX_BATCH_ITEMS, type ItemError } from "./src/protocol/endpoint.ts";
import { vLimitArgs, vResult, type LimitArgs } from "./src/protocol/validators.ts";
import {
  createCounterFilter,
  createStoredLimitResolver,
  parseRequest,
  resolveRequest,
  resolveRequests,
  type ParsedRequest,
} from "./utils.ts";

const ITEM_FIELDS = [...Object.keys(vLimitArgs().fields), "declaredKind"];

const vItemError = v.object({ error: v.object({ code: v.string(), message: v.string() }) });
type ItemResult = Result | ItemError;

/** Validates what `vLimitArgs` would have and `parseRequest` does not. */
function parseItem(text: string): LimitArgs {
  const item: LimitArgs & { declaredKind?: string } = JSON.parse(text);
  validateKnownFields("limit", item, ITEM_FIELDS);
  const { declaredKind, ...args } = item;
  const kind = declaredKind && encodeKind(parseLimit(args));
  if (kind !== declaredKind) {
    throw createConfigError(
      "window",
      `and algorithm must be ${formatKind(declaredKind!)}, as the app declares ${JSON.stringify(args.name)} with plans, credits or history; received ${formatKind(kind!)}`,
    );
  }
  validateBoolean("hold", args.hold);
  if (args.context !== undefined) validateKnownFields("context", args.context, CONTEXT_FIELDS);
  return args;
}

function formatKind(kind: string): string {
  const { algorithm, window, calendar } = decodeKind(kind);
  const anchor = calendar?.isTenantAnchored ? ' with anchor "tenant"' : "";
  return `${calendar ? `every ${calendar.every} in ${calendar.timeZone}${anchor}` : `${window} ms`} and "${algorithm}"`;
}

function tryParseRequest(text: string): ParsedRequest | RateLimiterError {
  try {
    return parseRequest(parseItem(text));
  } catch (error) {
    if (error instanceof RateLimiterError) return error;
    throw error;
  }
}

/** Applies `transform` to the `items` that are not errors, and keeps the errors in their positions. */
async function mapValidItems<Item, Output>(
  items: (Item | RateLimiterError)[],
  transform: (validItems: Item[]) => Promise<Output[]>,
): Promise<(Output | RateLimiterError)[]> {
  const outputs = await transform(items.filter((item): item is Item => !(item instanceof RateLimiterError)));
  return items.map((item) => (item instanceof RateLimiterError ? item : outputs.shift()!));
}

/** Decides each item on its own, in order, with one write for each counter. An invalid item fails alone. */
export const checkEach = mutation({
  args: { limits: v.array(v.string()) },
  returns: v.array(v.union(vResult(), vItemError)),
  handler: async (ctx, { limits }): Promise<ItemResult[]> => {
    const now = Date.now();
    const parsedItems = validateArray("limits", limits, 0, MAX_BATCH_ITEMS).map(tryParseRequest);
    const resolvedItems = await mapValidItems(parsedItems, (requests: ParsedRequest[]) =>
      resolveRequests(ctx, requests, now),
    );
    // A server settles or refunds a hold when its request ends, so one that stays open belongs to a server that crashed.
    const results = await mapValidItems(resolvedItems, (requests: ResolvedRequest[]) =>
      checkBatches(
        ctx,
        requests.map((request) => [{ ...request, isShortHold: true }]),
        now,
      ),
    );
    return results.map((result) =>
      result instanceof RateLimiterError ? { error: { code: result.code, message: result.message } } : result,
    );
  },
});

function settleItems(ctx: MutationCtx, items: string[], cost: number | undefined): Promise<boolean[]> {
  const holdIds = validateArray("holds", items, 0, MAX_BATCH_ITEMS).map((text) => String(JSON.parse(text)?.holdId));
  const now = Date.now();
  return settleHolds(ctx, holdIds, cost, now, createStoredLimitResolver(ctx, now));
}

/** Refunds each `{ holdId }` in full, and returns whether it was open. */
export const refundEach = mutation({
  args: { holds: v.array(v.string()) },
  returns: v.array(v.boolean()),
  handler: (ctx, { holds }): Promise<boolean[]> => settleItems(ctx, holds, 0),
});

/** Settles each `{ holdId }` at its estimate, and returns whether it was open. */
export const settleEach = mutation({
  args: { holds: v.array(v.string()) },
  returns: v.array(v.boolean()),
  handler: (ctx, { holds }): Promise<boolean[]> => settleItems(ctx, holds, undefined),
});

/** Returns the counter and its policy as JSON text, or `"null"`. The caller passes `now`, so a cached result is current. */
export const read = query({
  args: { limit: v.string(), now: v.number() },
  returns: v.string(),
  handler: async (ctx, { limit, now }): Promise<string> => {
    const { counterKey, enforced: policy } = await resolveRequest(ctx, parseItem(limit), now);
    const counter = await readCounter(ctx.db, counterKey, policy);
    return JSON.stringify(counter && now < getCounterExpiry(counter, policy) ? { counter, policy } : null);
  },
});

/** Deletes the counters that a request consumes from. */
export const reset = mutation({
  args: { limit: v.string() },
  returns: v.null(),
  handler: async (ctx, { limit }): Promise<null> => {
    await resetCounters(ctx, await resolveRequest(ctx, parseItem(limit), Date.now()));
    return null;
  },
});

/** Deletes the counters of a key under a limit and each of its declared and stored rules. */
export const resetKey = mutation({
  args: { limit: v.string() },
  returns: v.null(),
  handler: async (ctx, { limit }): Promise<null> => {
    const request = parseRequest(parseItem(limit));
    const { tenantId, key } = request.counterKey;
    const isOwnCounter = await createCounterFilter(ctx, request);
    const heads = ctx.db
      .query("counters")
      .withIndex("by_key", (q) => q.eq("tenantId", tenantId).eq("key", key).eq("name", request.base.name));
    for await (const head of heads) if (isOwnCounter(head)) await deleteCounter(ctx, head);
    return null;
  },
});
