import type { FunctionHandle } from "convex/server";
import { ConvexError, v } from "convex/values";
import { ATTEMPT_FAILED, isFailedAttempt } from "./src/protocol/convexErrors.ts";
import { mutation } from "./_generated/server.ts";

/** Runs an app's mutation for `limiter.attempt`. Only a throw rolls back writes, so `false` and `null` become one. */
export const run = mutation({
  args: { handle: v.string(), args: v.any() },
  returns: v.any(),
  handler: async (ctx, { handle, args }): Promise<unknown> => {
    const value: unknown = await ctx.runMutation(handle as FunctionHandle<"mutation">, args);
    if (isFailedAttempt(value)) throw new ConvexError(ATTEMPT_FAILED);
    return value;
  },
});
