import { createCounter, getCounterExpiry } from "../core/counter.ts";
import { decide } from "../core/decision.ts";
import { createValueError } from "../core/errors.ts";
import { getCountedPolicies } from "../core/resolve.ts";
import type { RequestContext } from "../core/rules/rule.ts";
import { isRecord } from "../core/validation.ts";
import {
  toRateLimitResult,
  type Backend,
  type BackendDecision,
  type CheckRequest,
  type CounterRecord,
  type CounterStore,
  type IdentifiedPolicy,
  type LimiterConfig,
  type MutableResult,
} from "./backend.ts";
import { invokeListener } from "./logging.ts";
import { readClock } from "./options.ts";
import { PolicyCache } from "./policyCache.ts";

/** Decides in this process, over counters in memory or in an adapter. */
export class LocalBackend implements Backend {
  readonly #config: LimiterConfig;
  readonly #store: CounterStore;
  readonly #policies: PolicyCache;
  readonly #supportsSync: boolean;

  constructor(config: LimiterConfig, store: CounterStore) {
    // Only Convex stores a billing anchor. Its outage fallback, which has a `share`, uses the default anchor.
    const windows = [config.base.options, ...(config.ruleset?.rules ?? [])].map(({ window }) => window);
    if (config.share === undefined && windows.some((window) => isRecord(window) && window.anchor === "tenant")) {
      throw createValueError("window.anchor", "must be epoch ms unless the storage is a ConvexStorage", "tenant");
    }
    this.#config = config;
    this.#store = store;
    this.#policies = new PolicyCache(config);
    this.#supportsSync = "checkSync" in store && !config.ruleset?.rules.some(({ shadow }) => shadow);
  }

  check(request: CheckRequest): BackendDecision | Promise<BackendDecision> {
    const { enforced, shadow } = this.#policies.resolvePolicies(request.context, request.limit);
    return shadow ? this.#checkWithShadow(enforced, shadow, request) : this.#checkPolicy(enforced, request);
  }

  checkSync(context: RequestContext, cost: number): MutableResult | undefined {
    if (!this.#supportsSync) return undefined;
    const { enforced } = this.#policies.resolvePolicies(context);
    if (enforced.bypass) return toRateLimitResult(this.#bypass(enforced));
    return this.#store.checkSync!(enforced, context.key, context.tenantId, cost);
  }

  async reset(target: RequestContext | string, signal?: AbortSignal): Promise<void> {
    const [counterKey, policies] =
      typeof target === "string"
        ? [{ key: target }, this.#policies.listPolicies()]
        : [target, getCountedPolicies(this.#policies.resolvePolicies(target))];
    await Promise.all(policies.map(async (policy) => this.#store.delete(policy, counterKey, signal)));
  }

  async read(target: RequestContext | string, signal?: AbortSignal): Promise<CounterRecord | undefined> {
    const [counterKey, { enforced: policy }] =
      typeof target === "string"
        ? [{ key: target }, this.#policies.defaultPolicies]
        : [target, this.#policies.resolvePolicies(target)];
    const counter = await this.#store.read(policy, counterKey, signal);
    return counter && readClock(this.#config.clock) < getCounterExpiry(counter, policy)
      ? { counter, policy }
      : undefined;
  }

  #checkPolicy(policy: IdentifiedPolicy, request: CheckRequest): BackendDecision | Promise<BackendDecision> {
    return policy.bypass ? this.#bypass(policy) : this.#store.update(policy, request);
  }

  #bypass(policy: IdentifiedPolicy): BackendDecision {
    const now = readClock(this.#config.clock);
    return decide(createCounter(policy, now), policy, now, 0);
  }

  /** A shadow rule only adds `wouldRefuse`, so its failure does not change the decision. */
  async #checkWithShadow(
    enforced: IdentifiedPolicy,
    shadow: IdentifiedPolicy,
    request: CheckRequest,
  ): Promise<BackendDecision> {
    const decision = await this.#checkPolicy(enforced, request);
    if (!decision.allowed) return decision;
    try {
      const { wouldRefuse, refund: refundShadow } = await this.#checkPolicy(shadow, request);
      const { refund: refundEnforced } = decision;
      if (wouldRefuse) decision.wouldRefuse = true;
      if (refundShadow) {
        decision.refund = async () => {
          await Promise.all([refundEnforced?.(), refundShadow()]);
        };
      }
    } catch (err) {
      invokeListener(() => this.#config.logger?.warn({ err }, "a shadow rule could not be counted"));
    }
    return decision;
  }
}
