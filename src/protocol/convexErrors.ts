import { ConvexError } from "convex/values";
import type { Result } from "../core/decision.ts";
import { RateLimiterError } from "../core/errors.ts";

/** Converts a `RateLimiterError`, because only the data of a `ConvexError` reaches the caller of a function. */
export function toConvexError(error: unknown): unknown {
  return error instanceof RateLimiterError ? new ConvexError({ code: error.code, message: error.message }) : error;
}

/** Returns the error that `isRateLimitError` recognizes. */
export function createRefusalError(refusal: Result): Error {
  return new ConvexError({ code: "RATE_LIMITED", ...refusal });
}

export function withConvexErrors<T>(validate: () => T): T {
  try {
    return validate();
  } catch (error) {
    throw toConvexError(error);
  }
}

export const ATTEMPT_FAILED = "Attempt failed";

/** Convex turns undefined into null, so a callback that returns nothing fails as a mutation would. */
export function isFailedAttempt(value: unknown): value is false | null | undefined {
  return value === false || value === null || value === undefined;
}
