export type { ThrottledEntry } from "./client/admin.ts";
export type { AttemptOutcome } from "./client/attempt.ts";
export { registerRoutes, type RoutesOptions } from "./client/endpoint/routes.ts";
export { RateLimiter } from "./client/rateLimiter.ts";
export type {
  Allowed,
  BatchResult,
  CheckArgs,
  CounterArgs,
  LimitConfig,
  LimiterOptions,
  NamedCheckArgs,
  Refused,
  RunActionCtx,
  RunMutationCtx,
  RunQueryCtx,
} from "./client/types.ts";
export {
  batchResultValidator,
  previewValidator,
  resultValidator,
  statusValidator,
  thresholdEventValidator,
} from "./client/validators.ts";
export type { Watch } from "./client/watch.ts";
export type { CalendarWindow } from "./core/calendar.ts";
export type { Status } from "./core/counter.ts";
export type { Result } from "./core/decision.ts";
export type { Duration } from "./core/duration.ts";
export type { ThresholdEvent } from "./core/metering.ts";
export type { Condition, Context, Rule } from "./core/rules/rule.ts";
export type { Snapshot } from "./core/snapshot.ts";
export type { TenantSettings, TenantUpdate } from "./core/tenant.ts";
export { RATE_LIMIT_HEADERS, type HeadersOption } from "./http/headers.ts";
export { ipKey } from "./http/ip.ts";
export { isRateLimitError, rateLimitHeaders, rateLimitResponse, type RateLimitError } from "./http/response.ts";
export type { Preview } from "./protocol/validators.ts";
