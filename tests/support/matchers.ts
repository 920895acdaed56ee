import { expect } from "vitest";

/** Matches a `RateLimiterError`, or the `data` of a `ConvexError`. */
export const matchErrorCode = (code, messagePattern = /./) =>
  expect.objectContaining({ code, message: expect.stringMatching(messagePattern) });

/** Matches a `ConvexError` with the code `RATE_INVALID_CONFIG`. */
export const matchConvexConfigError = (messagePattern) =>
  expect.objectContaining({ data: matchErrorCode("RATE_INVALID_CONFIG", messagePattern) });
