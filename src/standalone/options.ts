// Validation of the options that limiters and middleware share. Must not import the regex engine.
import { createConfigError, createValueError, formatType } from "../core/errors.ts";
import { LIMIT_FIELDS, parseLimit } from "../core/limit.ts";
import { parseTimestamp, validateKnownFields, validateName } from "../core/validation.ts";
import type { ConfiguredLimit } from "./backend.ts";
import type { Clock, RateLimitConfig } from "./types.ts";

const CONFIG_FIELDS = [...LIMIT_FIELDS.filter((field) => field !== "name"), "id", "description"];

/** Stage 1, parse. Copies `config`, so that later changes to it have no effect. */
export function parseConfig(field: string, config: RateLimitConfig): ConfiguredLimit {
  validateKnownFields(field, config, CONFIG_FIELDS);
  const { id, description = "", ...options } = config;
  if (typeof description !== "string") throw createValueError("description", "must be a string", description);
  const limit = { ...options, name: id === undefined ? undefined : validateName("id", id) };
  return { ...parseLimit(limit), options: structuredClone(limit) };
}

/** Validates an optional object that must have `methods`, such as a clock or a logger. */
export function validateMethods(field: string, value: unknown, methods: readonly string[]): void {
  if (value !== undefined && methods.some((method) => typeof Object(value)[method] !== "function")) {
    const signatures = methods.map((method) => `${method}()`).join(", ");
    throw createConfigError(field, `must be an object with ${signatures}; received ${formatType(value)}`);
  }
}

export function validateClock(clock: unknown): void {
  validateMethods("clock", clock, ["now"]);
}

export function validateLogger(logger: unknown): void {
  validateMethods("logger", logger, ["debug", "warn", "error"]);
}

/** Requires a name with a storage: servers must agree on a middleware's counters, and routes must not share them. */
export function validateStorageName(field: string, name: string | undefined, storage: unknown): void {
  if (storage !== undefined && name === undefined) {
    throw createConfigError(field, "is required with a storage: it identifies this middleware's counters");
  }
}

/** Returns integer epoch ms from `clock`, or from the system. Rejects NaN, which would allow every request. */
export function readClock(clock: Clock | undefined): number {
  return clock === undefined ? Date.now() : parseTimestamp("clock.now()", clock.now());
}
