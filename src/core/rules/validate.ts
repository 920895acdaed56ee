// Validates rules when they are written, and the context of each request.
import { createConfigError, createValueError, formatType } from "../errors.ts";
import { parseAddressRange } from "../ip.ts";
import { parseWindow, validateAlgorithm, validateAlgorithmOptions, type ParsedLimit } from "../limit.ts";
import {
  isRecord,
  validateArray,
  validateBoolean,
  validateEnum,
  validateKnownFields,
  validateLimit,
  validateSize,
  validateString,
} from "../validation.ts";
import { findSyntaxError, simplifyPattern } from "./patternSyntax.ts";
import { OPERATORS, type Condition, type Context, type Rule } from "./rule.ts";

const MAX_RULES = 2000;
/** At three bytes per character, a list still fits in one Convex document of 1 MiB. */
const MAX_RULES_SIZE = 300_000;
const MAX_CONDITIONS = 32;
const MAX_LIST_ITEMS = 4096;
const MAX_ID_BYTES = 64;
const MAX_PATTERN_BYTES = 512;
const MAX_CONTEXT_SIZE = 8192;

const RULE_LIMIT_FIELDS = ["limit", "window", "algorithm", "capacity"] as const;
const RULE_FIELDS = ["id", "description", "priority", "conditions", "bypass", "block", "shadow", ...RULE_LIMIT_FIELDS];
const CONDITION_FIELDS = ["field", "operator", "value"];
const REQUEST_FIELD = /^(key|tenantId|userId|ip|path|method|metadata(\.[^.]+)+)$/;
const HTTP_METHOD = /^(?!(?:all|any)$)[a-z][\w-]*$/i;
/** The wildcards and parameters of routers: `*`, `:id`, `{id}`, `[id]` and `<id>`. */
const ROUTE_SYNTAX = /\*|\/[:{[<]/;
/** A value with no leading slash, a trailing space, several paths, or regex syntax. */
const NON_PATH = /^(?!\/)|[\s$]$|[\s,|]\/|\.\+/;

/**
 * Validates `rules` without loading the regex engine; `compilePatterns` completes the validation of their patterns.
 * `base` is the limit that the rules inherit from, if it is known.
 */
export function validateRules(rules: readonly Rule[], base?: ParsedLimit): void {
  validateSize("rules", validateArray("rules", rules, 0, MAX_RULES), MAX_RULES_SIZE);
  for (const [index, rule] of rules.entries()) validateRule(`rules[${index}]`, rule, base);
}

export function validateRule(path: string, rule: Rule, base?: ParsedLimit): void {
  validateKnownFields(path, rule, RULE_FIELDS);
  const { id, description = "", priority = 0, conditions = [], limit, window, algorithm, capacity } = rule;
  if (id !== undefined) validateString(`${path}.id`, id, MAX_ID_BYTES);
  if (typeof description !== "string") throw createValueError(`${path}.description`, "must be a string", description);
  if (!Number.isFinite(priority)) throw createValueError(`${path}.priority`, "must be a finite number", priority);
  if (limit !== undefined) validateLimit(`${path}.limit`, limit);
  if (capacity !== undefined) validateLimit(`${path}.capacity`, capacity);
  if (window !== undefined) parseWindow(`${path}.window`, window);
  if (algorithm !== undefined || base) {
    const effective = validateAlgorithm(`${path}.algorithm`, algorithm === undefined ? base?.algorithm : algorithm);
    validateAlgorithmOptions(`${path}.`, { capacity, window: window ?? base?.calendar }, effective);
  }
  const [bypass, block, shadow] = (["bypass", "block", "shadow"] as const).map((flag) =>
    validateBoolean(`${path}.${flag}`, rule[flag]),
  );
  if (bypass && (block || shadow)) throw createConfigError(`${path}.bypass`, "cannot be combined with block or shadow");
  const ignoredField = (bypass || block) && RULE_LIMIT_FIELDS.find((field) => rule[field] !== undefined);
  if (ignoredField) {
    const requirement = `cannot be combined with ${block ? "block" : "bypass"}, which applies from the first request and counts nothing`;
    throw createConfigError(`${path}.${ignoredField}`, requirement);
  }
  for (const [index, condition] of validateArray(`${path}.conditions`, conditions, 0, MAX_CONDITIONS).entries()) {
    const conditionPath = `${path}.conditions[${index}]`;
    validateCondition(conditionPath, condition);
    if (conditions.slice(0, index).some((earlier) => isContradiction(earlier, condition))) {
      const requirement = `contradicts an earlier condition on ${condition.field}. All conditions must hold; use "in" for alternatives`;
      throw createConfigError(conditionPath, requirement);
    }
  }
}

/** Two `ip` values can both hold, because ranges nest. */
function isContradiction(a: Condition, b: Condition): boolean {
  return a.operator === "eq" && b.operator === "eq" && a.field === b.field && a.field !== "ip" && a.value !== b.value;
}

function validateCondition(path: string, condition: Condition): void {
  validateKnownFields(path, condition, CONDITION_FIELDS);
  const { field, value } = condition;
  if (typeof field !== "string" || !REQUEST_FIELD.test(field)) {
    const requirement = 'must be key, tenantId, userId, ip, path, method, or a path such as "metadata.plan"';
    throw createValueError(`${path}.field`, requirement, field);
  }
  const operator = validateEnum(`${path}.operator`, condition.operator, OPERATORS);
  if (operator === "matches") return validatePattern(`${path}.value`, field, value);
  const isList = operator === "in" || operator === "nin";
  const items = isList ? validateArray(`${path}.value`, value as unknown[], 0, MAX_LIST_ITEMS) : [value];
  for (let index = 0; index < items.length; index++) {
    const item = items[index];
    const requirement = findUnmetRequirement(field, item);
    if (requirement === undefined) continue;
    const itemPath = isList ? `${path}.value[${index}]` : `${path}.value`;
    // The values of other fields can identify a person.
    if (field === "path" || field === "method") throw createValueError(itemPath, requirement, item);
    throw createConfigError(itemPath, `${requirement}; received ${formatType(item)}`);
  }
}

/** Rejects a value that `field` can never equal: `eq` would never hold, and `neq` always would. */
function findUnmetRequirement(field: string, value: unknown): string | undefined {
  if (typeof value !== "string") {
    if (!field.startsWith("metadata.")) return `must be a string, because ${field} is one`;
    if (typeof value !== "boolean" && !Number.isFinite(value)) return "must be a string, a finite number or a boolean";
  } else if (field === "ip" && !parseAddressRange(value)) {
    return 'must be an IP address or a CIDR range, such as "198.51.100.0/24"';
  } else if (field === "method" && !HTTP_METHOD.test(value)) {
    return 'must be one HTTP method, such as "POST"';
  } else if (field === "path" && (ROUTE_SYNTAX.test(value) || NON_PATH.test(value))) {
    return 'must be one literal path that starts with "/". For a wildcard or a parameter, use "matches" with a pattern such as "^/users/[^/]+$"';
  }
  return undefined;
}

function validatePattern(path: string, field: string, value: unknown): void {
  const pattern = validateString(path, value, MAX_PATTERN_BYTES);
  if (field === "ip" && pattern.includes("/") && parseAddressRange(pattern)) {
    throw createConfigError(path, 'is a CIDR range, which needs the operator "eq" or "in"');
  }
  const syntaxError = findSyntaxError(pattern);
  if (syntaxError) throw createValueError(path, `must be an RE2 pattern: ${syntaxError}`, pattern);
  // These are valid RE2, but cannot match what their author meant.
  const simplified = simplifyPattern(pattern);
  if (/^\/\^|\$\/[a-z]*$/.test(simplified)) {
    throw createValueError(path, "must be an RE2 pattern without enclosing slashes; write the flag i as (?i)", pattern);
  }
  if (field !== "path") return;
  if (/\/(?::[a-z]|\{[a-z]|\*(?:\/|$))/i.test(simplified)) {
    const requirement = "must be an RE2 pattern, not a route: write a parameter as [^/]+ and a prefix as ^/api/";
    throw createValueError(path, requirement, pattern);
  }
  if (/^(?:\(\?:\))?\^[a-z]/i.test(simplified)) {
    throw createValueError(path, 'must match a path that starts with "/", as "^/billing" does', pattern);
  }
}

export const CONTEXT_FIELDS = ["userId", "ip", "path", "method", "metadata"] as const;

export function validateContext({ userId, ip, path, method, metadata }: Context): void {
  const size =
    getLength("userId", userId) + getLength("ip", ip) + getLength("path", path) + getLength("method", method);
  if (metadata !== undefined && !isRecord(metadata)) {
    throw createConfigError("context.metadata", `must be an object; received ${formatType(metadata)}`);
  }
  if (metadata || size > MAX_CONTEXT_SIZE) validateSize("context", metadata, MAX_CONTEXT_SIZE, size);
}

function getLength(field: string, value: unknown): number {
  if (value === undefined || value === null) return 0;
  if (typeof value === "string") return value.length;
  throw createConfigError(`context.${field}`, `must be a string; received ${formatType(value)}`);
}
