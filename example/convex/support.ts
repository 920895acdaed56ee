// The support panel. These functions are public only for the demo: a real app first verifies that the caller is staff.
import type { Preview } from "convex-rate-limiter";
import { v } from "convex/values";
import { mutation, query } from "./_generated/server.js";
import { customer, limiter, user } from "./limits.ts";

const { tenantId } = customer;
const RAISE_DURATION_MS = 120_000;

export type ThrottledKey = { name: "tokens" | "login"; tenantId?: string; key: string; until?: number } & Preview;

/**
 * Returns the first page of throttled keys of each limit, with the decision that a request would get. A query does not
 * rerun as time passes, so the page changes `cacheKey` when a raise expires.
 */
export const listThrottled = query({
  args: { cacheKey: v.number() },
  handler: async (ctx): Promise<ThrottledKey[]> => {
    const throttledKeys: ThrottledKey[] = [];
    for (const name of ["tokens", "login"] as const) {
      const { entries } = await limiter.listThrottled(ctx, { name });
      for (const entry of entries) {
        if (entry.reason === "suspended") continue;
        const { tenantId, key, until } = entry;
        const preview = await limiter.previewCheck(ctx, name, { tenantId, key });
        throttledKeys.push({ name, tenantId, key, until, ...preview });
      }
    }
    return throttledKeys;
  },
});

export const getRaiseExpiry = query({
  args: {},
  handler: async (ctx): Promise<number | null> => (await limiter.getTenant(ctx, { tenantId }))?.expiresAt ?? null,
});

/** Doubles the customer's limits until `expiresAt`. A multiplier also applies to a plan that is chosen in the meantime. */
export const grantRaise = mutation({
  args: {},
  handler: (ctx): Promise<null> =>
    limiter.setTenant(ctx, { tenantId, multiplier: 2, expiresAt: Date.now() + RAISE_DURATION_MS }),
});

export const unlockLogin = mutation({ args: {}, handler: (ctx): Promise<null> => limiter.reset(ctx, "login", user) });
