// The component's functions, called directly and through the typed client.
import { RateLimiter } from "convex-rate-limiter";
import { v } from "convex/values";
import { components } from "./_generated/api.js";
import { action, mutation, query } from "./_generated/server.js";

export const login = action({
  args: { email: v.string() },
  handler: async (ctx, args) => {
    await ctx.runMutation(components.rateLimiter.rateLimits.enforceRateLimit, {
      key: "login:" + args.email,
      limit: 5,
      window: "15m",
    });
  },
});

export const sendMessage = action({
  args: { userId: v.string() },
  handler: async (ctx, args): Promise<{ allowed: boolean; remaining: number; resetAt: number }> => {
    return await ctx.runMutation(components.rateLimiter.rateLimits.checkRateLimit, {
      key: "ai-chat:" + args.userId,
      limit: 20,
      window: "1h",
    });
  },
});

export const getQuota = query({
  args: { userId: v.string() },
  handler: async (ctx, args): Promise<{ remaining: number; resetAt: number | null }> => {
    return await ctx.runQuery(components.rateLimiter.rateLimits.peek, {
      key: "ai-chat:" + args.userId,
      limit: 20,
      window: "1h",
    });
  },
});

export const limiter = new RateLimiter(components.rateLimiter, { upload: { limit: 1, window: "1d" } });

export const upload = mutation({
  args: { userId: v.string() },
  handler: (ctx, args) => limiter.check(ctx, "upload", { key: args.userId }),
});
