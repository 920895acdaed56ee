// Compares a counter that shards with one that has `shards: 1`, for a caller that waits for each result.
import { makeFunctionReference, mutationGeneric } from "convex/server";
import { describe, expect, test } from "vitest";
import { createArray } from "../support/collections.ts";
import { Backend } from "../support/simulator/backend.ts";
import { runLoad } from "../support/simulator/load.ts";
import { createSeededRandom } from "../support/simulator/random.ts";
import { LIMIT_VARIANTS } from "../support/simulator/variants.ts";

const CHECK = "rateLimits:checkRateLimit";
const SEED_COUNT = Number(process.env.SCENARIOS ?? 8);

/** An app mutation that makes `calls` in one transaction. */
const runAll = mutationGeneric(async (ctx, { calls }) => {
  const results = [];
  for (const [path, args] of calls) results.push(await ctx.runMutation(makeFunctionReference(path), args));
  return results;
});
const appModules = { app: { runAll } };
const isSharded = (backend) => backend.store.docs.values().some(({ width }) => width > 1);

describe.for(LIMIT_VARIANTS)("%j", { timeout: 0 }, (variant) => {
  test("checks, holds and settles return the results of an unsharded counter, several per transaction too", async () => {
    let shardedCount = 0;
    for (let seed = 1; seed <= SEED_COUNT; seed++) {
      const random = createSeededRandom(seed);
      const pickRandom = (...choices) => choices[Math.floor(random() * choices.length)];
      const backend = new Backend({ seed, appModules, baseMs: pickRandom(1, 10) });
      const limit = { ...variant, limit: pickRandom(40, 300, 5000), window: pickRandom(700, 5000, 600_000) };
      const [shards, maxCost] = [pickRandom(undefined, undefined, 16), pickRandom(1, 5, 40)];
      const openHolds = [];
      const createCallPair = () => {
        if (openHolds.length > 0 && random() < 0.25) {
          const [holdIds] = openHolds.splice(Math.floor(random() * openHolds.length), 1);
          const cost = pickRandom(0, Math.floor(random() * maxCost * 1.5));
          return holdIds.map((holdId) => ["rateLimits:settle", { holdId, cost }]);
        }
        const request = { ...limit, cost: Math.floor(random() ** 2 * maxCost + 0.95), hold: random() < 0.3 };
        return [
          [CHECK, { ...request, key: "actual", shards }],
          [CHECK, { ...request, key: "expected", shards: 1 }],
        ];
      };

      for (let step = 0; step < 250; step++) {
        backend.now += random() < 0.02 ? pickRandom(300, 2000, 11_000) : 0;
        const calls = createArray(pickRandom(1, 1, 1, 4), createCallPair).flat();
        const { value: results } = await backend.call("app:runAll", { calls });
        for (let index = 0; index < results.length; index += 2) {
          const [actual, expected] = results.slice(index);
          expect({ ...actual, holdId: undefined }, `seed ${seed}, step ${step}`).toEqual({
            ...expected,
            holdId: undefined,
          });
          if (actual.holdId) openHolds.push([actual.holdId, expected.holdId]);
        }
        shardedCount += isSharded(backend);
      }
    }
    expect(shardedCount).toBeGreaterThan(SEED_COUNT * 50);
  });

  test("results are exact from 1 s after a burst, even if the caller never paused", async () => {
    const backend = new Backend();
    const limit = { ...variant, key: "hot", limit: 1e6, window: "400d" };
    const burst = await runLoad(backend, () => [CHECK, limit], { rate: 400, count: 400 });
    expect(burst.some(({ value }) => value?.approximate)).toBe(true);
    const burstEnd = backend.now;
    while (backend.now < burstEnd + 1000) await backend.call(CHECK, limit);
    for (let index = 0; index < 20; index++) {
      const { value } = await backend.call(CHECK, limit);
      const { remaining, resetAt } = (await backend.call("rateLimits:peek", limit)).value;
      expect(value).toMatchObject({ resetAt, remaining });
      expect(value).not.toHaveProperty("approximate");
    }
  });
});
