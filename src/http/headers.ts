// Stage 6, report: quota headers.
import type { Result } from "../core/decision.ts";
import { validateEnum } from "../core/validation.ts";

const HEADER_FORMATS = ["legacy", "draft-8", "draft-12"] as const;
export type HeaderFormat = (typeof HEADER_FORMATS)[number];

/** The quota headers to send: one format, several, or `false` for none. The default is `"legacy"`. */
export type HeadersOption = HeaderFormat | readonly HeaderFormat[] | false;

/** Every header that a limiter sets. Pass it to a CORS layer, so that scripts on other origins can read them. */
export const RATE_LIMIT_HEADERS: string[] = [
  "Retry-After",
  "X-RateLimit-Limit",
  "X-RateLimit-Remaining",
  "X-RateLimit-Reset",
  "RateLimit",
  "RateLimit-Policy",
];

const LEGACY_NAMES = { limit: "X-RateLimit-Limit", remaining: "X-RateLimit-Remaining", reset: "X-RateLimit-Reset" };
/** For a `Headers` object, which otherwise spends about as long on converting the names as the limiter on deciding. */
export const LOWER_CASE_LEGACY_NAMES = {
  limit: "x-ratelimit-limit",
  remaining: "x-ratelimit-remaining",
  reset: "x-ratelimit-reset",
};

/** The subset of `Headers` that any server's response can implement. */
export type HeaderMap = { get(name: string): string | null | undefined; set(name: string, value: string): void };

export function parseHeadersOption(option: HeadersOption = "legacy"): HeaderFormat[] {
  return option === false ? [] : [option].flat().map((format) => validateEnum("headers", format, HEADER_FORMATS));
}

/** Adds `result` to `headers`, which may already contain the results of other limiters. */
export function writeHeaders(
  headers: HeaderMap,
  result: Result,
  formats: readonly HeaderFormat[],
  now: number,
  legacyNames = LEGACY_NAMES,
): void {
  if (result.retryAfter !== undefined) headers.set("Retry-After", String(Math.max(1, toSeconds(result.retryAfter))));
  if (result.bypassed) return;
  if (formats.includes("legacy")) writeLegacyHeaders(headers, result, legacyNames);
  if (formats.includes("draft-8") || formats.includes("draft-12")) writeDraftHeaders(headers, result, formats, now);
}

/** These headers describe one limit: the one that refused, or else the one with the least remaining. */
function writeLegacyHeaders(
  headers: HeaderMap,
  { allowed, limit, remaining, resetAt }: Result,
  names: typeof LEGACY_NAMES,
): void {
  const previousRemaining = headers.get(names.remaining);
  if (allowed && previousRemaining && Number(previousRemaining) <= remaining) return;
  headers.set(names.limit, String(limit));
  headers.set(names.remaining, String(remaining));
  headers.set(names.reset, String(toSeconds(resetAt)));
}

/** These headers are lists with one member for each limit. */
function writeDraftHeaders(headers: HeaderMap, result: Result, formats: readonly HeaderFormat[], now: number): void {
  const { limit, remaining, window } = result;
  const name = toStructuredString(result.name ?? createPolicyName(result, headers.get("RateLimit-Policy") ?? ""));
  // A client with no quota waits for this time, so it is the time until more quota and not until the full quota.
  const resetSeconds = toSeconds(result.retryAfter ?? Math.max(0, (result.nextUnitAt ?? result.resetAt) - now));
  let member = name;
  if (formats.includes("draft-8")) member += `;r=${remaining};t=${resetSeconds}`;
  if (formats.includes("draft-12")) member += `;a=${remaining};w=${resetSeconds}`;
  appendMember(headers, "RateLimit-Policy", `${name};q=${limit};w=${toSeconds(window)}`);
  appendMember(headers, "RateLimit", member);
}

/** Names an unnamed limit after its quota, with a suffix if `policyList` already contains that name. */
function createPolicyName({ limit, window }: Result, policyList: string): string {
  const quotaName = `${limit}-per-${toSeconds(window)}s`;
  let name = quotaName;
  for (let suffix = 2; policyList.includes(`"${name}"`); suffix++) name = `${quotaName}-${suffix}`;
  return name;
}

function appendMember(headers: HeaderMap, headerName: string, member: string): void {
  const list = headers.get(headerName);
  headers.set(headerName, list ? `${list}, ${member}` : member);
}

/** A structured-field string (RFC 9651) allows only printable ASCII, so other characters are percent-encoded. */
function toStructuredString(text: string): string {
  return JSON.stringify(text.toWellFormed().replace(/[^\x20-\x24\x26-\x7e]+/g, encodeURIComponent));
}

function toSeconds(ms: number): number {
  return Math.ceil(ms / 1000);
}
