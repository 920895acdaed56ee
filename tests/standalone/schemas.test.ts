import { convexTest } from "convex-test";
import * as fc from "fast-check";
import { expect, test } from "vitest";
import * as z from "zod";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import * as standalone from "../../src/standalone/index.ts";
import { register } from "../../src/test.ts";

const { RateLimitConfigSchema, RateLimitContextSchema, RateLimiterOptionsSchema } = standalone;
const config = { limit: 5, window: "1m" };
const options = { defaultConfig: config };
const createPatternCondition = (value) => ({ field: "path", operator: "matches", value });

test.for([
  ["RateLimitConfigSchema", config, { window: "60" }, ["window"]],
  ["RateLimitConfigSchema", config, { window: { every: "day", timeZone: "Mars" } }, ["window", "timeZone"]],
  ["RateLimitConfigSchema", config, { lockout: ["1m", "1M"] }, ["lockout", 1]],
  ["RateLimitConfigSchema", config, { capacity: 9 }, ["capacity"]],
  ["RateLimitRuleSchema", { limit: 1 }, { priority: NaN }, ["priority"]],
  ["RateLimitRuleSchema", {}, { conditions: [createPatternCondition("(?=a)")] }, ["conditions", 0, "value"]],
  ["RateLimitContextSchema", { key: "a", ip: null }, { key: "" }, ["key"]],
  ["RateLimitContextSchema", { key: "a" }, { userId: 7 }, ["userId"]],
  ["RateLimitContextSchema", { key: "a" }, { metadata: [] }, ["metadata"]],
  ["RateLimiterOptionsSchema", options, { defaultConfig: { ...config, window: "60" } }, ["defaultConfig", "window"]],
  ["RateLimiterOptionsSchema", options, { rules: [{}, { capacity: 2 }] }, ["rules", 1, "capacity"]],
  ["RateLimiterOptionsSchema", options, { tenantMultipliers: { 'a."b': -1 } }, ["tenantMultipliers", 'a."b']],
  ["RateLimiterOptionsSchema", options, { tenantMultipliers: new Map() }, ["tenantMultipliers"]],
  ["RateLimiterOptionsSchema", options, { storage: {} }, ["storage"]],
  ["RateLimiterOptionsSchema", options, { storage: null }, ["storage"]],
  ["TokenBucketOptionsSchema", { capacity: 5, refillRate: 0.1 }, { initialTokens: 6 }, ["initialTokens"]],
  ["TokenBucketOptionsSchema", { capacity: 5, refillRate: 0.1 }, { refillRate: 1e-20 }, ["refillRate"]],
  ["SlidingWindowOptionsSchema", { limit: 5, windowMs: "1s" }, { windowMs: 0 }, ["windowMs"]],
  ["FixedWindowOptionsSchema", { limit: 5, windowMs: 1000 }, { clock: {} }, ["clock"]],
  ["MemoryStorageOptionsSchema", {}, { maxSize: 1e9 }, ["maxSize"]],
])("%s accepts %j, and reports %j at the path %j", ([name, validValue, invalidFields, path]) => {
  const schema = Reflect.get(standalone, name);
  expect(schema.parse(validValue)).toEqual(validValue);
  expect(schema.safeParse({ ...validValue, ...invalidFields }).error.issues).toMatchObject([{ path }]);
  const invalidValues = [undefined, null, 5, [], { ...validValue, unknownField: 1 }];
  expect(invalidValues.filter((value) => schema.safeParse(value).success)).toEqual([]);
});

test("a schema that is nested in another reports the limiter's message at the full path", () => {
  const { error } = z.object({ api: RateLimitConfigSchema }).safeParse({ api: { ...config, window: "60" } });
  expect(error.issues).toMatchObject([
    { path: ["api", "window"], message: expect.stringMatching(/^window "60" is ambiguous/) },
  ]);
});

test("an extended schema accepts its new field and keeps the limiter's validation", () => {
  const schema = RateLimitConfigSchema.extend({ owner: z.string() });
  expect(schema.safeParse({ ...config, owner: "a" }).success).toBe(true);
  expect(schema.safeParse({ ...config, owner: "a", capacity: 9 }).success).toBe(false);
});

test("RateLimiterOptionsSchema returns a storage and a clock by reference", () => {
  const storage = new standalone.MemoryStorage();
  const parsedOptions = RateLimiterOptionsSchema.parse({ ...options, storage, clock: Date });
  expect(parsedOptions.storage).toBe(storage);
  expect(parsedOptions.clock).toBe(Date);
});

test.for(Object.keys(standalone).filter((name) => name.endsWith("Schema")))(
  "%s converts to a JSON Schema with the fields of its shape",
  (name) => {
    const schema = Reflect.get(standalone, name);
    const jsonSchema = z.toJSONSchema(schema);
    expect(jsonSchema).toMatchObject({ type: "object", additionalProperties: false });
    expect(Object.keys(jsonSchema.properties)).toEqual(Object.keys(schema.shape));
  },
);

test("the JSON Schema of RateLimitConfigSchema has the required fields, bounds and choices", () => {
  expect(z.toJSONSchema(RateLimitConfigSchema)).toMatchObject({
    required: ["limit", "window"],
    properties: { limit: { type: "integer", minimum: 1, maximum: 1e12 }, algorithm: { enum: ALGORITHM_NAMES } },
  });
});

test("the schemas and the component accept the same limits, rules and contexts", async () => {
  const createMostlyValid = (validValues, invalidValues) =>
    fc.oneof({ weight: 12, arbitrary: fc.constantFrom(...validValues) }, fc.constantFrom(...invalidValues));
  const createRecord = (fields, ...requiredKeys) => fc.record(fields, { requiredKeys, noNullPrototype: true });
  const limit = createMostlyValid([1, 1e12], [0, -1, 1.5, NaN, Infinity, 1e12 + 1, "5", null]);
  const window = createMostlyValid(
    [1, "1h30m", "400d"],
    [0, "1M", "60", "401d", { every: "month" }, { every: "year" }],
  );
  const algorithm = createMostlyValid(ALGORITHM_NAMES, ["leaky"]);
  const capacity = createMostlyValid([undefined], [5, 0]);
  const condition = createRecord(
    {
      field: createMostlyValid(["path", "metadata.a"], ["plan"]),
      operator: createMostlyValid(["eq", "matches"], ["in", "gt"]),
      value: createMostlyValid(["a"], ["(", 1, ["a"]]),
    },
    "field",
    "operator",
    "value",
  );
  const rule = createRecord({
    limit,
    window,
    algorithm,
    capacity,
    bypass: fc.boolean(),
    block: createMostlyValid([false], [true, 1]),
    conditions: fc.array(condition, { maxLength: 1 }),
  });
  const configs = createRecord(
    {
      limit,
      window,
      algorithm,
      capacity,
      lockout: createMostlyValid(["1m"], [[], 0]),
      shards: createMostlyValid([1], [4, 0, "auto"]),
    },
    "limit",
    "window",
  );
  const key = createMostlyValid(["a", "é".repeat(1024)], ["", "é".repeat(1025), 5]);
  const contexts = createRecord(
    { key, tenantId: createMostlyValid(["t"], ["", "t".repeat(129)]), userId: createMostlyValid(["u"], [1]) },
    "key",
  );

  const t = convexTest({ modules: { "./_generated/api.js": async () => ({}) } });
  const component = register(t);
  const outcomes = [];
  await fc.assert(
    fc.asyncProperty(configs, fc.array(rule, { maxLength: 1 }), contexts, async (defaultConfig, rules, context) => {
      const { userId, ...counterKey } = context;
      const args = { ...defaultConfig, ...counterKey, rules, context: { userId, path: "a", metadata: { a: "a" } } };
      const isAccepted = await t.query(component.rateLimits.peek, args).then(
        () => true,
        () => false,
      );
      outcomes.push(isAccepted);
      expect(
        RateLimiterOptionsSchema.safeParse({ defaultConfig, rules }).success &&
          RateLimitContextSchema.safeParse(context).success,
      ).toBe(isAccepted);
    }),
    { seed: 6, numRuns: 400 },
  );
  expect(outcomes.filter(Boolean).length).toSatisfy((count) => count > 100 && count < 300);
});
