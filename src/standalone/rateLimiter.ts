import { MAX_DURATION_MS } from "../core/duration.ts";
import { createConfigError } from "../core/errors.ts";
import { compilePatterns } from "../core/rules/patterns.ts";
import { collectPatterns } from "../core/rules/rule.ts";
import { CONTEXT_FIELDS, validateContext, validateRules } from "../core/rules/validate.ts";
import { parseTenantMultipliers } from "../core/tenant.ts";
import {
  validateBoolean,
  validateCost,
  validateInteger,
  validateKey,
  validateKnownFields,
  validateName,
  validateTenantId,
} from "../core/validation.ts";
import { toRateLimitResult, type CheckRequest, type LimiterConfig, type MutableResult } from "./backend.ts";
import { assertNotInConvex } from "./convexRuntime.ts";
import { createBackend, validateStorage, type Storage } from "./createBackend.ts";
import { invokeListener, logIfStorageFailure } from "./logging.ts";
import { parseConfig, validateClock, validateLogger, validateMethods } from "./options.ts";
import { toStoredState } from "./storage/adapterStore.ts";
import { MemoryStorage } from "./storage/memoryStorage.ts";
import type {
  CallOptions,
  Clock,
  EventBusLike,
  LoggerLike,
  RateLimitConfig,
  RateLimitContext,
  RateLimitResult,
  RateLimitRule,
  RateLimitState,
  Rng,
} from "./types.ts";

export type RateLimiterOptions = {
  /** The limit for a request that matches no rule. Rules inherit the options that they omit from it. */
  defaultConfig: RateLimitConfig;
  /** Where counters are stored. A new `MemoryStorage` by default. */
  storage?: Storage;
  /** Of the rules that match a request, the one with the highest `priority` applies. */
  rules?: RateLimitRule[];
  /** `false` ignores `tenantMultipliers`. Each tenant has separate counters either way. */
  enableTenantLimits?: boolean;
  /** By tenant id, the factor for that tenant's limit and capacity. 0 blocks the tenant. */
  tenantMultipliers?: Record<string, number>;
  /** The name of the limit. Overrides `defaultConfig.id`. */
  keyPrefix?: string;
  /** The maximum random ms to add to each `retryAfter`, so that refused clients do not all retry at once. */
  retryJitter?: number;
  /** The source of the jitter. `Math.random` by default. */
  rng?: Rng;
  /** The `clock` of a `MemoryStorage` by default, or else the system clock. */
  clock?: Clock;
  /** Receives an event for each refusal and each reset. */
  bus?: EventBusLike;
  /** Receives refusals, storage failures and listener errors, without keys. */
  logger?: LoggerLike;
};

export type CheckOptions = CallOptions & {
  /** The number of units to consume: an integer, 1 by default. A cost of 0 only reads. */
  cost?: number;
};

export type RateLimiterInstance = {
  /**
   * Consumes `options.cost` units if they are within the limit.
   * @param context The key, its tenant, and the fields that rules test.
   * @returns The result. A refusal has `allowed: false`; it is not an error.
   * @throws {RateLimiterError} If the input is invalid or the storage fails.
   */
  check(this: void, context: RateLimitContext, options?: CheckOptions): Promise<RateLimitResult>;
  /**
   * Deletes counters, with their locks.
   * @param target A context, for the counters that it consumes from; or a key, for those of every rule and no tenant.
   * @throws {RateLimiterError} If the input is invalid or the storage fails.
   */
  reset(this: void, target: string | RateLimitContext, options?: CallOptions): Promise<void>;
  /**
   * Reads a counter without consuming from it.
   * @param target A context, for the counter that it consumes from; or a key, for that of no rule and no tenant.
   * @returns A copy of the counter, or null if it is absent or has expired.
   * @throws {RateLimiterError} If the input is invalid or the storage fails.
   */
  getState(this: void, target: string | RateLimitContext, options?: CallOptions): Promise<RateLimitState | null>;
};

const OPTION_FIELDS = /* @__PURE__ */ Object.keys({
  defaultConfig: true,
  storage: true,
  rules: true,
  enableTenantLimits: true,
  tenantMultipliers: true,
  keyPrefix: true,
  retryJitter: true,
  rng: true,
  clock: true,
  bus: true,
  logger: true,
} satisfies Record<keyof RateLimiterOptions, true>);

const REQUEST_CONTEXT_FIELDS = ["key", "tenantId", ...CONTEXT_FIELDS];

/**
 * Creates a limiter that runs in any Node process.
 * @example
 * const limiter = createRateLimiter({ defaultConfig: { limit: 100, window: "1m" } });
 * const { allowed, retryAfter } = await limiter.check({ key: userId });
 * @param options The limit, and optionally its storage, rules and tenants. Later changes to it have no effect.
 * @returns The limiter. Its methods do not use `this`.
 * @throws {RateLimiterError} `RATE_INVALID_CONFIG` if an option is invalid or unknown, or if the counters would be in
 * the memory of a Convex function.
 */
export function createRateLimiter(options: RateLimiterOptions): RateLimiterInstance {
  const config = parseLimiterOptions(options);
  if (options.storage === undefined || options.storage instanceof MemoryStorage) assertNotInConvex();
  const backend = createBackend(config, options.storage);
  const { bus, logger, retryJitter = 0, rng = { next: Math.random } } = options;
  const hasRefusalOptions = retryJitter > 0 || bus !== undefined || logger !== undefined;

  /** Stage 6, report. */
  function reportResult(result: MutableResult, context: RateLimitContext): RateLimitResult {
    if (context.metadata) result.metadata = context.metadata;
    if (!result.allowed && hasRefusalOptions) reportRefusal(result, context);
    return result;
  }

  function reportRefusal(result: MutableResult, { key, tenantId }: RateLimitContext): void {
    const { remaining, resetIn, reason } = result;
    if (retryJitter > 0 && result.retryAfter) result.retryAfter += Math.floor(rng.next() * (retryJitter + 1));
    invokeListener(() => bus?.emit("rate:limit:exceeded", { key, tenantId, remaining, resetIn }), logger);
    invokeListener(() => logger?.debug({ keyPrefix: config.base.name, tenantId, reason }, "rate limit exceeded"));
  }

  async function checkAsync(request: CheckRequest): Promise<RateLimitResult> {
    try {
      return reportResult(toRateLimitResult(await backend.check(request)), request.context);
    } catch (error) {
      return logAndReject(error);
    }
  }

  function logAndReject(error: unknown): Promise<never> {
    logIfStorageFailure(error, logger);
    return Promise.reject(error);
  }

  return {
    check(context, checkOptions) {
      try {
        validateRequestContext(context);
        const cost = checkOptions === undefined ? 1 : parseCheckOptions(checkOptions);
        const result = backend.checkSync?.(context, cost);
        if (result !== undefined) return Promise.resolve(reportResult(result, context));
        return checkAsync({ context, cost, signal: checkOptions?.signal });
      } catch (error) {
        return logAndReject(error);
      }
    },

    async reset(target, callOptions = {}) {
      const { signal } = validateCallOptions(callOptions, ["signal"]);
      const { key, tenantId } = parseTarget(target);
      await backend.reset(target, signal);
      invokeListener(() => bus?.emit("rate:limit:reset", { key, tenantId }), logger);
    },

    async getState(target, callOptions = {}) {
      const { signal } = validateCallOptions(callOptions, ["signal"]);
      const { key } = parseTarget(target);
      const record = await backend.read(target, signal);
      return record ? toStoredState(key, record) : null;
    },
  };
}

/**
 * Creates a limiter and returns only its `check`.
 * @param options As for `createRateLimiter`.
 * @returns The `check` function.
 * @throws {RateLimiterError} `RATE_INVALID_CONFIG` if an option is invalid or unknown.
 */
export function createRateLimitChecker(options: RateLimiterOptions): RateLimiterInstance["check"] {
  return createRateLimiter(options).check;
}

/**
 * Makes one check of cost 1 without a limiter instance.
 * @param context The key and its tenant.
 * @param storage Holds the counters between calls.
 * @param config The limit.
 * @returns The result, as from `check`.
 * @throws {RateLimiterError} If the input is invalid or the storage fails.
 */
export async function getRateLimitResult(
  context: RateLimitContext,
  storage: Storage,
  config: RateLimitConfig,
): Promise<RateLimitResult> {
  if (storage === undefined) throw createConfigError("storage", "is required: it holds the counters between calls");
  return createRateLimiter({ defaultConfig: config, storage }).check(context);
}

export function parseLimiterOptions(options: RateLimiterOptions): LimiterConfig {
  validateKnownFields("options", options, OPTION_FIELDS);
  const { rules = [], enableTenantLimits = true, tenantMultipliers = {}, retryJitter = 0, clock, logger } = options;
  const base = parseConfig("defaultConfig", options.defaultConfig);
  if (options.keyPrefix !== undefined) base.name = validateName("keyPrefix", options.keyPrefix);
  validateRules(rules, base);
  const multipliers = parseTenantMultipliers(tenantMultipliers);
  validateInteger("retryJitter", retryJitter, 0, MAX_DURATION_MS);
  validateStorage(options.storage);
  validateMethods("rng", options.rng, ["next"]);
  validateMethods("bus", options.bus, ["emit"]);
  validateClock(clock);
  validateLogger(logger);
  return {
    base,
    ruleset:
      rules.length > 0
        ? { rules: structuredClone(rules), matches: compilePatterns(collectPatterns(rules)) }
        : undefined,
    multipliers: validateBoolean("enableTenantLimits", enableTenantLimits) ? multipliers : undefined,
    clock,
    logger,
  };
}

/** Returns the cost. */
function parseCheckOptions(options: CheckOptions): number {
  validateCallOptions(options, ["cost", "signal"]);
  return validateCost(options.cost);
}

function parseTarget(target: string | RateLimitContext): RateLimitContext {
  return typeof target === "object" && target !== null ? validateRequestContext(target) : { key: validateKey(target) };
}

/** Also throws the reason of an aborted `signal`. */
function validateCallOptions(options: CallOptions, fields: string[]): CallOptions {
  validateKnownFields("options", options, fields);
  if (options.signal === undefined) return options;
  validateMethods("signal", options.signal, ["throwIfAborted"]);
  options.signal.throwIfAborted();
  return options;
}

export function validateRequestContext(context: RateLimitContext): RateLimitContext {
  if (hasOnlyKey(context)) validateKey(context.key);
  else {
    validateKnownFields("context", context, REQUEST_CONTEXT_FIELDS);
    validateKey(context.key);
    validateTenantId(context.tenantId);
    validateContext(context);
  }
  return context;
}

/** Recognizes the most common context, `{ key }`. An instance of a class can have fields that are not enumerable. */
function hasOnlyKey(context: RateLimitContext): boolean {
  for (const field in context) if (field !== "key") return false;
  return context?.constructor === Object;
}
