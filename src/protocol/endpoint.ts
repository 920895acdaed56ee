// The wire format between `ConvexStorage` and the endpoint that `registerRoutes` mounts.
import { createConfigError, createValueError, formatType } from "../core/errors.ts";
import { isRecord } from "../core/validation.ts";

export const MAX_BATCH_ITEMS = 256;
export const MAX_BODY_BYTES = 2 ** 20;

export const OPERATIONS = ["check", "refund", "settle", "read", "reset", "resetKey"] as const;
export type Operation = (typeof OPERATIONS)[number];

/** The request body. */
export type Batch = { operation: Operation; items: unknown[] };

/** The response body: the deployment's time, and a result or an `ItemError` for each item, in order. */
export type BatchResponse = { now: number; answers: unknown[] };

/** The error of one item. It does not affect the other items of its batch. */
export type ItemError = { error: { code: string; message: string } };

/** Returns the data of a component error. Any other error may contain a key, so its message is not sent. */
export function toItemError(error: unknown): ItemError {
  if (isRecord(error) && isRecord(error.data)) return { error: error.data as ItemError["error"] };
  return { error: { code: "RATE_STORAGE_ERROR", message: "the transaction failed; see the deployment's logs" } };
}

export function validatePath(path: unknown = "/rate-limiter"): string {
  if (typeof path === "string" && /^(\/[\w~-][\w.~-]*)+$/.test(path)) return path;
  throw createValueError("path", 'must be a URL path without a trailing slash, such as "/rate-limiter"', path);
}

/** Trims `secret`, because one that is read from a file often ends in a newline. */
export function parseSecret(secret: unknown): string {
  if (typeof secret === "string" && /^[!-~]{32,1024}$/.test(secret.trim())) return secret.trim();
  const received = typeof secret === "string" ? `${secret.length} characters` : formatType(secret);
  throw createConfigError(
    "secret",
    `must be 32 to 1024 printable ASCII characters without spaces; received ${received}. Generate one with: openssl rand -hex 32`,
  );
}
