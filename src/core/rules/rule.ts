import type { LimitOptions } from "../limit.ts";
import { normalizePattern } from "./patternSyntax.ts";

export type Scalar = string | number | boolean;

export const OPERATORS = ["eq", "neq", "in", "nin", "matches"] as const;

/** A test of one field of a request. */
export type Condition = {
  /** `key`, `tenantId`, `userId`, `ip`, `path`, `method`, or a path into the metadata such as `"metadata.plan"`. */
  field: string;
  /** Equal, not equal, in a list, not in a list, or matched by a pattern. */
  operator: (typeof OPERATORS)[number];
  /** An array for `in` and `nin`, and an RE2 pattern for `matches`. An `ip` value is an address or a CIDR range. */
  value: Scalar | readonly Scalar[];
};

/** Changes a limit for the requests that meet all of `conditions`. Omitted options are inherited from the limit. */
export type Rule = Partial<Pick<LimitOptions, "limit" | "window" | "algorithm" | "capacity">> & {
  /** Identifies the rule's counter. By default `conditions` do, so editing them starts a new counter. */
  id?: string;
  /** Free text that the limiter ignores. */
  description?: string;
  /** Of the matching rules, the one with the highest priority applies. Default: 0. */
  priority?: number;
  /** All must hold. A rule with none matches every request. */
  conditions?: readonly Condition[];
  /** Allows the request and consumes nothing. */
  bypass?: boolean;
  /** Refuses the request with reason `"blocked"`. */
  block?: boolean;
  /** Counts in addition to the enforced limit, and sets `wouldRefuse` instead of refusing. */
  shadow?: boolean;
};

/** The request fields that conditions can test, besides `key` and `tenantId`. The server must supply them. */
export type Context = {
  userId?: string | null;
  /** The client's IPv4 or IPv6 address, in any notation. */
  ip?: string | null;
  path?: string | null;
  method?: string | null;
  /** Application data. Conditions can test its strings, numbers and booleans, at any depth. */
  metadata?: Record<string, unknown>;
};

export type RequestContext = Context & { key: string; tenantId?: string };

/** Returns the rule's `id`, or else its conditions in a canonical order. Stored counters are keyed by the result. */
export function getRuleId({ id, conditions = [] }: Rule): string {
  if (id !== undefined) return `#${id}`;
  const toSortedJson = (values: unknown[]): string[] => values.map((value) => JSON.stringify(value)).toSorted();
  const terms = conditions.map(({ field, operator, value }) => [field, operator, toSortedJson([value].flat())]);
  return `[${toSortedJson(terms).join()}]`;
}

/** A pattern, and the path of its condition's value for error messages. */
export type PatternField = { field: string; pattern: string };

export function collectPatterns(rules: readonly Rule[]): PatternField[] {
  return rules.flatMap(({ conditions = [] }, ruleIndex) =>
    conditions.flatMap(({ field, operator, value }, index) =>
      operator === "matches"
        ? { field: `rules[${ruleIndex}].conditions[${index}].value`, pattern: normalizePattern(field, value as string) }
        : [],
    ),
  );
}
