import * as fc from "fast-check";
import { RE2JS } from "re2js";
import { describe, expect, test } from "vitest";
import { compilePatterns } from "../../../src/core/rules/patterns.ts";
import { findSyntaxError } from "../../../src/core/rules/patternSyntax.ts";
import { createArray } from "../../support/collections.ts";

const UUID = "[0-9a-f]{8}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}";

/** Compiles `count` copies of `template`, with `#` replaced by the index. */
const compileCopies = (template, count) =>
  compilePatterns(createArray(count, (index) => ({ field: `p${index}`, pattern: template.replace("#", index) })));

describe("compilePatterns", () => {
  test.for([
    `^/api/v1/resource#/${UUID}$`,
    `/resource#/${UUID}`,
    "^/api/v1/resource#/[\\w-]{1,32}/(edit|view)$",
    "^/api/.*/resource#(/.*)?$",
    "(?i)^/api/v[0-9]+/resource#/\\w+/?$",
  ])("accepts 300 route patterns like %s", (template) => {
    expect(() => compileCopies(template, 300)).not.toThrow();
  });

  test.for([
    ["a[ab]{20}[cd]", 1, /^p0 is too complex/],
    ["(?i)\\pL{990}\\d", 1, /^p0 is too complex/],
    ["a[ab]{9}[cd]#", 50, /^p[1-9]\d* is too complex/],
    ["^#[a-z]{900}\\pL", 10, /^p[1-9] is too complex/],
    ["^a{900}b{900}", 1, /^p0 .* at most 1000 instructions/],
    ["^#a{900}", 60, /^p55 .* all of them to 50000/],
    ["(?i)bot#", 301, /^p300 exceeds the maximum of 300 patterns/],
    ["[z-a]", 1, /^p0 must be an RE2 pattern/],
  ])("rejects the pattern %s in a list of %i", ([template, count, message]) => {
    expect(() => compileCopies(template, count)).toThrow(message);
  });

  test("returns a matcher that terminates where backtracking takes exponential time", () => {
    expect(compileCopies("(a+)+$", 1)("(a+)+$", `${"a".repeat(8000)}!`)).toBe(false);
  });

  test("returns a matcher that agrees with re2js on long texts, with and without a trailing slash", async () => {
    const tokens = String.raw`a b A / é 😀 . .* [^/]+ \w* \b \B \n ^ $ | ? * (?i) (?m) (?s) (a|/) \z`.split(" ");
    const patterns = fc.string({ unit: fc.constantFrom(...tokens), maxLength: 5 }).filter(isValidPattern);
    const parts = fc.string({
      unit: fc.constantFrom("a", "b", "A", "/", "é", "É", "😀", "\n", "\ud83d"),
      maxLength: 3,
    });
    const texts = fc.tuple(parts, parts, parts).map(([head, body, tail]) => head.padEnd(512, body || "x") + tail);
    const property = fc.property(patterns, fc.array(texts, { minLength: 3 }), (pattern, inputs) => {
      const [matches, regex] = [compilePatterns([]), RE2JS.compile(pattern)];
      const spellings = inputs.flatMap((text) => [text, `${text}/`]);
      return spellings.every((text) => matches(pattern, text) === regex.test(text));
    });
    await fc.assert(property, { seed: 1, numRuns: 2000 });
  });

  test("returns a matcher that applies an unvalidated pattern whose automaton exceeds the engine's memory", () => {
    const matches = compilePatterns([]);
    const text = createArray(800, (index) => index.toString(2))
      .join("")
      .replaceAll("0", "a")
      .replaceAll("1", "b");
    const inputs = [`${text}a${"b".repeat(400)}c`, `${text}${"b".repeat(401)}c`];
    expect(inputs.map((input) => matches("a[ab]{400}c", input))).toEqual([true, false]);
  });
});

function isValidPattern(pattern) {
  try {
    RE2JS.compile(pattern);
    return true;
  } catch {
    return false;
  }
}

test("findSyntaxError reports no error in a pattern that the engine accepts", async () => {
  const tokens = String.raw`a 1 0 , - : = ! < > . ^ $ | * + ? ( ) (?: (?i) (?i: (?P<n> (?<m> [ [^ ] [:alpha:] { } {2} {2,} {01} {1001} \ \d \b \z \Q \E \pL \p{Greek} \x41 \x{41} \1 \12`;
  const patterns = fc.string({ unit: fc.constantFrom(...tokens.split(" ")), maxLength: 7 }).filter(isValidPattern);
  await fc.assert(
    fc.property(patterns, (pattern) => findSyntaxError(pattern) === undefined),
    { seed: 1, numRuns: 3000 },
  );
});
