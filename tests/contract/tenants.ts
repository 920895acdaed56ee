import { expect, test } from "vitest";

const request = { name: "api", tenantId: "acme", key: "key", limit: 100, window: "1h" };

export function defineTenantTests(openHost) {
  test.for([
    [{ multiplier: 0.29 }, 29, 29],
    [{ multiplier: 0.001 }, 1, 1],
    [{ multiplier: 2.5, algorithm: "token-bucket", capacity: 20 }, 250, 50],
    [{ multiplier: 2, rules: [{ limit: 7 }] }, 14, 14],
    [{ multiplier: 1e6, limit: 1e12 }, 1e12, 1e12],
  ])("%j gives a limit of %d and a capacity of %d", async ([options, limit, remaining]) => {
    const { check } = await openHost();
    expect(await check({ ...request, ...options, cost: 0 })).toMatchObject({ limit, remaining });
  });

  test("a changed multiplier keeps the tenant's usage", async () => {
    const { check } = await openHost();
    await check({ ...request, cost: 100 });
    expect(await check({ ...request, multiplier: 2 })).toMatchObject({ allowed: true, remaining: 99 });
    expect(await check({ ...request, multiplier: 0.5 })).toMatchObject({ allowed: false, limit: 50 });
  });

  test.for([{}, { shadow: true }, { rules: [{ bypass: true }] }, { shadow: true, rules: [{ block: true }] }])(
    "a multiplier of 0 refuses without retryAfter under %j",
    async (options) => {
      const { check } = await openHost();
      const result = await check({ ...request, ...options, multiplier: 0 });
      expect(result).toEqual({ allowed: false, reason: "blocked", remaining: 0, limit: 100, resetIn: 0 });
    },
  );
}
