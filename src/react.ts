export * from "./quota.ts";
export type { LiveQuota } from "./react/quotaStore.ts";
export { useRateLimit, type UseRateLimitOptions } from "./react/useRateLimit.ts";
