import { vi } from "vitest";
import { createBackend } from "../../src/standalone/createBackend.ts";
import { parseLimiterOptions } from "../../src/standalone/rateLimiter.ts";

export const createLogger = () => ({ debug: vi.fn(), warn: vi.fn(), error: vi.fn() });

/** Makes a refundable check of the key "a", as middleware does, so that a test can await the decision's `refund`. */
export function holdUnits(limiterOptions, cost) {
  const backend = createBackend(parseLimiterOptions(limiterOptions), limiterOptions.storage);
  return backend.check({ context: { key: "a" }, cost, refundable: true });
}
