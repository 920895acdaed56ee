// Each `validate` function returns its input or throws a RateLimiterError that names `field`.
import { createConfigError, createValueError, formatType, RateLimiterError } from "./errors.ts";

export const MAX_LIMIT = 1e12;
export const MAX_KEY_BYTES = 2048;
const MAX_NAME_BYTES = 128;
const MAX_DATE_MS = 8.64e15;

export function validateInteger(field: string, value: unknown, min: number, max: number): number {
  if (typeof value === "number" && Number.isInteger(value) && value >= min && value <= max) return value;
  throw createValueError(field, `must be an integer from ${min} to ${max}`, value);
}

export function validateLimit(field: string, value: unknown): number {
  return validateInteger(field, value, 1, MAX_LIMIT);
}

export function validateCost(cost: unknown): number {
  return cost === undefined ? 1 : validateInteger("cost", cost, 0, Number.MAX_SAFE_INTEGER);
}

/** Validates a settled or recorded cost. It is consumed even above the limit, so it has a lower maximum and no default. */
export function validateIncurredCost(cost: unknown): number {
  return validateInteger("cost", cost, 0, MAX_LIMIT);
}

/** Accepts the range of a `Date` from 1970 on. Drops a fraction, because a Convex `_creationTime` has one. */
export function parseTimestamp(field: string, value: unknown): number {
  if (typeof value === "number" && value >= 0 && value <= MAX_DATE_MS) return Math.floor(value);
  throw createValueError(field, "must be a timestamp in milliseconds since the epoch", value);
}

export function validateEnum<const T>(field: string, value: unknown, choices: readonly T[]): T {
  if (choices.includes(value as T)) return value as T;
  throw createValueError(field, `must be one of ${choices.map((choice) => JSON.stringify(choice)).join(", ")}`, value);
}

export function validateBoolean(field: string, value: unknown = false): boolean {
  return validateEnum(field, value, [true, false]);
}

export function validateArray<T>(field: string, value: readonly T[], min: number, max: number): readonly T[] {
  if (Array.isArray(value) && value.length >= min && value.length <= max) return value;
  throw createConfigError(field, `must be an array of ${min} to ${max} items; received ${formatType(value)}`);
}

export function validateFunction(field: string, value: unknown): void {
  if (typeof value !== "function") throw createConfigError(field, `must be a function; received ${formatType(value)}`);
}

/** Each of `callbacks` is optional. */
export function validateCallbacks(callbacks: Record<string, unknown>): void {
  for (const [field, callback] of Object.entries(callbacks))
    if (callback !== undefined) validateFunction(field, callback);
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

/** Rejects unknown fields, because a misspelt option would otherwise be silently ignored. */
export function validateKnownFields(field: string, value: unknown, knownFields: readonly string[]): void {
  if (!isRecord(value)) throw createConfigError(field, `must be an object; received ${formatType(value)}`);
  for (const name in value) {
    if (!knownFields.includes(name)) {
      throw createConfigError(field, `has no field ${JSON.stringify(name)}; it accepts ${knownFields.join(", ")}`);
    }
  }
}

export function getUtf8Length(text: string): number {
  return new TextEncoder().encode(text).length;
}

function isValidString(value: unknown, maxBytes: number): value is string {
  return (
    typeof value === "string" &&
    value.length > 0 &&
    // One UTF-16 code unit is at most three bytes, so a short string needs no encoding.
    (value.length * 3 <= maxBytes || (value.length <= maxBytes && getUtf8Length(value) <= maxBytes)) &&
    value.isWellFormed()
  );
}

/** The error gives the length or type of `value`, never its content, which may be a key. */
export function validateString(field: string, value: unknown, maxBytes: number): string {
  if (isValidString(value, maxBytes)) return value;
  throw createStringError(field, value, maxBytes);
}

function createStringError(field: string, value: unknown, maxBytes: number): RateLimiterError {
  let received = formatType(value);
  if (typeof value === "string") received = value.isWellFormed() ? `${getUtf8Length(value)} bytes` : "a lone surrogate";
  return createConfigError(field, `must be a well-formed string of 1 to ${maxBytes} UTF-8 bytes; received ${received}`);
}

export function validateKey(key: unknown): string {
  if (isValidString(key, MAX_KEY_BYTES)) return key;
  throw createKeyError(key);
}

function createKeyError(key: unknown): RateLimiterError {
  if (key !== undefined && key !== null && key !== "") return createStringError("key", key, MAX_KEY_BYTES);
  return new RateLimiterError("RATE_KEY_MISSING", "key is missing; it must be a string that identifies the client", {
    field: "key",
  });
}

/** Validates the name of a limit, a plan or a tenant. */
export function validateName(field: string, value: unknown): string {
  return validateString(field, value, MAX_NAME_BYTES);
}

export function validateTenantId(tenantId: unknown): string | undefined {
  return tenantId === undefined ? undefined : validateName("tenantId", tenantId);
}

const VALUE_OVERHEAD = 8;

/**
 * Returns `size` plus the size of `root`: the characters of each string and field name, and 8 for each value.
 * The traversal stops at `maxSize`, so a cyclic value is rejected too.
 */
export function validateSize(field: string, root: unknown, maxSize: number, size = 0): number {
  const pendingValues: unknown[] = [];
  for (let value = root; size <= maxSize; value = pendingValues.pop()) {
    if (typeof value === "string") size += value.length;
    else if (Array.isArray(value)) {
      size += value.length * VALUE_OVERHEAD;
      if (size <= maxSize) for (const item of value) pendingValues.push(item);
    } else if (value instanceof ArrayBuffer) size += value.byteLength;
    else if (isRecord(value)) {
      for (const name in value) {
        const child = value[name];
        size += name.length + VALUE_OVERHEAD;
        if (typeof child === "string") size += child.length;
        else if (typeof child === "object") pendingValues.push(child);
      }
    }
    if (pendingValues.length === 0) break;
  }
  if (size <= maxSize) return size;
  throw createConfigError(
    field,
    `is too large: its size must be at most ${maxSize}, counting 1 for each character and ${VALUE_OVERHEAD} for each value`,
  );
}
