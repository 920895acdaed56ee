// Stage 6, report: the responses that every HTTP host sends.
import { findLongestRefusal, type Result } from "../core/decision.ts";
import { createConfigError, formatType, RateLimiterError } from "../core/errors.ts";
import { isRecord } from "../core/validation.ts";
import {
  LOWER_CASE_LEGACY_NAMES,
  parseHeadersOption,
  writeHeaders,
  type HeaderFormat,
  type HeadersOption,
} from "./headers.ts";

const PROBLEM_TYPE = "application/problem+json";

/** The `ConvexError` that `enforce` throws for a refusal. */
export type RateLimitError = Error & { data: Result & { code: "RATE_LIMITED" } };

export type ResultOrError = Result | { results: Result[] } | RateLimitError;

export type ResponseOptions = { headers?: HeadersOption };

/** Returns whether `error` is a refusal. Tests `error.data`, because a class does not survive a Convex function call. */
export function isRateLimitError(error: unknown): error is RateLimitError {
  return isRecord(error) && isRecord(error.data) && error.data.code === "RATE_LIMITED";
}

/**
 * Builds the quota headers for a response of your own.
 *
 * @param result A result, a batch's result, or a `RATE_LIMITED` error.
 * @param options `headers` selects the formats.
 * @returns The headers by name, with `Retry-After` for a refusal that has a `retryAfter`.
 * @throws `result` itself if it is any other error.
 */
export function rateLimitHeaders(result: ResultOrError, options: ResponseOptions = {}): Record<string, string> {
  const headers = new Map<string, string>();
  const formats = parseHeadersOption(options.headers);
  const results = toResults(result);
  const longestRefusal = findLongestRefusal(results);
  for (const item of results) {
    if (item !== longestRefusal) writeHeaders(headers, item, formats, Date.now());
  }
  headers.delete("Retry-After");
  if (longestRefusal) writeHeaders(headers, longestRefusal, formats, Date.now());
  return Object.fromEntries(headers);
}

/**
 * Builds the response to a refusal.
 *
 * @param result A refused result, a refused batch's result, or a `RATE_LIMITED` error.
 * @param options `headers` selects the formats.
 * @returns A 429 with quota headers and an `application/problem+json` body.
 * @throws `RATE_INVALID_CONFIG` if `result` was allowed, and `result` itself if it is any other error.
 */
export function rateLimitResponse(result: ResultOrError, options?: ResponseOptions): Response {
  const refusal = findLongestRefusal(toResults(result));
  if (!refusal) throw createConfigError("result", "must be a refusal; received an allowed result");
  const { status, headers, body } = createRefusalProblem(refusal);
  return new Response(body, { status, headers: { ...rateLimitHeaders(result, options), ...headers } });
}

function toResults(result: ResultOrError): Result[] {
  if (isRateLimitError(result)) return [result.data];
  if (isRecord(result) && "results" in result) return result.results;
  if (isRecord(result) && "allowed" in result) return [result];
  // A `catch` block passed on an unrelated failure, which must not become a 429.
  if ((result as unknown) instanceof Error) throw result;
  throw createConfigError("result", `must be a result or a RATE_LIMITED error; received ${formatType(result)}`);
}

/** An RFC 9457 error response, independent of the server. It contains no key and no limit name. */
export type Problem = { status: number; headers: Record<string, string>; body: string };

export function createProblem(
  status: number,
  { title, ...fields }: Record<string, unknown>,
  headers?: Problem["headers"],
): Problem {
  return {
    status,
    headers: { "Content-Type": PROBLEM_TYPE, ...headers },
    body: JSON.stringify({ title, status, ...fields }),
  };
}

export function createRefusalProblem({ reason, retryAfter }: Pick<Result, "reason" | "retryAfter">): Problem {
  return createProblem(429, { title: "Too Many Requests", code: "RATE_LIMITED", reason, retryAfter });
}

export function createStorageProblem(): Problem {
  return createProblem(503, { title: "Service Unavailable", code: "RATE_STORAGE_ERROR" }, { "Retry-After": "1" });
}

/** The inputs that a client can omit or make invalid. */
const CLIENT_FIELDS: readonly unknown[] = ["key", "address", "tenantId", "context"];

/** Returns the 400 for an error that the client caused. Rethrows any other `error`. */
export function toClientProblem(error: unknown): Problem {
  if (!(error instanceof RateLimiterError && CLIENT_FIELDS.includes(error.field))) throw error;
  return createProblem(400, { title: "Bad Request", code: error.code, detail: error.message });
}

export function toResponse({ status, headers, body }: Problem): Response {
  return new Response(body, { status, headers });
}

/** Returns the Response that `onLimited` returns, or else the 429, also if `onLimited` throws. */
export async function createRefusalResponse(
  refusal: Result,
  onLimited: () => unknown,
  logError: (error: unknown) => void,
): Promise<Response> {
  try {
    const response = await onLimited();
    if (response instanceof Response) return response;
  } catch (error) {
    logError(error);
  }
  return toResponse(createRefusalProblem(refusal));
}

/** Adds quota headers to `response`, or to a copy if its headers are immutable, as a redirect's are. */
export function withHeaders(
  response: Response,
  result: Result,
  formats: readonly HeaderFormat[],
  now: number,
): Response {
  const hasInnerRefusal = result.allowed && response.status === 429 && response.headers.has("X-RateLimit-Remaining");
  const writtenFormats = hasInnerRefusal ? formats.filter((format) => format !== "legacy") : formats;
  try {
    writeHeaders(response.headers, result, writtenFormats, now, LOWER_CASE_LEGACY_NAMES);
    return response;
  } catch {
    const copy = new Response(response.body, response);
    writeHeaders(copy.headers, result, writtenFormats, now, LOWER_CASE_LEGACY_NAMES);
    return copy;
  }
}
