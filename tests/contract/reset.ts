import { expect, test } from "vitest";
import { ALGORITHM_NAMES } from "../../src/core/limit.ts";
import { countAllowed, runSequentially } from "../support/collections.ts";
import { MINUTE_MS } from "../support/time.ts";

const request = { name: "api", key: "key", limit: 1, window: "1h" };

export function defineResetTests(openHost) {
  test.for(ALGORITHM_NAMES)("%s loses its usage, its lock and its lock count", async (algorithm) => {
    const { check, clock, reset } = await openHost();
    const lockingRequest = { ...request, algorithm, lockout: ["1m", "1d"] };
    await runSequentially(2, () => check(lockingRequest));
    await reset(lockingRequest);
    expect(await check(lockingRequest)).toMatchObject({ allowed: true, lockedUntil: clock.time + MINUTE_MS });
  });

  test("the counters of another key, name, tenant, rule, algorithm or window keep their usage", async () => {
    const { check, reset } = await openHost();
    const variants = [
      { key: "other" },
      { name: "other" },
      { tenantId: "acme" },
      { rules: [{ id: "other" }] },
      { algorithm: "token-bucket" },
      { window: "2h" },
    ];
    const checkVariants = () => runSequentially(variants.length, (index) => check({ ...request, ...variants[index] }));
    expect(countAllowed(await checkVariants())).toBe(variants.length);
    await reset(request);
    expect(countAllowed(await checkVariants())).toBe(0);
  });

  test("the counters of the matching enforced rule and shadow rule are both reset", async () => {
    const { check, reset } = await openHost();
    const ruleRequest = { ...request, tenantId: "acme", rules: [{ id: "pro" }, { id: "trial", shadow: true }] };
    await check(ruleRequest);
    await reset(ruleRequest);
    expect(await check(ruleRequest)).toEqual({ allowed: true, remaining: 0, limit: 1, resetIn: 60 * MINUTE_MS });
  });
}
