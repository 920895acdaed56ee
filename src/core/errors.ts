export type RateLimiterErrorCode =
  | "RATE_INVALID_CONFIG"
  | "RATE_KEY_MISSING"
  | "RATE_STORAGE_ERROR"
  | "RATE_STATE_CORRUPT";

/** Thrown when the limiter cannot decide. A refusal is a result, never an error. Messages contain no keys. */
export class RateLimiterError extends Error {
  override readonly name = "RateLimiterError";
  readonly code: RateLimiterErrorCode;
  /** The path of the invalid input, such as `rules[1].limit`. */
  readonly field: string | undefined;

  constructor(code: RateLimiterErrorCode, message: string, options?: ErrorOptions & { field?: string }) {
    super(message, options);
    this.code = code;
    this.field = options?.field;
  }
}

/** Returns a `RATE_INVALID_CONFIG` error whose message is `field` followed by `requirement`. */
export function createConfigError(field: string, requirement: string): RateLimiterError {
  return new RateLimiterError("RATE_INVALID_CONFIG", `${field} ${requirement}`, { field });
}

/** As `createConfigError`, and shows `received`. Never use it for a key, context, tenant id, address or secret. */
export function createValueError(field: string, requirement: string, received: unknown): RateLimiterError {
  return createConfigError(field, `${requirement}; received ${formatValue(received)}`);
}

/** Runs `parse`, and prefixes the field of a configuration error with `path`, such as `limits["chat"]`. */
export function withFieldPath<T>(path: string, parse: () => T): T {
  try {
    return parse();
  } catch (error) {
    if (!(error instanceof RateLimiterError) || error.field === undefined) throw error;
    throw new RateLimiterError(error.code, `${path}.${error.message}`, { field: `${path}.${error.field}` });
  }
}

const MAX_FORMATTED_LENGTH = 64;

function formatValue(value: unknown): string {
  if (typeof value === "number" || typeof value === "boolean") return String(value);
  if (typeof value !== "string") return formatType(value);
  const ellipsis = value.length > MAX_FORMATTED_LENGTH ? "…" : "";
  return `the string ${JSON.stringify(value.slice(0, MAX_FORMATTED_LENGTH))}${ellipsis}`;
}

/** Describes the type of `value` without its content. */
export function formatType(value: unknown): string {
  if (value === null || value === undefined) return String(value);
  if (Array.isArray(value)) return `an array of length ${value.length}`;
  return typeof value === "object" ? "an object" : `a ${typeof value}`;
}
