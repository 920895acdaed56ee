// Selects the rules that apply to a request.
import { getOrCreate } from "../maps.ts";
import { RequestField, type Matcher, type RuleRequest, type StrictnessTest } from "./conditions.ts";
import type { Condition, RequestContext, Rule, Scalar } from "./rule.ts";

export type { Matcher };

/** The rule to enforce, and the shadow rule that counts in addition. */
export type MatchedRules = { enforced?: Rule; shadow?: Rule };

/** A Convex call selects once, or twice with patterns, so building an index would cost more than it saves. */
const UNINDEXED_REQUEST_COUNT = 2;

export class RuleSelector {
  readonly #enforcedRules: RuleTable;
  readonly #shadowRules: RuleTable | undefined;
  #requestCount = 0;

  /** `rules` must be valid, and must not be modified afterwards. */
  constructor(rules: readonly Rule[]) {
    const sortedRules = rules.toSorted((a, b) => getPriority(b) - getPriority(a));
    const shadowRules = sortedRules.filter(({ shadow }) => shadow);
    this.#enforcedRules = new RuleTable(sortedRules.filter(({ shadow }) => !shadow));
    this.#shadowRules = shadowRules.length > 0 ? new RuleTable(shadowRules) : undefined;
  }

  /**
   * Returns the matching enforced rule and shadow rule with the highest priority; of equal ones, the first. A run in
   * which `matches` always returns false passes it every pair of arguments that can affect the result.
   */
  select(context: RequestContext, matches: Matcher, isStricterRule: StrictnessTest): MatchedRules {
    const id = ++this.#requestCount;
    const request = { id, isReused: id > UNINDEXED_REQUEST_COUNT, context, matches, isStricterRule };
    const enforced = this.#enforcedRules.findRule(request);
    const shadow = this.#shadowRules?.findRule(request);
    // A bypassed request writes nothing, unless the shadow rule would replace the bypass once enforced.
    const isShadowBypassed = shadow && enforced?.bypass && getPriority(shadow) <= getPriority(enforced);
    return { enforced, shadow: isShadowBypassed ? undefined : shadow };
  }
}

function getPriority(rule: Rule): number {
  return rule.priority ?? 0;
}

/** A rank is an index into the rules of a `RuleTable`. Each array of ranks is ascending. */
type RuleIndex = {
  /** For each field, the rules that can match only if it has a given value. */
  fields: { field: RequestField; ranksByValue: Map<Scalar, number[]> }[];
  otherRanks: number[];
};

/** Finds the first matching rule of a list. Once reused, it tests only the rules that an index cannot exclude. */
class RuleTable {
  readonly #rules: readonly Rule[];
  readonly #fields = new Map<string, RequestField>();
  #lastField: RequestField | undefined;
  #index: RuleIndex | undefined;

  constructor(rules: readonly Rule[]) {
    this.#rules = rules;
  }

  findRule(request: RuleRequest): Rule | undefined {
    if (!request.isReused) return this.#rules.find((rule) => this.#testRule(rule, request));
    const { fields, otherRanks } = (this.#index ??= this.#buildIndex());
    let bestRank = this.#rules.length;
    for (const { field, ranksByValue } of fields) {
      const { value, aliases } = field.load(request);
      if (value === undefined) continue;
      bestRank = this.#findRank(ranksByValue.get(value), bestRank, request);
      for (const alias of aliases) bestRank = this.#findRank(ranksByValue.get(alias), bestRank, request);
    }
    bestRank = this.#findRank(otherRanks, bestRank, request);
    return bestRank < this.#rules.length ? this.#rules[bestRank] : undefined;
  }

  /** Returns the first of `ranks` that is below `bestRank` and whose rule matches, or else `bestRank`. */
  #findRank(ranks: readonly number[] | undefined, bestRank: number, request: RuleRequest): number {
    if (!ranks) return bestRank;
    for (const rank of ranks) {
      if (rank >= bestRank) break;
      if (this.#testRule(this.#rules[rank]!, request)) return rank;
    }
    return bestRank;
  }

  #testRule(rule: Rule, request: RuleRequest): boolean {
    const { conditions } = rule;
    if (!conditions) return true;
    let hasPatterns = false;
    for (const condition of conditions) {
      const field = this.#getField(condition.field).load(request);
      if (condition.operator === "matches") {
        if (typeof field.value !== "string") return false;
        hasPatterns = true;
      } else if (!field.testValue(condition, rule, request)) return false;
    }
    return !hasPatterns || this.#testPatterns(rule, conditions, request);
  }

  /** Tests every pattern, without a short circuit: see `RuleSelector.select`. */
  #testPatterns(rule: Rule, conditions: readonly Condition[], request: RuleRequest): boolean {
    let isMatch = true;
    for (const { field, operator, value } of conditions) {
      if (operator === "matches" && !this.#getField(field).testPattern(value as string, rule, request)) isMatch = false;
    }
    return isMatch;
  }

  /** Consecutive rules usually test the same field. */
  #getField(name: string): RequestField {
    if (this.#lastField?.name === name) return this.#lastField;
    let field = this.#fields.get(name);
    if (!field) this.#fields.set(name, (field = new RequestField(name)));
    return (this.#lastField = field);
  }

  #buildIndex(): RuleIndex {
    const index: RuleIndex = { fields: [], otherRanks: [] };
    for (const [rank, { conditions = [] }] of this.#rules.entries()) {
      // An `ip` value is a range, not a key. A `method` excludes few rules, so it is the last choice.
      const equalities = conditions.filter(
        ({ field, operator }) => field !== "ip" && (operator === "eq" || operator === "in"),
      );
      const condition = equalities.find(({ field }) => field !== "method") ?? equalities[0];
      if (!condition) {
        index.otherRanks.push(rank);
        continue;
      }
      const field = this.#getField(condition.field);
      let entry = index.fields.find((candidate) => candidate.field === field);
      if (!entry) index.fields.push((entry = { field, ranksByValue: new Map() }));
      for (const value of field.listValues(condition)) getOrCreate(entry.ranksByValue, value, () => []).push(rank);
    }
    return index;
  }
}
