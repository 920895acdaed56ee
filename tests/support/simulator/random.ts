import { uniformFloat64 } from "pure-rand/distribution/uniformFloat64";
import { xoroshiro128plus } from "pure-rand/generator/xoroshiro128plus";

/** Returns a deterministic replacement for `Math.random`. */
export function createSeededRandom(seed: number): () => number {
  const generator = xoroshiro128plus(seed);
  // The first outputs of a small seed are far from uniform.
  generator.jump();
  return () => uniformFloat64(generator);
}
