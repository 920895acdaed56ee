// Calls to loggers and listeners, whose failures must not change a decision.
import { MINUTE_MS } from "../core/duration.ts";
import { isStorageFailure } from "./errorCodes.ts";
import type { LoggerLike } from "./types.ts";

/** Calls `listener`. If it throws or rejects, the error goes to `logger` instead of the caller. */
export function invokeListener(listener: () => unknown, logger?: LoggerLike): void {
  try {
    const result = listener();
    if (result instanceof Promise) result.catch((error: unknown) => logListenerError(error, logger));
  } catch (error) {
    logListenerError(error, logger);
  }
}

export function logListenerError(err: unknown, logger: LoggerLike | undefined): void {
  if (logger) invokeListener(() => logger.error({ err }, "a rate limit listener failed"));
}

/** Logs `err` if it is a storage failure, and returns whether it is. */
export function logIfStorageFailure(err: unknown, logger: LoggerLike | undefined): boolean {
  if (!isStorageFailure(err)) return false;
  invokeListener(() => logger?.error({ err }, "rate limit check failed"));
  return true;
}

/** The time of the last report, by destination and then by diagnostic id. */
const reportTimes = new WeakMap<object, Map<string, number>>();

/**
 * Writes a warning to `logger`, or to the console if there is none. Never throws.
 * Each destination receives an `id` at most once a minute. Ids are retained, so they must not contain request data.
 */
export function reportDiagnostic(id: string, message: string, logger?: LoggerLike): void {
  const reportTimeById = reportTimes.getOrInsertComputed(logger ?? console, () => new Map());
  const now = performance.now();
  if (now - (reportTimeById.get(id) ?? -Infinity) < MINUTE_MS) return;
  reportTimeById.set(id, now);
  invokeListener(() =>
    logger ? logger.warn({ diagnostic: id }, message) : console.warn(`convex-rate-limiter: ${message}`),
  );
}
