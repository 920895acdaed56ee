// Runs re2js's automaton on a long text from a flat table, several times faster than re2js does. It uses internals of
// the pinned version, and a property test compares it with the public API.
import type { RE2JS } from "re2js";

type State = { isMatch: boolean; nfaStates: number[] };

/** A DFA that is built on demand. Its methods return null when it exceeds its memory limit. */
type Dfa = {
  /** The first code point of each character class but class 0. */
  classBounds: Int32Array;
  numClasses: number;
  runeClass(rune: number): number;
  start(input: { context(): number }, position: number): State | null;
  step(state: State, runeClass: number, rune: number, anchor: number): State | null;
};

/** The index of the next code point of `text`, and the offset of the state before it. */
type Cursor = { text: string; index: number; offset: number };

export const BEGIN_TEXT = 4;
const END_OF_TEXT = -1;
/** On a shorter text, re2js's literal search is faster than building an automaton. */
const MIN_SCANNED_LENGTH = 512;

/** The class of each code point below U+10000, for the DFA that is running. */
const classByRune = new Uint16Array(0x10000);

export class Scanner {
  readonly regex: RE2JS;
  /** A state's offset is its index times the number of classes. Offset 0 is unused. */
  readonly #states: State[] = [];
  readonly #offsets = new Map<State, number>();
  /** The offset of the next state, at the offset of a state plus a class. 0 if it is unknown or ends the scan. */
  #transitions = new Int32Array(0);
  #isTooLarge = false;
  /** The last text, and where its scan stopped. A path is tested without a trailing slash, then with it. */
  #previous: Cursor | undefined;

  constructor(regex: RE2JS) {
    this.regex = regex;
  }

  /** Returns whether the pattern occurs in `text`. */
  test(text: string): boolean {
    if (text.length < MIN_SCANNED_LENGTH || this.#isTooLarge) return this.regex.test(text);
    const isMatch = this.#scan(text);
    this.#isTooLarge = isMatch === undefined;
    return isMatch ?? this.regex.test(text);
  }

  /** Returns undefined if the automaton is too large, as that of a pattern that an earlier release stored can be. */
  #scan(text: string): boolean | undefined {
    const { dfa, cond }: { dfa: Dfa; cond: number } = this.regex.re2();
    const { classBounds, numClasses } = dfa;
    const anchor = cond & BEGIN_TEXT ? 1 : 0;
    for (let index = 0; index < numClasses; index++)
      classByRune.fill(index, classBounds[index - 1], classBounds[index]);

    const runes = decodeRunes(text);
    let cursor = this.#previous;
    if (!cursor || text !== `${cursor.text}/`) {
      cursor = { text, index: 0, offset: this.#getOffset(dfa.start({ context: () => BEGIN_TEXT }, 0)!, numClasses) };
    }
    this.#previous = Object.assign(cursor, { text });
    for (;;) {
      followTransitions(cursor, runes, this.#transitions, dfa);
      const rune = runes[cursor.index] ?? END_OF_TEXT;
      const runeClass = rune === END_OF_TEXT ? numClasses : dfa.runeClass(rune);
      const state = dfa.step(this.#states[cursor.offset / numClasses]!, runeClass, rune, anchor);
      if (!state || state.isMatch || rune === END_OF_TEXT || state.nfaStates.length === 0) return state?.isMatch;
      const nextOffset = this.#getOffset(state, numClasses);
      this.#transitions[cursor.offset + runeClass] = nextOffset;
    }
  }

  #getOffset(state: State, classCount: number): number {
    let offset = this.#offsets.get(state);
    if (offset !== undefined) return offset;
    const index = this.#offsets.size + 1;
    this.#states[index] = state;
    this.#offsets.set(state, (offset = index * classCount));
    if (offset + classCount > this.#transitions.length) {
      const transitions = new Int32Array(2 * (offset + classCount));
      transitions.set(this.#transitions);
      this.#transitions = transitions;
    }
    return offset;
  }
}

/** Advances `cursor` to the end of `runes`, or to the first transition that is 0. */
function followTransitions(cursor: Cursor, runes: Int32Array, transitions: Int32Array, dfa: Dfa): void {
  let { index, offset } = cursor;
  for (; index < runes.length; index++) {
    const rune = runes[index]!;
    const nextOffset = transitions[offset + (rune < 0x10000 ? classByRune[rune]! : dfa.runeClass(rune))]!;
    if (nextOffset === 0) break;
    offset = nextOffset;
  }
  cursor.index = index;
  cursor.offset = offset;
}

/** Every pattern reads the same few spellings of a field, so each is decoded once. */
const runesByText = new Map<string, Int32Array>();
const MAX_DECODED_TEXTS = 16;

function decodeRunes(text: string): Int32Array {
  const cachedRunes = runesByText.get(text);
  if (cachedRunes) return cachedRunes;
  const runes = new Int32Array(text.length);
  let count = 0;
  for (let index = 0; index < text.length; index++) if ((runes[count++] = text.codePointAt(index)!) > 0xffff) index++;
  if (runesByText.size === MAX_DECODED_TEXTS) runesByText.clear();
  return runesByText.set(text, runes.subarray(0, count)).get(text)!;
}
