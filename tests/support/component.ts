import { convexTest } from "convex-test";
import { makeFunctionReference } from "convex/server";
import { vi } from "vitest";
import schema from "../../schema.ts";
import { createComponentModules } from "./testComponent.ts";

/** Runs the component as the root app, with access to its tables and with Convex's transaction limits enabled. */
export function openComponent() {
  const t = convexTest({ schema, modules: createComponentModules(), transactionLimits: true });
  const bindMutation = (path) => (args) => t.mutation(makeFunctionReference(path), args);
  const bindQuery = (path) => (args) => t.query(makeFunctionReference(path), args);
  const bindAdmin = (bind, names) => Object.fromEntries(names.map((name) => [name, bind(`admin:${name}`)]));
  const runScheduledFunctions = () => t.finishAllScheduledFunctions(vi.runAllTimers, 1000);
  const listDocuments = (table) => t.run((ctx) => ctx.db.query(table).collect());

  /** Returns the document count of each table that is not empty. */
  async function countDocuments() {
    const counts = {};
    for (const table of Object.keys(schema.tables)) {
      const { length } = await listDocuments(table);
      if (length > 0) counts[table] = length;
    }
    return counts;
  }

  return {
    t,
    bindMutation,
    bindQuery,
    check: bindMutation("rateLimits:checkRateLimit"),
    enforce: bindMutation("rateLimits:enforceRateLimit"),
    checkAll: (...limits) => bindMutation("rateLimits:checkRateLimits")({ limits }),
    enforceAll: (...limits) => bindMutation("rateLimits:enforceRateLimits")({ limits }),
    peek: bindQuery("rateLimits:peek"),
    reset: bindMutation("rateLimits:reset"),
    settle: ({ holdId }, cost) => bindMutation("rateLimits:settle")({ holdId, cost }),
    admin: {
      ...bindAdmin(bindMutation, ["setTenant", "removeTenant", "setRules", "block", "unblock", "erase"]),
      ...bindAdmin(bindQuery, ["getTenant", "getRules", "list"]),
    },
    purge: async () => {
      await bindMutation("purge:run")({});
      await runScheduledFunctions();
    },
    runScheduledFunctions,
    listDocuments,
    countDocuments,
  };
}
