import { createConfigError } from "../core/errors.ts";

declare const Convex: { syscall?: unknown } | undefined;

/** Rejects counters in memory inside a Convex function, where they would limit nothing. */
export function assertNotInConvex(): void {
  if (!isConvexFunction()) return;
  throw createConfigError(
    "storage",
    "cannot be memory in a Convex function, because Convex discards it after each call; use limiter.http or limiter.check of a RateLimiter instead",
  );
}

function isConvexFunction(): boolean {
  try {
    return typeof Convex !== "undefined" && Convex.syscall !== undefined;
  } catch {
    // convex-test keeps the global for the whole process, and its getter throws outside a function.
    return false;
  }
}
