// Matches rule patterns in a nested query, because Convex evaluates a function's whole import graph on every call.
import { v } from "convex/values";
import { internalQuery } from "./src/component/builders.ts";
import type { PatternRequest, PatternResponse } from "./src/component/ruleSelection.ts";
import { RateLimiterError } from "./src/core/errors.ts";
import { compilePatterns } from "./src/core/rules/patterns.ts";

/** Takes a `PatternRequest` and returns a `PatternResponse`, as JSON: their arrays can exceed Convex's 8,192 items. */
export const matchAll = internalQuery({
  args: { request: v.string() },
  returns: v.string(),
  handler: (_ctx, { request }) => JSON.stringify(matchPatterns(JSON.parse(request))),
});

function matchPatterns({ declaredLists, texts, tests }: PatternRequest): PatternResponse {
  const cache = new Map();
  const errors = declaredLists.map((patterns) => {
    try {
      compilePatterns(patterns, cache);
      return null;
    } catch (error) {
      if (!(error instanceof RateLimiterError)) throw error;
      return { message: error.message, field: error.field };
    }
  });
  const matches = compilePatterns([], cache);
  const matchedIndexes = tests.map(({ pattern, textIndexes, listIndexes }) => {
    const isNeeded = listIndexes.some((index) => !errors[index]);
    const result = isNeeded ? textIndexes.filter((index) => matches(pattern, texts[index]!)) : [];
    // Frees the pattern's automaton, which can reach 8 MiB for a pattern that an earlier release stored.
    cache.delete(pattern);
    return result;
  });
  return { errors, matchedIndexes };
}
