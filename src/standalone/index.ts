export type { FixedWindowState as CounterState } from "../core/algorithms/fixedWindow.ts";
export type { SlidingWindowState } from "../core/algorithms/slidingWindow.ts";
export type { TokenBucketState } from "../core/algorithms/tokenBucket.ts";
export { RateLimiterError, type RateLimiterErrorCode } from "../core/errors.ts";
export { RATE_LIMIT_HEADERS, type HeadersOption } from "../http/headers.ts";
export { ipKey } from "../http/ip.ts";
export {
  FixedWindow,
  SlidingWindow,
  TokenBucket,
  type TokenBucketOptions,
  type WindowOptions as FixedWindowOptions,
  type WindowOptions as SlidingWindowOptions,
} from "./classes.ts";
export { ConvexStorage, type ConvexStorageOptions } from "./convex/convexStorage.ts";
export type { Storage as AnyStorage } from "./createBackend.ts";
export { errorCodeRegistry, registerRateLimiterErrorCodes } from "./errorCodes.ts";
export {
  createIpRateLimiter,
  createRouteRateLimiter,
  type ClientInfo,
  type MiddlewareFn,
  type RateLimiterMiddlewareOptions,
  type RateLimitMiddleware,
} from "./middleware/fetch.ts";
export {
  createRateLimitChecker,
  createRateLimiter,
  getRateLimitResult,
  type CheckOptions,
  type RateLimiterInstance,
  type RateLimiterOptions,
} from "./rateLimiter.ts";
export * from "./schemas.ts";
export { MemoryStorage, type MemoryStorageOptions } from "./storage/memoryStorage.ts";
export { RedisStorage, type RedisStorageOptions } from "./storage/redisStorage.ts";
export type * from "./types.ts";
