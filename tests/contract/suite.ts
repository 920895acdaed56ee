// The behaviour that every host must have. A test file runs it with `describeContract`.
import { describe, onTestFinished, vi } from "vitest";
import { toRateLimitResult } from "../../src/standalone/backend.ts";
import { createBackend } from "../../src/standalone/createBackend.ts";
import { createRateLimiter, parseLimiterOptions } from "../../src/standalone/rateLimiter.ts";
import { createManualClock } from "../support/time.ts";
import { defineCountingTests } from "./counting.ts";
import { defineLockoutTests } from "./lockout.ts";
import { defineRefundTests } from "./refund.ts";
import { defineResetTests } from "./reset.ts";
import { defineRuleMatchingTests } from "./ruleMatching.ts";
import { defineRuleTests } from "./rules.ts";
import { defineShadowTests } from "./shadow.ts";
import { defineTenantTests } from "./tenants.ts";

const FEATURES = {
  counting: defineCountingTests,
  rules: defineRuleTests,
  "rule matching": defineRuleMatchingTests,
  tenants: defineTenantTests,
  shadow: defineShadowTests,
  lockout: defineLockoutTests,
  reset: defineResetTests,
  refund: defineRefundTests,
};

/**
 * Defines the contract's tests for one host.
 *
 * `createHost(clock)` runs once per test and returns, or resolves to, `{ check, hold, reset }` with no counters. Each
 * function takes the arguments of the component's `checkRateLimit`, and reads the time from `clock`. `check` resolves
 * to a `RateLimitResult`, and `hold` to one with a `refund` function if it is allowed.
 */
export function describeContract(hostName, createHost) {
  async function openHost() {
    const clock = createManualClock();
    const host = await createHost(clock);
    const getRemaining = async (request) => (await host.check({ ...request, cost: 0 })).remaining;
    return { ...host, clock, getRemaining };
  }

  describe(hostName, { timeout: 120_000 }, () => {
    for (const [feature, defineTests] of Object.entries(FEATURES)) {
      describe(feature, () => {
        defineTests(openHost);
      });
    }
  });
}

/** Returns the host for a standalone `storage`. Each request creates its own limiter, as after a restart. */
export function createStorageHost(storage, clock) {
  function parseRequest({ key, tenantId, context, cost, name, rules, multiplier, ...defaultConfig }) {
    const tenantMultipliers = multiplier === undefined ? undefined : { [tenantId]: multiplier };
    const options = { defaultConfig, keyPrefix: name, rules, tenantMultipliers, storage, clock };
    return { options, context: { ...context, key, tenantId }, cost };
  }

  return {
    async check(request) {
      const { options, context, cost } = parseRequest(request);
      const { metadata: _metadata, ...result } = await createRateLimiter(options).check(context, { cost });
      return result;
    },
    // Only middleware refunds, and it does not await the refund, so this uses the backend below it.
    async hold(request) {
      const { options, context, cost = 1 } = parseRequest(request);
      const backend = createBackend(parseLimiterOptions(options), storage);
      const decision = await backend.check({ context, cost, refundable: true });
      return { ...toRateLimitResult(decision), refund: async () => decision.refund?.() };
    },
    async reset(request) {
      const { options, context } = parseRequest(request);
      await createRateLimiter(options).reset(context);
    },
  };
}

/** Makes `Date.now` follow `clock` for the current test, for a host that runs on convex-test. */
export function mockDateNow(clock) {
  const spy = vi.spyOn(Date, "now").mockImplementation(clock.now);
  onTestFinished(() => spy.mockRestore());
}
