import * as fc from "fast-check";
import { expect, test } from "vitest";
import { parseLimit } from "../../src/core/limit.ts";
import { resolvePolicies, resolvePolicy } from "../../src/core/resolve.ts";

test("resolvePolicy multiplies the limit by the decimal value of the multiplier, rounding down but not below 1", async () => {
  const property = fc.property(
    fc.integer({ min: 1, max: 1e9 }),
    fc.integer({ min: 1, max: 9999 }),
    (limit, percent) => {
      const policy = resolvePolicy(parseLimit({ limit, window: 1 }), undefined, { multiplier: percent / 100 });
      expect(policy.limit).toBe(Math.max(1, Math.floor((limit * percent) / 100)));
    },
  );
  await fc.assert(property, { seed: 1, numRuns: 1000 });
});

test("resolvePolicies returns a shadow policy only for a shadow rule, and not for a suspended tenant", () => {
  const [base, shadow] = [parseLimit({ limit: 1, window: 1 }), { shadow: true }];
  expect(resolvePolicies(base, [], {}, {}).shadow).toBeUndefined();
  expect(resolvePolicies(base, [shadow], { shadow }, { multiplier: 0 }).shadow).toBeUndefined();
  expect(resolvePolicies(base, [shadow], { shadow }, {}).shadow).toMatchObject({ shadow: true });
});
