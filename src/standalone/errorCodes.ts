import { RateLimiterError, type RateLimiterErrorCode } from "../core/errors.ts";

export type ErrorCodeInfo = { status: number; description: string };

const ERROR_CODES: Readonly<Record<RateLimiterErrorCode, ErrorCodeInfo>> = {
  RATE_INVALID_CONFIG: { status: 500, description: "An option or an argument is invalid" },
  RATE_KEY_MISSING: { status: 500, description: "The key that identifies the client is missing" },
  RATE_STORAGE_ERROR: { status: 503, description: "The storage failed, timed out or is full" },
  RATE_STATE_CORRUPT: { status: 503, description: "The storage returned an invalid state" },
};

export function isStorageFailure(error: unknown): boolean {
  return error instanceof RateLimiterError && ERROR_CODES[error.code].status === 503;
}

/** The default registry of `registerRateLimiterErrorCodes`. It is empty until that function is called. */
export const errorCodeRegistry: Map<string, ErrorCodeInfo> = new Map();

/**
 * Adds each error code, with its HTTP status and description, to a registry. The limiter does not depend on it.
 * @param registry A Map or similar. `errorCodeRegistry` by default.
 */
export function registerRateLimiterErrorCodes(
  registry: { set(code: RateLimiterErrorCode, info: ErrorCodeInfo): unknown } = errorCodeRegistry,
): void {
  for (const [code, info] of Object.entries(ERROR_CODES)) registry.set(code as RateLimiterErrorCode, { ...info });
}
