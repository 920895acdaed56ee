// Rule selection for all the requests of one transaction, with at most one nested query for their patterns.
import { internal } from "../../_generated/api.ts";
import type { QueryCtx } from "../../_generated/server.ts";
import { RateLimiterError } from "../core/errors.ts";
import { getOrCreate } from "../core/maps.ts";
import { RuleSelector, type MatchedRules, type Matcher } from "../core/rules/match.ts";
import { collectPatterns, type PatternField, type RequestContext, type Rule } from "../core/rules/rule.ts";

/** The input of rule selection for one request. */
type RuleSelection = {
  storedRules: readonly Rule[];
  declaredRules: readonly Rule[];
  context: RequestContext;
  isStricterRule: (rule: Rule) => boolean;
};

export type PatternRequest = {
  /** The patterns of each distinct list of declared rules, to validate. `setRules` has validated the stored ones. */
  declaredLists: PatternField[][];
  texts: string[];
  /** Each pattern, the `texts` to match it against, and the `declaredLists` of the requests that need the result. */
  tests: { pattern: string; textIndexes: number[]; listIndexes: number[] }[];
};

export type PatternResponse = {
  /** One for each of `declaredLists`. */
  errors: ({ message: string; field?: string } | null)[];
  /** For each of `tests`, the indexes of the texts that match. */
  matchedIndexes: number[][];
};

const NO_RULES: readonly Rule[] = [];

/** Returns the matched rules of each selection, or the error of one whose declared rules have an invalid pattern. */
export async function selectRulesForAll(
  ctx: Pick<QueryCtx, "runQuery">,
  selections: readonly RuleSelection[],
): Promise<(MatchedRules | RateLimiterError)[]> {
  const selectors = new Map<readonly Rule[], Map<string, RuleSelector>>();
  const batch = new PatternBatch();
  // The first pass records the patterns that can affect each result. A result that depends on none is final.
  const firstPass = selections.map(({ storedRules, declaredRules, context, isStricterRule }) => {
    if (storedRules.length + declaredRules.length === 0) return { matchedRules: {} };
    // Requests with one name share the array of stored rules, but each has its own copy of the declared rules.
    const listKey = selections.length > 1 ? JSON.stringify(declaredRules) : "";
    const selectorsByList = getOrCreate(selectors, storedRules.length > 0 ? storedRules : NO_RULES, () => new Map());
    const selector = getOrCreate(selectorsByList, listKey, () => new RuleSelector([...storedRules, ...declaredRules]));
    const select = (matches: Matcher): MatchedRules => selector.select(context, matches, isStricterRule);
    let listIndex: number | undefined;
    const matchedRules = select((pattern, text) => {
      batch.addTest(pattern, text, (listIndex ??= batch.addList(listKey, declaredRules)));
      return false;
    });
    return { matchedRules, pending: listIndex === undefined ? undefined : { listIndex, select } };
  });
  if (!firstPass.some(({ pending }) => pending)) return firstPass.map(({ matchedRules }) => matchedRules);

  const { errors, matches } = await batch.run(ctx);
  return firstPass.map(({ matchedRules, pending }) => {
    if (!pending) return matchedRules;
    const error = errors[pending.listIndex];
    return error ? new RateLimiterError("RATE_INVALID_CONFIG", error.message, error) : pending.select(matches);
  });
}

/** Collects one `PatternRequest`, in which each list, text and pattern occurs once. */
class PatternBatch {
  readonly #declaredLists: PatternField[][] = [];
  readonly #listIndexes = new Map<string, number>();
  readonly #textIndexes = new Map<string, number>();
  readonly #tests = new Map<string, { textIndexes: Set<number>; listIndexes: Set<number> }>();

  /** Returns the index of the list that `key` identifies. */
  addList(key: string, rules: readonly Rule[]): number {
    return getOrCreate(this.#listIndexes, key, () => this.#declaredLists.push(collectPatterns(rules)) - 1);
  }

  addTest(pattern: string, text: string, listIndex: number): void {
    const test = getOrCreate(this.#tests, pattern, () => ({
      textIndexes: new Set<number>(),
      listIndexes: new Set<number>(),
    }));
    test.textIndexes.add(getOrCreate(this.#textIndexes, text, () => this.#textIndexes.size));
    test.listIndexes.add(listIndex);
  }

  async run(ctx: Pick<QueryCtx, "runQuery">): Promise<{ errors: PatternResponse["errors"]; matches: Matcher }> {
    const request: PatternRequest = {
      declaredLists: this.#declaredLists,
      texts: [...this.#textIndexes.keys()],
      tests: Array.from(this.#tests, ([pattern, { textIndexes, listIndexes }]) => ({
        pattern,
        textIndexes: [...textIndexes],
        listIndexes: [...listIndexes],
      })),
    };
    const response: string = await ctx.runQuery(internal.patterns.matchAll, { request: JSON.stringify(request) });
    const { errors, matchedIndexes }: PatternResponse = JSON.parse(response);
    const results = new Map(request.tests.map(({ pattern }, index) => [pattern, new Set(matchedIndexes[index])]));
    return { errors, matches: (pattern, text) => results.get(pattern)!.has(this.#textIndexes.get(text)!) };
  }
}
