// The app's limits and plans.
import { RateLimiter } from "convex-rate-limiter";
import { components, internal } from "./_generated/api.js";
import type { Algorithm, Plan } from "./schema.ts";

// The type is explicit because `internal` refers back to the modules that use `limiter`.
export const limiter: RateLimiter<Algorithm | "login" | "tokens", Plan> = new RateLimiter(
  components.rateLimiter,
  {
    fixedWindow: { limit: 5, window: "10s" },
    slidingWindow: { limit: 5, window: "10s", algorithm: "sliding-window" },
    tokenBucket: { limit: 5, window: "10s", algorithm: "token-bucket" },
    // `listThrottled` reports the locked keys of limits with `history`.
    login: { limit: 3, window: "30s", lockout: ["30s", "1m"], history: "1d" },
    // A real budget would use `window: { every: "month", anchor: "tenant" }`.
    tokens: {
      limit: 500,
      window: "5m",
      credits: true,
      history: "7d",
      thresholds: [0.8],
      onThreshold: internal.alerts.record,
    },
  },
  { plans: { free: {}, pro: { tokens: { limit: 2000 } } } },
);

// Every visitor is this user of this customer, so all tabs show the same quotas. A real app reads both from `ctx.auth`.
export const user = { key: "demo" };
export const customer = { tenantId: "acme", key: "org" };
