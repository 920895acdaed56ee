// Usage alerts. The limiter schedules `record` once per threshold and window.
import { thresholdEventValidator } from "convex-rate-limiter";
import { v } from "convex/values";
import { internal } from "./_generated/api.js";
import type { Doc } from "./_generated/dataModel.js";
import { internalMutation, query, type QueryCtx } from "./_generated/server.js";
import { customer } from "./limits.ts";

/** Stores an alert until its window ends. A real app would also send an email. */
export const record = internalMutation({
  args: thresholdEventValidator,
  handler: async (ctx, event): Promise<void> => {
    const alertId = await ctx.db.insert("alerts", event);
    await ctx.scheduler.runAt(event.resetAt, internal.alerts.expire, { alertId });
  },
});

export const expire = internalMutation({
  args: { alertId: v.id("alerts") },
  handler: async (ctx, { alertId }): Promise<void> => {
    if (await ctx.db.get("alerts", alertId)) await ctx.db.delete("alerts", alertId);
  },
});

export const list = query({ args: {}, handler: (ctx) => readAlerts(ctx, customer.tenantId) });

export function readAlerts(ctx: QueryCtx, tenantId: string): Promise<Doc<"alerts">[]> {
  return ctx.db
    .query("alerts")
    .withIndex("by_tenant", (q) => q.eq("tenantId", tenantId))
    .collect();
}
