// Each shape describes its fields, for JSON Schema and for reuse. The limiter's own validation then runs on the whole
// object, so a schema accepts exactly what the limiter does.
import * as z from "zod";
import { CALENDAR_UNITS, type CalendarWindow } from "../core/calendar.ts";
import { MAX_DURATION_MS } from "../core/duration.ts";
import { RateLimiterError } from "../core/errors.ts";
import { ALGORITHM_NAMES, MAX_SHARDS } from "../core/limit.ts";
import { compilePatterns } from "../core/rules/patterns.ts";
import { collectPatterns, OPERATORS } from "../core/rules/rule.ts";
import { validateRule } from "../core/rules/validate.ts";
import { MAX_LIMIT } from "../core/validation.ts";
import { FixedWindow, SlidingWindow, TokenBucket, type TokenBucketOptions, type WindowOptions } from "./classes.ts";
import { createBackend } from "./createBackend.ts";
import { parseConfig } from "./options.ts";
import { parseLimiterOptions, validateRequestContext, type RateLimiterOptions } from "./rateLimiter.ts";
import { MemoryStorage, type MemoryStorageOptions } from "./storage/memoryStorage.ts";
import type { Clock, RateLimitCondition, RateLimitConfig, RateLimitContext, RateLimitRule } from "./types.ts";

/** Makes the compiler reject a shape that lacks a field of `Options`. */
type ShapeOf<Options> = { [Field in keyof Required<Options>]: z.ZodType<Options[Field]> };

/** `validate` receives only the fields of `shape`, so that an application can extend the schema. */
function createSchema<Shape extends z.ZodRawShape>(
  shape: Shape,
  validate: (value: z.output<z.ZodObject<Shape>>) => unknown,
): z.ZodObject<Shape, z.core.$strict> {
  return z.strictObject(shape).check(({ value, issues }) => {
    if (issues.length > 0) return;
    try {
      validate(Object.fromEntries(Object.entries(value).filter(([field]) => Object.hasOwn(shape, field))) as never);
    } catch (error) {
      if (!(error instanceof RateLimiterError)) throw error;
      const { message, code, field = "" } = error;
      issues.push({ code: "custom", input: value, path: toIssuePath(field, value), message, params: { code } });
    }
  });
}

/** Converts a field such as `rule.conditions[0].value` to a path, without the segments that `root` does not have. */
function toIssuePath(field: string, root: unknown): PropertyKey[] {
  const path: PropertyKey[] = [];
  let value = Object(root);
  for (const [name, subscript] of field.matchAll(/\w+|\[(\d+|".*")\]/g)) {
    const segment: PropertyKey = subscript === undefined ? name : JSON.parse(subscript);
    if (!Object.hasOwn(value, segment)) continue;
    path.push(segment);
    value = Object(value[segment]);
  }
  return path;
}

/** An optional object that is passed through by reference, since zod would copy it without its prototype. */
function createReferenceSchema<T>(jsonSchema?: z.core.JSONSchema.ObjectSchema): z.ZodOptional<z.ZodType<T, T>> {
  return (z.unknown().meta({ type: "object", ...jsonSchema }) as z.ZodType<T, T>).optional();
}

const limit = z.int().min(1).max(MAX_LIMIT);
const duration = z.union([z.int().min(1).max(MAX_DURATION_MS), z.string()]);
const algorithm = z.enum(ALGORITHM_NAMES).optional();
const window = z.union([
  ...duration.options,
  z.strictObject({
    every: z.enum(CALENDAR_UNITS),
    timeZone: z.string().optional(),
    anchor: z.union([z.number(), z.literal("tenant")]).optional(),
  } satisfies ShapeOf<CalendarWindow>),
]);
const scalar = z.union([z.string(), z.number(), z.boolean()]);
const condition = z.strictObject({
  field: z.string(),
  operator: z.enum(OPERATORS),
  value: z.union([...scalar.options, z.array(scalar)]),
} satisfies ShapeOf<RateLimitCondition>);
const clock = createReferenceSchema<Clock>();
const windowShape = { limit, windowMs: duration, clock } satisfies ShapeOf<WindowOptions>;

/** Validates a `RateLimitConfig`. */
export const RateLimitConfigSchema = createSchema(
  {
    id: z.string().optional(),
    description: z.string().optional(),
    limit,
    window,
    algorithm,
    capacity: limit.optional(),
    refill: z.enum(["continuous", "interval"]).optional(),
    maxWait: duration.optional(),
    lockout: z.union([...duration.options, z.array(duration)]).optional(),
    shards: z.union([z.int().min(1).max(MAX_SHARDS), z.literal("auto")]).optional(),
    shadow: z.boolean().optional(),
  } satisfies ShapeOf<RateLimitConfig>,
  (config) => parseConfig("config", config),
);

/** Validates a `RateLimitRule` on its own. `RateLimiterOptionsSchema` also validates it against its limit. */
export const RateLimitRuleSchema = createSchema(
  {
    id: z.string().optional(),
    description: z.string().optional(),
    priority: z.number().optional(),
    conditions: z.array(condition).optional(),
    limit: limit.optional(),
    window: window.optional(),
    algorithm,
    capacity: limit.optional(),
    bypass: z.boolean().optional(),
    block: z.boolean().optional(),
    shadow: z.boolean().optional(),
  } satisfies ShapeOf<RateLimitRule>,
  (rule) => {
    validateRule("rule", rule);
    const patterns = collectPatterns([rule]);
    compilePatterns(patterns.map(({ field, pattern }) => ({ field: field.replace("rules[0]", "rule"), pattern })));
  },
);

/** Validates the context of a `check`. */
export const RateLimitContextSchema = createSchema(
  {
    key: z.string(),
    tenantId: z.string().optional(),
    userId: z.string().nullish(),
    ip: z.string().nullish(),
    path: z.string().nullish(),
    method: z.string().nullish(),
    metadata: createReferenceSchema<Record<string, unknown>>(),
  } satisfies ShapeOf<RateLimitContext>,
  validateRequestContext,
);

/** Validates the options of `createRateLimiter`. */
export const RateLimiterOptionsSchema = createSchema(
  {
    defaultConfig: RateLimitConfigSchema,
    storage: createReferenceSchema<RateLimiterOptions["storage"]>(),
    // The limiter validates the list as a whole, and so rejects an oversized one before compiling its patterns.
    rules: z.array(z.strictObject(RateLimitRuleSchema.shape)).optional(),
    enableTenantLimits: z.boolean().optional(),
    tenantMultipliers: createReferenceSchema<Record<string, number>>({
      type: "object",
      additionalProperties: { type: "number", minimum: 0 },
    }),
    keyPrefix: z.string().optional(),
    retryJitter: z.int().min(0).max(MAX_DURATION_MS).optional(),
    rng: createReferenceSchema<RateLimiterOptions["rng"]>(),
    clock,
    bus: createReferenceSchema<RateLimiterOptions["bus"]>(),
    logger: createReferenceSchema<RateLimiterOptions["logger"]>(),
  } satisfies ShapeOf<RateLimiterOptions>,
  (options) => createBackend(parseLimiterOptions(options), options.storage),
);

/** Validates the options of `TokenBucket`. */
export const TokenBucketOptionsSchema = createSchema(
  {
    capacity: limit,
    refillRate: z.number().positive().max(MAX_LIMIT),
    initialTokens: z.int().min(0).max(MAX_LIMIT).optional(),
    clock,
  } satisfies ShapeOf<TokenBucketOptions>,
  (options) => new TokenBucket(options),
);

/** Validates the options of `SlidingWindow`. */
export const SlidingWindowOptionsSchema = createSchema(windowShape, (options) => new SlidingWindow(options));

/** Validates the options of `FixedWindow`. */
export const FixedWindowOptionsSchema = createSchema(windowShape, (options) => new FixedWindow(options));

/** Validates the options of `MemoryStorage`. */
export const MemoryStorageOptionsSchema = createSchema(
  {
    maxSize: z.int().min(1).optional(),
    qps: z.number().min(0).optional(),
    clock,
  } satisfies ShapeOf<MemoryStorageOptions>,
  (options) => new MemoryStorage(options),
);
