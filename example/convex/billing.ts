// Plans, credits and usage history. The mutations are public only for the demo: a real app makes them internal, and
// calls them from its payment provider's webhook.
import { v } from "convex/values";
import { mutation, query } from "./_generated/server.js";
import { TOP_UP_CREDITS } from "./constants.ts";
import { customer, limiter } from "./limits.ts";
import { vPlan, type Plan } from "./schema.ts";

const { tenantId } = customer;
const CHART_HOURS = 12;
const HOUR_MS = 3_600_000;

export const getPlan = query({
  args: {},
  handler: async (ctx): Promise<Plan> => (await limiter.getTenant(ctx, { tenantId }))?.plan ?? "free",
});

export const changePlan = mutation({
  args: { plan: vPlan },
  handler: (ctx, { plan }): Promise<null> => limiter.setTenant(ctx, { tenantId, plan }),
});

/** A repeated `paymentId` grants nothing, so a webhook may be delivered twice. */
export const buyCredits = mutation({
  args: { paymentId: v.string() },
  handler: (ctx, { paymentId }): Promise<{ credits: number }> =>
    limiter.grantCredits(ctx, "tokens", { ...customer, amount: TOP_UP_CREDITS, idempotencyKey: paymentId }),
});

/** Returns the usage of the hours before `to`. It is an argument because a query does not rerun as time passes. */
export const getHourlyUsage = query({
  args: { to: v.number(), timeZone: v.string() },
  handler: async (ctx, { to, timeZone }): Promise<{ start: number; used: number }[]> => {
    const from = to - CHART_HOURS * HOUR_MS;
    const hours = await limiter.getUsageHistory(ctx, "tokens", { ...customer, from, to, interval: "hour", timeZone });
    return hours.slice(-CHART_HOURS);
  },
});
