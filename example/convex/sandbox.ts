// The functions that `npm run test:deployment` calls; an app does not need them. Each acts only on the tenant that is
// derived from its `token`, a random UUID, so a caller can neither read nor erase anyone else's data.
import { RateLimiter, type AttemptOutcome } from "convex-rate-limiter";
import { ConvexError, v } from "convex/values";
import { components, internal } from "./_generated/api.js";
import { internalMutation, mutation, query, type QueryCtx } from "./_generated/server.js";
import { readAlerts } from "./alerts.ts";

const limiter: RateLimiter<"sandboxSmall" | "sandboxLarge" | "sandboxMetered"> = new RateLimiter(
  components.rateLimiter,
  {
    sandboxSmall: { limit: 3, window: "1h" },
    sandboxLarge: { limit: 200, window: "1h" },
    sandboxMetered: { limit: 100, window: "1h", thresholds: [0.8, 1], onThreshold: internal.alerts.record },
  },
);

const token = v.string();
const name = v.union(v.literal("sandboxSmall"), v.literal("sandboxLarge"), v.literal("sandboxMetered"));

/** The prefix separates these tenants from the app's, and the format keeps a token from being guessed. */
function getCounter(token: string): { tenantId: string; key: string } {
  if (!/^[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}$/.test(token)) throw new ConvexError("token must be a lower-case UUID");
  return { tenantId: `sandbox:${token}`, key: "key" };
}

export const check = mutation({
  args: { token, name, cost: v.optional(v.number()) },
  handler: (ctx, { token, name, cost }) => limiter.check(ctx, name, { ...getCounter(token), cost }),
});

export const enforce = mutation({
  args: { token, name },
  handler: (ctx, { token, name }) => limiter.enforce(ctx, name, getCounter(token)),
});

export const peek = query({
  args: { token, name },
  handler: (ctx, { token, name }) => limiter.peek(ctx, name, getCounter(token)),
});

export const { query: watch } = limiter.watch("sandboxSmall", {
  args: { token },
  tenantId: (_ctx, { token }) => getCounter(token).tenantId,
  key: (_ctx, { token }) => getCounter(token).key,
});

/** Stores the hold's id, because `settle` accepts the id of any tenant's hold. Returns the id of that document. */
export const hold = mutation({
  args: { token, name, cost: v.number() },
  handler: async (ctx, { token, name, cost }) => {
    const counter = getCounter(token);
    const { holdId } = await limiter.enforce(ctx, name, { ...counter, cost, hold: true });
    return ctx.db.insert("sandboxWrites", { tenantId: counter.tenantId, holdId });
  },
});

export const settle = mutation({
  args: { token, writeId: v.id("sandboxWrites"), cost: v.number() },
  handler: async (ctx, { token, writeId, cost }) => {
    const write = await ctx.db.get("sandboxWrites", writeId);
    if (write?.tenantId !== getCounter(token).tenantId || !write.holdId) {
      throw new ConvexError("writeId must be the result of hold for the same token");
    }
    return limiter.settle(ctx, { holdId: write.holdId, cost });
  },
});

export const attempt = mutation({
  args: { token, shouldSucceed: v.boolean() },
  handler: (ctx, args): Promise<AttemptOutcome<boolean>> =>
    limiter.attempt(ctx, { name: "sandboxSmall", ...getCounter(args.token) }, internal.sandbox.insertWrite, args),
});

export const insertWrite = internalMutation({
  args: { token, shouldSucceed: v.boolean() },
  handler: async (ctx, { token, shouldSucceed }): Promise<boolean> => {
    await ctx.db.insert("sandboxWrites", { tenantId: getCounter(token).tenantId });
    return shouldSucceed;
  },
});

export const countWrites = query({
  args: { token },
  handler: async (ctx, { token }) => (await readWrites(ctx, getCounter(token).tenantId)).length,
});

export const listAlerts = query({
  args: { token },
  handler: (ctx, { token }) => readAlerts(ctx, getCounter(token).tenantId),
});

/** Deletes the tenant's data, and the counter of `/api/hello?name=sandbox:<token>`. */
export const erase = mutation({
  args: { token },
  handler: async (ctx, { token }): Promise<void> => {
    const { tenantId } = getCounter(token);
    await limiter.erase(ctx, { tenantId });
    await limiter.erase(ctx, { key: tenantId });
    for (const { _id } of await readAlerts(ctx, tenantId)) await ctx.db.delete("alerts", _id);
    for (const { _id } of await readWrites(ctx, tenantId)) await ctx.db.delete("sandboxWrites", _id);
  },
});

function readWrites(ctx: QueryCtx, tenantId: string) {
  return ctx.db
    .query("sandboxWrites")
    .withIndex("by_tenant", (q) => q.eq("tenantId", tenantId))
    .collect();
}
