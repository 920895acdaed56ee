// A login that counts only failed attempts, and locks the account.
import type { AttemptOutcome } from "convex-rate-limiter";
import { v } from "convex/values";
import { internal } from "./_generated/api.js";
import { internalMutation, mutation } from "./_generated/server.js";
import { limiter, user } from "./limits.ts";

export const { query: attempts } = limiter.watch("login", user);

export const signIn = mutation({
  args: { password: v.string() },
  // The request has no `tenantId`, so that raising a tenant's limits allows no more attempts.
  handler: (ctx, args): Promise<AttemptOutcome<boolean>> =>
    limiter.attempt(ctx, { name: "login", ...user }, internal.login.verifyPassword, args),
});

/** A real app compares a hash here, and creates a session. */
export const verifyPassword = internalMutation({
  args: { password: v.string() },
  handler: (_ctx, { password }): boolean => password === "open sesame",
});
