// A streamed model call, charged to the customer's token budget. The reply is written to the database, so it reaches
// every tab and survives a lost connection.
import { streamText, wrapLanguageModel } from "ai";
import { isRateLimitError } from "convex-rate-limiter";
import { createMeterMiddleware } from "convex-rate-limiter/ai";
import { ConvexError, v } from "convex/values";
import { internal } from "./_generated/api.js";
import type { Doc } from "./_generated/dataModel.js";
import { internalAction, internalMutation, mutation, query, type QueryCtx } from "./_generated/server.js";
import { MAX_OUTPUT_TOKENS, MAX_PROMPT_LENGTH } from "./constants.ts";
import { customer, limiter } from "./limits.ts";
import { countTokens, mockModel } from "./mockModel.ts";
import { vOutcome, type Outcome } from "./schema.ts";

export const { query: budget } = limiter.watch("tokens", customer);

export const getReply = query({ args: {}, handler: findReply });

/** Starts a reply. Does nothing while one is streaming, so a double click makes one call. */
export const ask = mutation({
  args: { prompt: v.string() },
  handler: async (ctx, { prompt }): Promise<void> => {
    if (prompt.trim() === "" || prompt.length > MAX_PROMPT_LENGTH) {
      throw new ConvexError(
        `The prompt must have 1 to ${MAX_PROMPT_LENGTH.toLocaleString("en-US")} characters, and must not be blank.`,
      );
    }
    const previous = await findReply(ctx);
    if (previous && !previous.outcome) return;
    if (previous) await ctx.db.delete("replies", previous._id);
    const reply = { tenantId: customer.tenantId, promptTokens: countTokens(prompt), text: "" };
    const replyId = await ctx.db.insert("replies", reply);
    await ctx.scheduler.runAfter(0, internal.chat.generateReply, { replyId, prompt });
  },
});

/** `generateReply` aborts the model call when its next write finds this outcome. */
export const stop = mutation({
  args: {},
  handler: async (ctx): Promise<void> => {
    const reply = await findReply(ctx);
    if (reply && !reply.outcome) await ctx.db.patch("replies", reply._id, { outcome: { status: "stopped" } });
  },
});

export const generateReply = internalAction({
  args: { replyId: v.id("replies"), prompt: v.string() },
  handler: async (ctx, { replyId, prompt }): Promise<void> => {
    const middleware = createMeterMiddleware(ctx, limiter, { name: "tokens", ...customer });
    const abortController = new AbortController();
    let outcome: Outcome = { status: "failed" };

    const { textStream } = streamText({
      model: wrapLanguageModel({ model: mockModel, middleware }),
      prompt,
      maxOutputTokens: MAX_OUTPUT_TOKENS,
      abortSignal: abortController.signal,
      onFinish({ finishReason }) {
        if (finishReason === "stop") outcome = { status: "completed" };
        if (finishReason === "length") outcome = { status: "truncated" };
      },
      onError({ error }) {
        if (!isRateLimitError(error)) return console.error(error);
        outcome = { status: "refused", remaining: error.data.remaining, limit: error.data.limit };
      },
    });
    try {
      for await (const delta of textStream) {
        const isStreaming = await ctx.runMutation(internal.chat.appendText, { replyId, delta });
        if (!isStreaming) abortController.abort();
      }
    } finally {
      // After an abort, the stream ends before the hold is settled.
      await middleware.waitForSettlement();
      await ctx.runMutation(internal.chat.finishReply, {
        replyId,
        outcome,
        chargedTokens: middleware.getChargedCost(),
      });
    }
  },
});

/** Returns false, and appends nothing, if the reply has been stopped. */
export const appendText = internalMutation({
  args: { replyId: v.id("replies"), delta: v.string() },
  handler: async (ctx, { replyId, delta }): Promise<boolean> => {
    const reply = await ctx.db.get("replies", replyId);
    if (!reply || reply.outcome) return false;
    await ctx.db.patch("replies", replyId, { text: reply.text + delta });
    return true;
  },
});

export const finishReply = internalMutation({
  args: { replyId: v.id("replies"), outcome: vOutcome, chargedTokens: v.number() },
  handler: async (ctx, { replyId, outcome, chargedTokens }): Promise<void> => {
    const reply = await ctx.db.get("replies", replyId);
    if (reply) await ctx.db.patch("replies", replyId, { outcome: reply.outcome ?? outcome, chargedTokens });
  },
});

function findReply(ctx: QueryCtx): Promise<Doc<"replies"> | null> {
  return ctx.db
    .query("replies")
    .withIndex("by_tenant", (q) => q.eq("tenantId", customer.tenantId))
    .unique();
}
