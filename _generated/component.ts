/* eslint-disable */
/**
 * Generated `ComponentApi` utility.
 *
 * THIS CODE IS AUTOMATICALLY GENERATED.
 *
 * To regenerate, run `npx convex dev`.
 * @module
 */

import type { FunctionReference } from "convex/server";

/**
 * A utility for referencing a Convex component's exposed API.
 *
 * Useful when expecting a parameter like `components.myComponent`.
 * Usage:
 * ```ts
 * async function myFunction(ctx: QueryCtx, component: ComponentApi) {
 *   return ctx.runQuery(component.someFile.someQuery, { ...args });
 * }
 * ```
 */
export type ComponentApi<Name extends string | undefined = string | undefined> =
  {
    admin: {
      block: FunctionReference<
        "mutation",
        "internal",
        {
          tenantId?: string;
          key: string;
          name: string;
          duration: number | string;
        },
        null,
        Name
      >;
      erase: FunctionReference<
        "mutation",
        "internal",
        { tenantId?: string; key?: string },
        { done: boolean },
        Name
      >;
      getRules: FunctionReference<
        "query",
        "internal",
        { name: string },
        Array<{
          id?: string;
          description?: string;
          priority?: number;
          conditions?: Array<{
            field: string;
            operator: "eq" | "neq" | "in" | "nin" | "matches";
            value: string | number | boolean | Array<string | number | boolean>;
          }>;
          limit?: number;
          window?:
            | number
            | string
            | {
                every: "hour" | "day" | "week" | "month" | "year";
                timeZone?: string;
                anchor?: number | "tenant";
              };
          algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
          capacity?: number;
          bypass?: boolean;
          block?: boolean;
          shadow?: boolean;
        }>,
        Name
      >;
      getTenant: FunctionReference<
        "query",
        "internal",
        { tenantId: string; requestedAt?: number },
        {
          tenantId: string;
          plan?: string;
          billingAnchor?: number;
          multiplier?: number;
          limits?: Array<{ name: string; limit: number }>;
          expiresAt?: number;
        } | null,
        Name
      >;
      list: FunctionReference<
        "query",
        "internal",
        {
          tenantId?: string;
          keyPrefix?: string;
          cursor?: string | null;
          requestedAt?: number;
        },
        {
          counters: Array<{
            key: string;
            name?: string;
            rule?: string;
            algorithm: "fixed-window" | "sliding-window" | "token-bucket";
            window: number;
            limit: number;
            used: number;
            remaining: number;
            resetAt: number | null;
            lockedUntil?: number;
          }>;
          cursor: string | null;
        },
        Name
      >;
      removeTenant: FunctionReference<
        "mutation",
        "internal",
        { tenantId: string },
        null,
        Name
      >;
      setRules: FunctionReference<
        "mutation",
        "internal",
        { name: string; rules: Array<any> },
        null,
        Name
      >;
      setTenant: FunctionReference<
        "mutation",
        "internal",
        {
          tenantId: string;
          plan?: string | null;
          billingAnchor?: number | null;
          multiplier?: number | null;
          limits?: Array<{ name: string; limit: number | null }> | null;
          expiresAt?: number;
        },
        null,
        Name
      >;
      unblock: FunctionReference<
        "mutation",
        "internal",
        { tenantId?: string; key: string; name: string },
        null,
        Name
      >;
    };
    attempts: {
      run: FunctionReference<
        "mutation",
        "internal",
        { handle: string; args: any },
        any,
        Name
      >;
    };
    fleet: {
      checkEach: FunctionReference<
        "mutation",
        "internal",
        { limits: Array<string> },
        Array<
          | {
              allowed: boolean;
              remaining: number;
              resetAt: number;
              limit: number;
              window: number;
              name?: string;
              reason?: "limit" | "lockout" | "blocked" | "too-large";
              retryAfter?: number;
              lockedUntil?: number;
              delay?: number;
              holdId?: string;
              nextUnitAt?: number;
              credits?: number;
              approximate?: boolean;
              bypassed?: boolean;
              wouldRefuse?: boolean;
            }
          | { error: { code: string; message: string } }
        >,
        Name
      >;
      read: FunctionReference<
        "query",
        "internal",
        { limit: string; now: number },
        string,
        Name
      >;
      refundEach: FunctionReference<
        "mutation",
        "internal",
        { holds: Array<string> },
        Array<boolean>,
        Name
      >;
      reset: FunctionReference<
        "mutation",
        "internal",
        { limit: string },
        null,
        Name
      >;
      resetKey: FunctionReference<
        "mutation",
        "internal",
        { limit: string },
        null,
        Name
      >;
      settleEach: FunctionReference<
        "mutation",
        "internal",
        { holds: Array<string> },
        Array<boolean>,
        Name
      >;
    };
    history: {
      getUsageHistory: FunctionReference<
        "query",
        "internal",
        {
          tenantId?: string;
          key: string;
          name: string;
          from: number;
          to: number;
          interval: "hour" | "day";
          timeZone?: string;
          requestedAt?: number;
        },
        Array<{ start: number; used: number }>,
        Name
      >;
      listThrottled: FunctionReference<
        "query",
        "internal",
        {
          name?: string;
          tenantId?: string;
          cursor?: string | null;
          declarations?: Array<{
            name: string;
            limit: number;
            plans: Array<{ name: string; limit?: number; capacity?: number }>;
          }>;
          requestedAt?: number;
        },
        {
          entries: Array<{
            tenantId?: string;
            key?: string;
            name?: string;
            reason: "limit" | "lockout" | "blocked" | "suspended";
            until?: number;
          }>;
          cursor: string | null;
        },
        Name
      >;
    };
    live: {
      snapshot: FunctionReference<
        "query",
        "internal",
        {
          limit: number;
          window:
            | number
            | string
            | {
                every: "hour" | "day" | "week" | "month" | "year";
                timeZone?: string;
                anchor?: number | "tenant";
              };
          algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
          name?: string;
          capacity?: number;
          refill?: "continuous" | "interval";
          maxWait?: number | string;
          lockout?: number | string | Array<number | string>;
          shards?: number | "auto";
          shadow?: boolean;
          credits?: boolean;
          history?: number | string;
          thresholds?: Array<number>;
          onThreshold?: string;
          plans?: Array<{ name: string; limit?: number; capacity?: number }>;
          callLimit?: number;
          multiplier?: number;
          key: string;
          tenantId?: string;
          cost?: number;
          hold?: boolean;
          rules?: Array<any>;
          context?: {
            userId?: string | null;
            ip?: string | null;
            path?: string | null;
            method?: string | null;
            metadata?: Record<string, any>;
          };
        },
        Array<{
          from: number;
          algorithm: "fixed-window" | "sliding-window" | "token-bucket";
          limit: number;
          capacity: number;
          window: number;
          maxWait?: number;
          stepped?: boolean;
          blockedUntil?: number;
          unlimited?: boolean;
          counter?:
            | {
                at: number;
                lock?: {
                  until: number;
                  count: number;
                  cost?: number;
                  previousUntil?: number;
                };
                used: number;
                endsAt: number;
                originalEndsAt?: number;
              }
            | {
                at: number;
                lock?: {
                  until: number;
                  count: number;
                  cost?: number;
                  previousUntil?: number;
                };
                start: number;
                hits: Array<number>;
              }
            | {
                at: number;
                lock?: {
                  until: number;
                  count: number;
                  cost?: number;
                  previousUntil?: number;
                };
                used: number;
                part: number;
                rate: number;
                batch?: number;
                rateChangedAt?: number;
                lows?: Array<number>;
              };
          credits?: number;
        }>,
        Name
      >;
    };
    metering: {
      grantCredits: FunctionReference<
        "mutation",
        "internal",
        {
          limit: number;
          window:
            | number
            | string
            | {
                every: "hour" | "day" | "week" | "month" | "year";
                timeZone?: string;
                anchor?: number | "tenant";
              };
          algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
          name?: string;
          capacity?: number;
          refill?: "continuous" | "interval";
          maxWait?: number | string;
          lockout?: number | string | Array<number | string>;
          shards?: number | "auto";
          shadow?: boolean;
          credits?: boolean;
          history?: number | string;
          thresholds?: Array<number>;
          onThreshold?: string;
          plans?: Array<{ name: string; limit?: number; capacity?: number }>;
          callLimit?: number;
          multiplier?: number;
          key: string;
          tenantId?: string;
          rules?: Array<any>;
          context?: {
            userId?: string | null;
            ip?: string | null;
            path?: string | null;
            method?: string | null;
            metadata?: Record<string, any>;
          };
          amount: number;
          idempotencyKey: string;
        },
        { credits: number },
        Name
      >;
      previewCheck: FunctionReference<
        "query",
        "internal",
        {
          limit: number;
          window:
            | number
            | string
            | {
                every: "hour" | "day" | "week" | "month" | "year";
                timeZone?: string;
                anchor?: number | "tenant";
              };
          algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
          name?: string;
          capacity?: number;
          refill?: "continuous" | "interval";
          maxWait?: number | string;
          lockout?: number | string | Array<number | string>;
          shards?: number | "auto";
          shadow?: boolean;
          credits?: boolean;
          history?: number | string;
          thresholds?: Array<number>;
          onThreshold?: string;
          plans?: Array<{ name: string; limit?: number; capacity?: number }>;
          callLimit?: number;
          multiplier?: number;
          key: string;
          tenantId?: string;
          cost?: number;
          hold?: boolean;
          rules?: Array<any>;
          context?: {
            userId?: string | null;
            ip?: string | null;
            path?: string | null;
            method?: string | null;
            metadata?: Record<string, any>;
          };
          requestedAt?: number;
        },
        {
          remaining: number;
          resetAt: number | null;
          limit: number;
          credits?: number;
          approximate?: boolean;
          allowed: boolean;
          reason?: "limit" | "lockout" | "blocked" | "too-large";
          retryAfter?: number;
          used: number;
          source:
            | "default"
            | "plan"
            | "call"
            | "tenant"
            | "rule"
            | "block"
            | "suspension";
          plan?: string;
          ruleId?: string;
        },
        Name
      >;
      recordUsage: FunctionReference<
        "mutation",
        "internal",
        {
          limit: number;
          window:
            | number
            | string
            | {
                every: "hour" | "day" | "week" | "month" | "year";
                timeZone?: string;
                anchor?: number | "tenant";
              };
          algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
          name?: string;
          capacity?: number;
          refill?: "continuous" | "interval";
          maxWait?: number | string;
          lockout?: number | string | Array<number | string>;
          shards?: number | "auto";
          shadow?: boolean;
          credits?: boolean;
          history?: number | string;
          thresholds?: Array<number>;
          onThreshold?: string;
          plans?: Array<{ name: string; limit?: number; capacity?: number }>;
          callLimit?: number;
          multiplier?: number;
          key: string;
          tenantId?: string;
          rules?: Array<any>;
          context?: {
            userId?: string | null;
            ip?: string | null;
            path?: string | null;
            method?: string | null;
            metadata?: Record<string, any>;
          };
          cost: number;
          idempotencyKey?: string;
        },
        {
          remaining: number;
          resetAt: number | null;
          limit: number;
          credits?: number;
          approximate?: boolean;
        },
        Name
      >;
      settleAll: FunctionReference<
        "mutation",
        "internal",
        {
          holdIds: Array<string>;
          cost: number;
          declarations?: Array<{
            name: string;
            limit: number;
            plans: Array<{ name: string; limit?: number; capacity?: number }>;
          }>;
        },
        { results: Array<{ settled: boolean }> },
        Name
      >;
    };
    rateLimits: {
      checkRateLimit: FunctionReference<
        "mutation",
        "internal",
        {
          limit: number;
          window:
            | number
            | string
            | {
                every: "hour" | "day" | "week" | "month" | "year";
                timeZone?: string;
                anchor?: number | "tenant";
              };
          algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
          name?: string;
          capacity?: number;
          refill?: "continuous" | "interval";
          maxWait?: number | string;
          lockout?: number | string | Array<number | string>;
          shards?: number | "auto";
          shadow?: boolean;
          credits?: boolean;
          history?: number | string;
          thresholds?: Array<number>;
          onThreshold?: string;
          plans?: Array<{ name: string; limit?: number; capacity?: number }>;
          callLimit?: number;
          multiplier?: number;
          key: string;
          tenantId?: string;
          cost?: number;
          hold?: boolean;
          rules?: Array<any>;
          context?: {
            userId?: string | null;
            ip?: string | null;
            path?: string | null;
            method?: string | null;
            metadata?: Record<string, any>;
          };
        },
        {
          allowed: boolean;
          remaining: number;
          resetAt: number;
          limit: number;
          window: number;
          name?: string;
          reason?: "limit" | "lockout" | "blocked" | "too-large";
          retryAfter?: number;
          lockedUntil?: number;
          delay?: number;
          holdId?: string;
          nextUnitAt?: number;
          credits?: number;
          approximate?: boolean;
          bypassed?: boolean;
          wouldRefuse?: boolean;
        },
        Name
      >;
      checkRateLimits: FunctionReference<
        "mutation",
        "internal",
        {
          limits: Array<{
            limit: number;
            window:
              | number
              | string
              | {
                  every: "hour" | "day" | "week" | "month" | "year";
                  timeZone?: string;
                  anchor?: number | "tenant";
                };
            algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
            name?: string;
            capacity?: number;
            refill?: "continuous" | "interval";
            maxWait?: number | string;
            lockout?: number | string | Array<number | string>;
            shards?: number | "auto";
            shadow?: boolean;
            credits?: boolean;
            history?: number | string;
            thresholds?: Array<number>;
            onThreshold?: string;
            plans?: Array<{ name: string; limit?: number; capacity?: number }>;
            callLimit?: number;
            multiplier?: number;
            key: string;
            tenantId?: string;
            cost?: number;
            hold?: boolean;
            rules?: Array<any>;
            context?: {
              userId?: string | null;
              ip?: string | null;
              path?: string | null;
              method?: string | null;
              metadata?: Record<string, any>;
            };
          }>;
        },
        {
          allowed: boolean;
          results: Array<{
            allowed: boolean;
            remaining: number;
            resetAt: number;
            limit: number;
            window: number;
            name?: string;
            reason?: "limit" | "lockout" | "blocked" | "too-large";
            retryAfter?: number;
            lockedUntil?: number;
            delay?: number;
            holdId?: string;
            nextUnitAt?: number;
            credits?: number;
            approximate?: boolean;
            bypassed?: boolean;
            wouldRefuse?: boolean;
          }>;
          retryAfter?: number;
        },
        Name
      >;
      enforceRateLimit: FunctionReference<
        "mutation",
        "internal",
        {
          limit: number;
          window:
            | number
            | string
            | {
                every: "hour" | "day" | "week" | "month" | "year";
                timeZone?: string;
                anchor?: number | "tenant";
              };
          algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
          name?: string;
          capacity?: number;
          refill?: "continuous" | "interval";
          maxWait?: number | string;
          lockout?: number | string | Array<number | string>;
          shards?: number | "auto";
          shadow?: boolean;
          credits?: boolean;
          history?: number | string;
          thresholds?: Array<number>;
          onThreshold?: string;
          plans?: Array<{ name: string; limit?: number; capacity?: number }>;
          callLimit?: number;
          multiplier?: number;
          key: string;
          tenantId?: string;
          cost?: number;
          hold?: boolean;
          rules?: Array<any>;
          context?: {
            userId?: string | null;
            ip?: string | null;
            path?: string | null;
            method?: string | null;
            metadata?: Record<string, any>;
          };
        },
        {
          allowed: boolean;
          remaining: number;
          resetAt: number;
          limit: number;
          window: number;
          name?: string;
          reason?: "limit" | "lockout" | "blocked" | "too-large";
          retryAfter?: number;
          lockedUntil?: number;
          delay?: number;
          holdId?: string;
          nextUnitAt?: number;
          credits?: number;
          approximate?: boolean;
          bypassed?: boolean;
          wouldRefuse?: boolean;
        },
        Name
      >;
      enforceRateLimits: FunctionReference<
        "mutation",
        "internal",
        {
          limits: Array<{
            limit: number;
            window:
              | number
              | string
              | {
                  every: "hour" | "day" | "week" | "month" | "year";
                  timeZone?: string;
                  anchor?: number | "tenant";
                };
            algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
            name?: string;
            capacity?: number;
            refill?: "continuous" | "interval";
            maxWait?: number | string;
            lockout?: number | string | Array<number | string>;
            shards?: number | "auto";
            shadow?: boolean;
            credits?: boolean;
            history?: number | string;
            thresholds?: Array<number>;
            onThreshold?: string;
            plans?: Array<{ name: string; limit?: number; capacity?: number }>;
            callLimit?: number;
            multiplier?: number;
            key: string;
            tenantId?: string;
            cost?: number;
            hold?: boolean;
            rules?: Array<any>;
            context?: {
              userId?: string | null;
              ip?: string | null;
              path?: string | null;
              method?: string | null;
              metadata?: Record<string, any>;
            };
          }>;
        },
        {
          allowed: boolean;
          results: Array<{
            allowed: boolean;
            remaining: number;
            resetAt: number;
            limit: number;
            window: number;
            name?: string;
            reason?: "limit" | "lockout" | "blocked" | "too-large";
            retryAfter?: number;
            lockedUntil?: number;
            delay?: number;
            holdId?: string;
            nextUnitAt?: number;
            credits?: number;
            approximate?: boolean;
            bypassed?: boolean;
            wouldRefuse?: boolean;
          }>;
          retryAfter?: number;
        },
        Name
      >;
      peek: FunctionReference<
        "query",
        "internal",
        {
          limit: number;
          window:
            | number
            | string
            | {
                every: "hour" | "day" | "week" | "month" | "year";
                timeZone?: string;
                anchor?: number | "tenant";
              };
          algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
          name?: string;
          capacity?: number;
          refill?: "continuous" | "interval";
          maxWait?: number | string;
          lockout?: number | string | Array<number | string>;
          shards?: number | "auto";
          shadow?: boolean;
          credits?: boolean;
          history?: number | string;
          thresholds?: Array<number>;
          onThreshold?: string;
          plans?: Array<{ name: string; limit?: number; capacity?: number }>;
          callLimit?: number;
          multiplier?: number;
          key: string;
          tenantId?: string;
          cost?: number;
          hold?: boolean;
          rules?: Array<any>;
          context?: {
            userId?: string | null;
            ip?: string | null;
            path?: string | null;
            method?: string | null;
            metadata?: Record<string, any>;
          };
          requestedAt?: number;
        },
        {
          remaining: number;
          resetAt: number | null;
          limit: number;
          credits?: number;
          approximate?: boolean;
        },
        Name
      >;
      reset: FunctionReference<
        "mutation",
        "internal",
        {
          limit: number;
          window:
            | number
            | string
            | {
                every: "hour" | "day" | "week" | "month" | "year";
                timeZone?: string;
                anchor?: number | "tenant";
              };
          algorithm?: "fixed-window" | "sliding-window" | "token-bucket";
          name?: string;
          capacity?: number;
          refill?: "continuous" | "interval";
          maxWait?: number | string;
          lockout?: number | string | Array<number | string>;
          shards?: number | "auto";
          shadow?: boolean;
          credits?: boolean;
          history?: number | string;
          thresholds?: Array<number>;
          onThreshold?: string;
          plans?: Array<{ name: string; limit?: number; capacity?: number }>;
          callLimit?: number;
          multiplier?: number;
          key: string;
          tenantId?: string;
          cost?: number;
          hold?: boolean;
          rules?: Array<any>;
          context?: {
            userId?: string | null;
            ip?: string | null;
            path?: string | null;
            method?: string | null;
            metadata?: Record<string, any>;
          };
        },
        null,
        Name
      >;
      settle: FunctionReference<
        "mutation",
        "internal",
        {
          holdId: string;
          cost: number;
          declarations?: Array<{
            name: string;
            limit: number;
            plans: Array<{ name: string; limit?: number; capacity?: number }>;
          }>;
        },
        { settled: boolean },
        Name
      >;
    };
  };
