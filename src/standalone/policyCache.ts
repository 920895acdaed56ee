// Stage 2, resolve, memoized for one limiter.
import { toSimplestFraction } from "../core/arithmetic.ts";
import type { ParsedLimit } from "../core/limit.ts";
import { encodeKind, type Policy } from "../core/policy.ts";
import { isStricterRule, listCountedPolicies, resolvePolicies, scalePolicy, type Policies } from "../core/resolve.ts";
import { RuleSelector, type MatchedRules } from "../core/rules/match.ts";
import type { RequestContext, Rule } from "../core/rules/rule.ts";
import type { IdentifiedPolicy, LimiterConfig } from "./backend.ts";

type IdentifiedPolicies = Policies<IdentifiedPolicy>;

/** What is memoized for one pair of tenant multiplier and per-request limit. */
type LimitVariant = {
  base: ParsedLimit;
  isStricterRule: (rule: Rule) => boolean;
  /** By enforced rule, then by shadow rule. */
  policies: Map<Rule | undefined, Map<Rule | undefined, IdentifiedPolicies>>;
};

/** A per-request limit can have any value, so the cache for a multiplier is cleared at this size. */
const MAX_CACHED_LIMITS = 1024;

const NO_MATCHED_RULES: MatchedRules = {};

export function withPolicyId(policy: Policy): IdentifiedPolicy {
  return { ...policy, id: `${policy.name ?? ""}:${JSON.stringify([policy.rule, encodeKind(policy)])}` };
}

export class PolicyCache {
  /** For a request that has no multiplier and matches no rule. */
  readonly defaultPolicies: IdentifiedPolicies;
  readonly #config: LimiterConfig;
  readonly #selector: RuleSelector | undefined;
  readonly #hasRulesOrMultipliers: boolean;
  /** By multiplier, then by per-request limit. */
  readonly #variants = new Map<number | undefined, Map<number | undefined, LimitVariant>>();

  constructor(config: LimiterConfig) {
    this.#config = config;
    this.#selector = config.ruleset && new RuleSelector(config.ruleset.rules);
    this.#hasRulesOrMultipliers = Boolean(config.ruleset ?? config.multipliers?.size);
    this.defaultPolicies = this.#createPolicies(config.base, NO_MATCHED_RULES);
  }

  /** `limit` replaces that of the base limit. */
  resolvePolicies(context: RequestContext, limit?: number): IdentifiedPolicies {
    return this.#hasRulesOrMultipliers || limit !== undefined
      ? this.#findPolicies(context, limit)
      : this.defaultPolicies;
  }

  /** Returns one policy for each counter that a key can have. */
  listPolicies(): IdentifiedPolicy[] {
    const { base, ruleset } = this.#config;
    const policies = listCountedPolicies(base, ruleset?.rules ?? []).map(withPolicyId);
    return [...new Map(policies.map((policy) => [policy.id, policy])).values()];
  }

  #findPolicies(context: RequestContext, limit: number | undefined): IdentifiedPolicies {
    const { ruleset, multipliers } = this.#config;
    const multiplier = context.tenantId === undefined ? undefined : multipliers?.get(context.tenantId);
    const variant = this.#variants.get(multiplier)?.get(limit) ?? this.#addVariant(multiplier, limit);
    const matchedRules = this.#selector?.select(context, ruleset!.matches, variant.isStricterRule) ?? NO_MATCHED_RULES;
    const { enforced, shadow } = matchedRules;
    let policies = variant.policies.get(enforced)?.get(shadow);
    if (!policies) {
      policies = this.#createPolicies(variant.base, matchedRules, multiplier);
      variant.policies.getOrInsert(enforced, new Map()).set(shadow, policies);
    }
    return policies;
  }

  #addVariant(multiplier: number | undefined, limit: number | undefined): LimitVariant {
    const base = limit === undefined ? this.#config.base : { ...this.#config.base, limit };
    const isStricterByRule = new Map<Rule, boolean>();
    const compareRule = (rule: Rule): boolean => isStricterRule(base, rule, { multiplier });
    const variant: LimitVariant = {
      base,
      isStricterRule: (rule) => isStricterByRule.getOrInsertComputed(rule, compareRule),
      policies: new Map(),
    };
    const variantsByLimit = this.#variants.getOrInsert(multiplier, new Map());
    if (variantsByLimit.size >= MAX_CACHED_LIMITS) variantsByLimit.clear();
    variantsByLimit.set(limit, variant);
    return variant;
  }

  #createPolicies(base: ParsedLimit, matchedRules: MatchedRules, multiplier?: number): IdentifiedPolicies {
    const { ruleset, share = 1 } = this.#config;
    const { enforced, shadow } = resolvePolicies(base, ruleset?.rules ?? [], matchedRules, { multiplier });
    const applyShare = (policy: Policy): IdentifiedPolicy =>
      withPolicyId(scalePolicy(policy, toSimplestFraction(share)));
    return { enforced: applyShare(enforced), shadow: shadow && applyShare(shadow) };
  }
}
