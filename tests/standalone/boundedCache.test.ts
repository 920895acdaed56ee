import { expect, test } from "vitest";
import { BoundedCache } from "../../src/standalone/storage/boundedCache.ts";

test("BoundedCache counts a replaced value once, and is cleared when a new one would exceed maxSize", () => {
  const cache = new BoundedCache(4000);
  cache.set("a", 1, 1000);
  for (let count = 0; count < 10; count++) cache.set("b", 2, 1000);
  expect([cache.get("a"), cache.get("b")]).toEqual([1, 2]);
  cache.set("c", 3, 2000);
  expect([cache.get("a"), cache.get("b"), cache.get("c")]).toEqual([undefined, undefined, 3]);
});
