// Reads the fields of a request and compares them with conditions. Stored rules are not validated again, so every
// value that an earlier release accepted must work here.
import { AddressRangeSet, parseAddress, parseAddressRange, type AddressRange } from "../ip.ts";
import { hasParentSegment, isNormalPath, normalizePath, removeQuery } from "../path.ts";
import { isRecord } from "../validation.ts";
import { normalizePattern } from "./patternSyntax.ts";
import type { Condition, RequestContext, Rule, Scalar } from "./rule.ts";

/** Returns whether `pattern` occurs in `text`. It is a parameter so that rule selection loads no regex engine. */
export type Matcher = (pattern: string, text: string) => boolean;

/** Returns whether `rule` blocks, or allows a lower rate than the base limit does. */
export type StrictnessTest = (rule: Rule) => boolean;

export type RuleRequest = {
  /** Differs between the requests of one selector. */
  id: number;
  /** Whether the selector has served enough requests to make caching worthwhile. */
  isReused: boolean;
  context: RequestContext;
  matches: Matcher;
  isStricterRule: StrictnessTest;
};

/** The parsed `value` of a condition. A single value needs no `Set`, and is faster without one. */
type Values = Scalar | Set<Scalar>;
type ParsedValues = { exact: Values; normalized: Values; ranges: AddressRangeSet | undefined };

const NO_ALIASES: readonly string[] = [];
/** Servers run the GET handler for a HEAD request. */
const HEAD_ALIASES = ["GET"];

/**
 * One field of the current request, read and parsed once for all the conditions that test it.
 *
 * Where a comparison is ambiguous, the condition holds only in a rule that is stricter than the base limit, so that a
 * client gains nothing by omitting or respelling a field.
 */
export class RequestField {
  readonly name: string;
  /** `undefined` if the field is missing. */
  value: Scalar | undefined;
  /** The normal forms of `value` that differ from it. A server may treat `value` as any of them. */
  aliases = NO_ALIASES;
  /** Set for `ip`, if `value` is an address. */
  #range: AddressRange | undefined;
  /** Computed from a `path` on first use in each request. */
  #pathname: string | undefined;
  #hasParentSegment: boolean | undefined;
  #requestId = 0;
  readonly #metadataPath: string[] | undefined;
  /** Whether two different strings can denote the same value. */
  readonly #hasNormalForm: boolean;
  readonly #parsedValues = new Map<Condition, ParsedValues>();
  readonly #normalizedPatterns = new Map<string, string>();

  constructor(name: string) {
    this.name = name;
    this.#metadataPath = name.startsWith("metadata.") ? name.split(".").slice(1) : undefined;
    this.#hasNormalForm = name === "path" || name === "method" || name === "ip";
  }

  /** Reads the field from the request's context, once per request. */
  load({ id, context }: RuleRequest): this {
    if (id !== this.#requestId) {
      this.value = this.#metadataPath ? readMetadata(context.metadata, this.#metadataPath) : this.#readValue(context);
      this.#pathname = this.#hasParentSegment = undefined;
      this.#requestId = id;
    }
    return this;
  }

  /** Returns whether an `eq`, `neq`, `in` or `nin` condition of `rule` holds. */
  testValue(condition: Condition, rule: Rule, { isReused, isStricterRule }: RuleRequest): boolean {
    const { value } = this;
    const isNegated = condition.operator === "neq" || condition.operator === "nin";
    if (value === undefined) return isNegated && isStricterRule(rule);
    if (condition.value === value) return !isNegated;
    const isList = typeof condition.value === "object";
    if (!this.#hasNormalForm) {
      if (!isList) return isNegated;
      if (!isReused) return (condition.value as Scalar[]).includes(value) !== isNegated;
    }

    const { exact, normalized, ranges } =
      isList || isReused ? this.#getParsedValues(condition) : parseValues(condition);
    if (hasValue(exact, value)) return !isNegated;
    // The values of a stored `ip` condition may all be other text, such as hashes.
    if (ranges?.isEmpty() === false) {
      return this.#range ? ranges.contains(this.#range) !== isNegated : isNegated && isStricterRule(rule);
    }
    if (hasValue(normalized, value)) return isStricterRule(rule);
    for (const alias of this.aliases) if (hasValue(normalized, alias)) return isStricterRule(rule);
    return isNegated;
  }

  /** Returns whether a `matches` condition of `rule` holds. `value` must be a string. */
  testPattern(pattern: string, rule: Rule, { matches, isStricterRule }: RuleRequest): boolean {
    const { name, aliases } = this;
    const text = this.value as string;
    let normalized = this.#normalizedPatterns.get(pattern);
    if (normalized === undefined) this.#normalizedPatterns.set(pattern, (normalized = normalizePattern(name, pattern)));
    const exact = name === "path" ? pattern : normalized;
    const isAmbiguous = normalized !== exact || aliases.length > 0;
    if (isAmbiguous && isStricterRule(rule)) {
      return matches(normalized, text) || aliases.some((alias) => matches(normalized, alias));
    }
    if (name === "path" && aliases.length > 0) {
      // Neither the query nor a directory that `..` leaves may satisfy the pattern. No short circuit: see `select`.
      const pathname = (this.#pathname ??= removeQuery(text));
      if ((this.#hasParentSegment ??= hasParentSegment(pathname))) return false;
      const matchesPathname = pathname === text || matches(exact, pathname);
      return matches(exact, text) && matchesPathname;
    }
    if (matches(exact, text)) return true;
    const address = this.#range && parseAddress(text);
    return typeof address === "string" && address !== text && matches(exact, address);
  }

  /** Returns the values of an `eq` or `in` condition. It holds only if they include `value` or one of `aliases`. */
  listValues(condition: Condition): Set<Scalar> {
    const { exact, normalized } = parseValues(condition);
    return new Set([exact, normalized].flatMap((values) => (typeof values === "object" ? [...values] : values)));
  }

  #readValue(context: RequestContext): Scalar | undefined {
    const value = context[this.name as Exclude<keyof RequestContext, "metadata">] ?? undefined;
    if (value === undefined || !this.#hasNormalForm) return value;
    if (this.name === "method") {
      const method = toUpperCase(value);
      this.aliases = method === "HEAD" ? HEAD_ALIASES : NO_ALIASES;
      return method;
    }
    if (this.name === "ip") this.#range = parseAddressRange(value);
    else this.aliases = isNormalPath(value) ? NO_ALIASES : normalizePath(value).filter((form) => form !== value);
    return value;
  }

  #getParsedValues(condition: Condition): ParsedValues {
    let values = this.#parsedValues.get(condition);
    if (!values) this.#parsedValues.set(condition, (values = parseValues(condition)));
    return values;
  }
}

/** Anything but a scalar counts as missing, so that an array or `null` cannot satisfy `neq`. */
function readMetadata(metadata: unknown, path: readonly string[]): Scalar | undefined {
  let value = metadata;
  for (const name of path) value = isRecord(value) && Object.hasOwn(value, name) ? value[name] : undefined;
  const isScalar = typeof value === "string" || typeof value === "boolean" || Number.isFinite(value);
  return isScalar ? (value as Scalar) : undefined;
}

function hasValue(values: Values, value: Scalar): boolean {
  return typeof values === "object" ? values.has(value) : values === value;
}

function parseValues({ field, value }: Condition): ParsedValues {
  const exact = mapValues(value, field === "method" ? toUpperCase : undefined);
  return {
    exact,
    normalized: field === "path" ? mapValues(value, normalizePathValue) : exact,
    ranges: field === "ip" ? new AddressRangeSet((typeof value === "object" ? value : [value]) as string[]) : undefined,
  };
}

function mapValues(value: Condition["value"], convert?: (item: string) => string): Values {
  if (typeof value === "object") return new Set(convert ? (value as string[]).map(convert) : value);
  return convert ? convert(value as string) : value;
}

/** Case conversion is slow, and these two are most methods. */
function toUpperCase(method: string): string {
  return method === "GET" || method === "POST" ? method : method.toUpperCase();
}

/** A path with a query denotes fewer requests than its normal form does, so it matches only exactly. */
function normalizePathValue(path: string): string {
  return isNormalPath(path) || /[?#]/.test(path) ? path : normalizePath(path)[0]!;
}
