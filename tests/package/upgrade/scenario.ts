// The app configuration that both versions run: generateFixture.ts on 0.1.0, and upgrade.test.ts on today's build.
import { convexTest } from "convex-test";
import { anyApi, httpRouter } from "convex/server";

export const UPGRADE_TIME = Date.UTC(2027, 0, 15, 12);
export const SECRET = "0123456789abcdef0123456789abcdef";

const LIMITS = {
  fixed: { limit: 100, window: "1h" },
  monthly: { limit: 100, window: { every: "month", timeZone: "Europe/Paris", anchor: Date.UTC(2026, 4, 20) } },
  sliding: { algorithm: "sliding-window", limit: 100, window: "1h" },
  bucket: { algorithm: "token-bucket", limit: 100, window: "100d" },
  intervalBucket: { algorithm: "token-bucket", limit: 100, window: "1d", refill: "interval" },
  sharded: { limit: 100, window: "1h", shards: 4 },
  shardedSliding: { algorithm: "sliding-window", limit: 100, window: "1h", shards: 4 },
  shardedBucket: { algorithm: "token-bucket", limit: 100, window: "100d", shards: 4 },
  autoSharded: { limit: 100, window: "1h", shards: "auto" },
  login: { limit: 1, window: "1m", lockout: ["10m", "1h"] },
  ruled: { limit: 100, window: "1h" },
};

/** The limits on which the fixture has 30 units of usage for the key "user", of which 10 are an open hold. */
export const METERED_LIMITS = Object.keys(LIMITS).filter((name) => name !== "login" && name !== "ruled");

const createRule = (field, operator, value, fields) => ({ conditions: [{ field, operator, value }], ...fields });

/** Stored rules, each with a context that it matches. Version 0.2.0 would reject the first two in `setRules`. */
export const STORED_RULES = {
  "an abbreviated time zone": {
    rule: createRule("userId", "eq", "zone", { limit: 11, window: { every: "day", timeZone: "CST" } }),
    context: { userId: "zone" },
  },
  "a day number as its anchor": {
    rule: createRule("userId", "eq", "anchor", { limit: 12, window: { every: "month", anchor: 28 } }),
    context: { userId: "anchor" },
  },
  "an id": {
    rule: createRule("metadata.plan", "in", ["pro"], { id: "pro", limit: 13, algorithm: "sliding-window" }),
    context: { metadata: { plan: "pro" } },
  },
  "a pattern": { rule: createRule("path", "matches", "^/api/", { limit: 14 }), context: { path: "/api/users" } },
  "a literal wildcard": { rule: createRule("path", "eq", "/files/*", { limit: 15 }), context: { path: "/files/*" } },
  "a trailing slash": { rule: createRule("path", "eq", "/Billing/", { limit: 16 }), context: { path: "/Billing/" } },
  "a mapped address": {
    rule: createRule("ip", "eq", "::ffff:198.51.100.4", { limit: 17 }),
    context: { ip: "::ffff:198.51.100.4" },
  },
  "an ip that is not an address": {
    rule: createRule("ip", "eq", "unknown", { limit: 18 }),
    context: { ip: "unknown" },
  },
};

/** Options for `createRateLimiter`, each with a context for which the fixture's adapter has 3 units of usage. */
export const ADAPTER_CASES = {
  ...Object.fromEntries(
    ["fixed", "monthly", "sliding", "bucket", "intervalBucket"].map((name) => [
      name,
      { options: { defaultConfig: LIMITS[name] }, context: { key: name } },
    ]),
  ),
  tenant: { options: { defaultConfig: LIMITS.fixed, keyPrefix: "api" }, context: { key: "user:1", tenantId: "org" } },
  rule: {
    options: { defaultConfig: LIMITS.fixed, rules: [createRule("path", "eq", "/Billing/", { window: "2h" })] },
    context: { key: "rule", path: "/Billing/" },
  },
  lockout: { options: { defaultConfig: { ...LIMITS.login, limit: 3 } }, context: { key: "lockout" } },
};

/**
 * Runs one version's component as the root of a convex-test instance, so that its tables are accessible.
 * `client` and `component` are that version's "convex-rate-limiter" and "convex-rate-limiter/test".
 */
export function createDeployment(client, component) {
  const limiter = new client.RateLimiter(anyApi, LIMITS);
  const http = httpRouter();
  client.registerRoutes(http, anyApi, { secret: SECRET });
  const modules = { ...component.modules, "./http.js": async () => ({ default: http }) };
  const t = convexTest({ schema: component.schema, modules, transactionLimits: true });
  return {
    t,
    callLimiter: (method, ...args) => t.mutation((ctx) => limiter[method](ctx, ...args)),
    readTable: (table) => t.run((ctx) => ctx.db.query(table).collect()),
  };
}
