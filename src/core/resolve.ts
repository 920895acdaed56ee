// Stage 2, resolve: combines a parsed limit with the matched rules and the tenant's settings.
import { mulAddDiv, toSimplestFraction, type Fraction } from "./arithmetic.ts";
import { withAnchor } from "./calendar.ts";
import { toParsedWindow, type ParsedLimit } from "./limit.ts";
import { createPolicy, type Policy } from "./policy.ts";
import type { MatchedRules } from "./rules/match.ts";
import { getRuleId, type Rule } from "./rules/rule.ts";
import { isRecord, MAX_LIMIT } from "./validation.ts";

/** The policy to enforce, and that of the shadow rule that counts beside it. */
export type Policies<P extends Policy = Policy> = { enforced: P; shadow?: P };

/** The effect of a tenant's settings on one limit. A multiplier of 0 without `suspendedUntil` blocks for ever. */
export type TenantOverride = { multiplier?: number; limit?: number; suspendedUntil?: number; billingAnchor?: number };

export function resolvePolicies(
  base: ParsedLimit,
  rules: readonly Rule[],
  matchedRules: MatchedRules,
  override: TenantOverride,
): Policies {
  const enforced = resolvePolicy(base, matchedRules.enforced, override);
  if (!matchedRules.shadow || enforced.blockedUntil > 0) return { enforced };
  const shadow = resolvePolicy(base, matchedRules.shadow, override);
  // A shadow rule with the id of an enforced rule must not consume from that rule's counter.
  const hasSameRuleId = (rule: Rule): boolean => rule.id === matchedRules.shadow?.id && getRuleId(rule) === shadow.rule;
  if (rules.some((rule) => !rule.shadow && hasSameRuleId(rule))) shadow.rule = `~${shadow.rule}`;
  return { enforced, shadow };
}

/** Returns the policy for a request to `base` that matched `rule`, if any. */
export function resolvePolicy(base: ParsedLimit, rule: Rule | undefined, override: TenantOverride): Policy {
  const policy = createScaledPolicy(base, rule, override);
  if (policy.calendar?.isTenantAnchored && override.billingAnchor !== undefined) {
    policy.calendar = withAnchor(policy.calendar, override.billingAnchor);
  }
  if (rule) {
    policy.rule = getRuleId(rule);
    policy.shadow ||= rule.shadow === true;
    policy.bypass = rule.bypass === true;
    if (rule.block) policy.blockedUntil = Infinity;
  }
  const { suspendedUntil = override.multiplier === 0 ? Infinity : undefined } = override;
  return suspendedUntil === undefined ? policy : applyBlock(policy, suspendedUntil);
}

/** Returns `policy` with a block until `until`, which takes precedence over `bypass` and `shadow`. */
export function applyBlock(policy: Policy, until: number): Policy {
  const blockedUntil = policy.shadow ? until : Math.max(until, policy.blockedUntil);
  return createPolicy({ ...policy, blockedUntil, bypass: false, shadow: false });
}

/** Returns the policies whose counters a request consumes from. */
export function getCountedPolicies<P extends Policy>({ enforced, shadow }: Policies<P>): P[] {
  return [enforced, shadow].filter((policy): policy is P => policy?.bypass === false);
}

/** Returns the policy of every counter that a key can have under `base` and `rules`, possibly with duplicates. */
export function listCountedPolicies(base: ParsedLimit, rules: readonly Rule[]): Policy[] {
  const matches: MatchedRules[] = [{}, ...rules.map((rule) => (rule.shadow ? { shadow: rule } : { enforced: rule }))];
  return matches.flatMap((matchedRules) => getCountedPolicies(resolvePolicies(base, rules, matchedRules, {})));
}

/** Returns whether `rule` blocks, or gives this tenant a lower rate than `base` does. */
export function isStricterRule(base: ParsedLimit, rule: Rule, override: TenantOverride): boolean {
  if (rule.block || rule.bypass) return rule.block === true;
  const rulePolicy = createScaledPolicy(base, rule, override);
  const basePolicy = createScaledPolicy(base, undefined, override);
  return BigInt(rulePolicy.limit) * BigInt(basePolicy.window) < BigInt(basePolicy.limit) * BigInt(rulePolicy.window);
}

/** Multiplies the `limit` and `capacity` of `policy` in place, rounding down but not below 1. */
export function scalePolicy(policy: Policy, [numerator, denominator]: Fraction): Policy {
  const scaleAmount = (amount: number): number =>
    Math.min(MAX_LIMIT, Math.max(1, mulAddDiv(amount, numerator, 0, denominator)[0]));
  policy.limit = scaleAmount(policy.limit);
  policy.capacity = scaleAmount(policy.capacity);
  return policy;
}

/** A tenant's `limit` replaces that of `base`, but a rule's own `limit` is only multiplied. */
function createScaledPolicy(base: ParsedLimit, rule: Rule | undefined, { multiplier, limit }: TenantOverride): Policy {
  const isReplaced = limit !== undefined && rule?.limit === undefined;
  const factor: Fraction = isReplaced ? [limit, base.limit] : toSimplestFraction(multiplier || 1);
  return scalePolicy(createPolicy(rule ? applyRule(base, rule) : base), factor);
}

/** A stored rule is validated without its limit, so the options that the resulting algorithm lacks are dropped. */
function applyRule(base: ParsedLimit, rule: Rule): ParsedLimit {
  const { limit = base.limit, capacity = base.capacity } = rule;
  const { window, calendar } = rule.window === undefined ? base : toParsedWindow(rule.window);
  const algorithm = rule.algorithm ?? (isRecord(rule.window) ? "fixed-window" : base.algorithm);
  const fields = { ...base, algorithm, limit, window, calendar: algorithm === "fixed-window" ? calendar : undefined };
  return algorithm === "token-bucket"
    ? { ...fields, capacity }
    : { ...fields, capacity: undefined, stepped: false, maxWait: undefined };
}
