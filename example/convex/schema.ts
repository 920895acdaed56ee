// The app's own tables. The limiter keeps its counters, credits and history in the component's.
import { thresholdEventValidator } from "convex-rate-limiter";
import { defineSchema, defineTable } from "convex/server";
import { v, type Infer } from "convex/values";

export const vAlgorithm = v.union(v.literal("fixedWindow"), v.literal("slidingWindow"), v.literal("tokenBucket"));
export type Algorithm = Infer<typeof vAlgorithm>;

export const vPlan = v.union(v.literal("free"), v.literal("pro"));
export type Plan = Infer<typeof vPlan>;

/** How a model call ended. A `truncated` reply reached the end of the budget. */
export const vOutcome = v.union(
  v.object({
    status: v.union(v.literal("completed"), v.literal("truncated"), v.literal("stopped"), v.literal("failed")),
  }),
  v.object({ status: v.literal("refused"), remaining: v.number(), limit: v.number() }),
);
export type Outcome = Infer<typeof vOutcome>;

export default defineSchema({
  // The number of allowed and refused requests in each second, for the timelines.
  requestCounts: defineTable({
    algorithm: vAlgorithm,
    startsAt: v.number(),
    allowedCount: v.number(),
    refusedCount: v.number(),
  }).index("by_algorithm", ["algorithm", "startsAt"]),

  // The latest reply of each tenant. It has no `outcome` while it streams.
  replies: defineTable({
    tenantId: v.string(),
    promptTokens: v.number(),
    text: v.string(),
    outcome: v.optional(vOutcome),
    chargedTokens: v.optional(v.number()),
  }).index("by_tenant", ["tenantId"]),

  alerts: defineTable(thresholdEventValidator).index("by_tenant", ["tenantId"]),

  // The holds and attempts of sandbox.ts.
  sandboxWrites: defineTable({ tenantId: v.string(), holdId: v.optional(v.string()) }).index("by_tenant", ["tenantId"]),
});
