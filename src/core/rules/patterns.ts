// The only importer of the regex engine. The modules that Convex loads on every call must not import this file.
import { RE2JS, RE2JSException } from "re2js";
import { createConfigError, createValueError } from "../errors.ts";
import { getOrCreate } from "../maps.ts";
import type { Matcher } from "./conditions.ts";
import type { PatternField } from "./rule.ts";
import { BEGIN_TEXT, Scanner } from "./scanner.ts";

// The engine builds a deterministic automaton (DFA) for each pattern while it reads a text, and caches it. Time is
// therefore bounded by the size of the automata plus one pass over the text for each pattern, and memory by their size.
// A path has up to three spellings that need a pass, and MAX_PATTERN_COUNT keeps those of the longest path within 50 ms.
const MAX_PATTERN_COUNT = 300;
const MAX_PATTERN_INSTRUCTIONS = 1000;
const MAX_TOTAL_INSTRUCTIONS = 50_000;
const MAX_TOTAL_COMPLEXITY = 500_000;

/**
 * Validates the patterns of one rule list, and returns a matcher. The matcher compiles any other pattern on first use,
 * without validating it. `cache` holds the compiled patterns.
 */
export function compilePatterns(patterns: readonly PatternField[], cache = new Map<string, Scanner>()): Matcher {
  const getScanner = (pattern: string): Scanner =>
    getOrCreate(cache, pattern, () => new Scanner(RE2JS.compile(pattern)));
  let instructionCount = 0;
  let complexity = 0;
  for (const [index, { field, pattern }] of patterns.entries()) {
    if (index === MAX_PATTERN_COUNT) {
      throw createConfigError(field, `exceeds the maximum of ${MAX_PATTERN_COUNT} patterns in one list of rules`);
    }
    let regex;
    try {
      regex = getScanner(pattern).regex;
    } catch (error) {
      if (!(error instanceof RE2JSException)) throw error;
      throw createValueError(field, `must be an RE2 pattern: ${JSON.stringify(error.message)}`, pattern);
    }
    instructionCount += regex.programSize();
    if (regex.programSize() > MAX_PATTERN_INSTRUCTIONS || instructionCount > MAX_TOTAL_INSTRUCTIONS) {
      const requirement = `is too complex: a pattern must compile to at most ${MAX_PATTERN_INSTRUCTIONS} instructions, and all of them to ${MAX_TOTAL_INSTRUCTIONS}`;
      throw createValueError(field, requirement, pattern);
    }
    complexity += measureComplexity(regex.re2().prog, MAX_TOTAL_COMPLEXITY - complexity);
    if (complexity > MAX_TOTAL_COMPLEXITY) {
      const requirement = `is too complex: with the patterns before it, it can be too slow on a long text. Anchor patterns with ^, and replace counts such as {20} with +`;
      throw createValueError(field, requirement, pattern);
    }
  }
  return (pattern, text) => getScanner(pattern).test(text);
}

/** The parts of a compiled program that `measureComplexity` reads. They mirror Go's `regexp/syntax.Prog`. */
type Program = { start: number; inst: Instruction[] };
type Instruction = { op: number; out: number; arg: number; runes: ArrayLike<number>; matchRune(rune: number): boolean };

const OPCODES = { alt: 1, altMatch: 2, emptyWidth: 4, fail: 5, match: 6, firstRune: 8 };
/** The cost of one entry in a state's transition table. At 16 bytes each, the tables of a list fit in 40 MB. */
const TABLE_ENTRY_COMPLEXITY = 0.2;

/**
 * Enumerates the states of the DFA of `program`, each of which is a set of instructions that are active together.
 * Returns the number of instructions that its transitions test plus the cost of its tables, and stops above `maxComplexity`.
 */
function measureComplexity({ start, inst: instructions }: Program, maxComplexity: number): number {
  const states = new Map<string, number[]>();
  const addState = (pending: number[], isTextStart: boolean): void => {
    const visited = new Set<number>();
    const state: number[] = [];
    for (const index of pending) {
      if (visited.has(index)) continue;
      visited.add(index);
      const { op, out, arg } = instructions[index]!;
      if (op >= OPCODES.firstRune) state.push(index);
      else if (op === OPCODES.alt || op === OPCODES.altMatch) pending.push(out, arg);
      // Every assertion but `^` is assumed to hold.
      else if (op === OPCODES.emptyWidth && arg & BEGIN_TEXT && !isTextStart) continue;
      else if (op !== OPCODES.match && op !== OPCODES.fail) pending.push(out);
    }
    states.set(String.fromCharCode(...state.sort((a, b) => a - b)), state);
  };

  const tableComplexity = listRangeBoundaries(instructions).size * TABLE_ENTRY_COMPLEXITY;
  let complexity = 0;
  addState([start], true);
  for (const state of states.values()) {
    const active = state.map((index) => instructions[index]!);
    complexity += tableComplexity;
    const transitions = new Set<string>();
    for (const rune of listRangeBoundaries(active)) {
      const targets = active.filter((instruction) => instruction.matchRune(rune)).map(({ out }) => out);
      const key = String.fromCharCode(...targets);
      if (!transitions.has(key)) addState([start, ...targets], false);
      transitions.add(key);
      complexity += active.length;
      if (complexity > maxComplexity) return complexity;
    }
  }
  return complexity;
}

/** Returns a code point from each range within which `instructions` all behave the same. */
function listRangeBoundaries(instructions: readonly Instruction[]): Set<number> {
  const boundaries = new Set<number>();
  for (const { runes } of instructions) {
    // `runes` is one code point, or the first and last code point of each range.
    for (let index = 0; index < runes.length; index++) boundaries.add(runes[index]! + (index % 2));
    if (runes.length === 1) boundaries.add(runes[0]! + 1);
  }
  return boundaries;
}
