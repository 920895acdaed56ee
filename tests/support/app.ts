import { defineTestApp } from "convex-test";
import { defineSchema, defineTable } from "convex/server";
import { v } from "convex/values";
import { RateLimiter } from "../../src/index.ts";
import { testComponent } from "./testComponent.ts";

/** Runs an app with a `RateLimiter`, a `notes` table, and the functions that `defineFunctions` returns. */
export function openApp(limits, options, defineFunctions = () => ({})) {
  const app = defineTestApp({
    schema: defineSchema({ notes: defineTable({ text: v.string() }) }),
    components: { rateLimiter: testComponent },
  });
  const limiter = new RateLimiter(app.components.rateLimiter, limits, options);
  const { api, createTest } = app.defineModules({ app: defineFunctions(app, limiter) });
  const t = createTest({ transactionLimits: true });
  const callFromAction = (method, ...args) => t.action((ctx) => limiter[method](ctx, ...args));
  const listNotes = async () => (await t.run((ctx) => ctx.db.query("notes").collect())).map(({ text }) => text);
  return { t, api: api.app, limiter, callFromAction, listNotes };
}
