import type { BackendDecision } from "../backend.ts";
import { BoundedCache } from "../storage/boundedCache.ts";
import { copyString } from "../storage/hashTable.ts";

/** The longest that a reset or a raised limit goes unnoticed by a server that was just refused. */
const REFUSAL_TTL_MS = 1000;
const MAX_CACHE_SIZE = 2 ** 22;

export type CachedRefusal = {
  decision: BackendDecision;
  /** The cache's `generation` when the check was sent. */
  generation: number;
  sentAt: number;
  receivedAt: number;
};

/** Repeats a recent refusal without a round trip, for a check with the same JSON: key, context, cost and limit. */
export class RefusalCache {
  /** Increases with each invalidation, which therefore also covers the refusals that are in flight. */
  generation = 0;
  readonly #refusalByCheck = new BoundedCache<CachedRefusal>(MAX_CACHE_SIZE);
  readonly #minGenerationByKey = new BoundedCache<number>(MAX_CACHE_SIZE);

  get(key: string, checkJson: string, now: number): BackendDecision | undefined {
    const refusal = this.#refusalByCheck.get(checkJson);
    if (!refusal || refusal.generation < (this.#minGenerationByKey.get(key) ?? 0)) return undefined;
    // Convex decided at an unknown time between `sentAt` and `receivedAt`. Expire the entry relative to `sentAt`, so
    // that it never outlives the refusal, and reduce `retryAfter` relative to `receivedAt`, so that it is never too short.
    const { decision, sentAt, receivedAt } = refusal;
    const { retryAfter } = decision;
    const expiresAt = Math.min(sentAt + (retryAfter ?? Infinity), receivedAt + REFUSAL_TTL_MS);
    if (now < receivedAt || now >= expiresAt) return undefined;
    const age = now - receivedAt;
    return { ...decision, now: decision.now + age, retryAfter: retryAfter && retryAfter - age };
  }

  set(checkJson: string, refusal: CachedRefusal): void {
    this.#refusalByCheck.set(checkJson, refusal);
  }

  /** Discards the refusals of `key`, after a reset or a refund. */
  invalidate(key: string): void {
    this.#minGenerationByKey.set(copyString(key), ++this.generation);
  }
}
