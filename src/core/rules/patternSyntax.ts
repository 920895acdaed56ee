// Inspects the source of an RE2 pattern without the regex engine, which is too slow to load on every Convex call.

/** Quoted text, an escape, a character class, or the start of a named group or of flags. */
const TOKEN =
  /\\Q[^]*?(?:\\E|$)|\\[pPx]\{[^}]*\}|\\[pP][A-Z]|\\x[\dA-Fa-f]{2}|\\[0-7]{2}|\\[^]|\[\^?\]?(?:\[:\^?[a-z]+:\]|\\[^]|[^\]\\])*\]|\(\?(?:P?<\w+>|[imsU-]*[:)])/g;
const UNSUPPORTED_ESCAPE = /^\\(?![0aAbBdDfnQrsStvwWz])[\dA-Za-z]$/;
const MAX_REPETITION_COUNT = 1000;

/** Returns the operators and unquoted literals of `pattern`. Each escape and character class becomes `_`. */
export function simplifyPattern(pattern: string): string {
  return pattern.replace(TOKEN, (token) => {
    if (!token.startsWith("(")) return "_";
    return token.endsWith(")") ? "(?:)" : "(";
  });
}

/** Returns the pattern to match against the normal forms of `field`: an upper-case method, or a lower-case path. */
export function normalizePattern(field: string, pattern: string): string {
  const hasUpperCaseLiteral = /[A-Z]/.test(pattern) && /[A-Z]/.test(simplifyPattern(pattern));
  return field === "method" || (field === "path" && hasUpperCaseLiteral) ? `(?i)${pattern}` : pattern;
}

/**
 * Describes a syntax error in `pattern`, or returns `undefined`. It accepts every valid pattern, and leaves rare errors,
 * such as those within a character class, to the engine.
 */
export function findSyntaxError(pattern: string): string | undefined {
  const escape = pattern.match(TOKEN)?.find((token) => UNSUPPORTED_ESCAPE.test(token));
  if (escape) return `the escape ${escape} is not supported`;
  const simplified = simplifyPattern(pattern);
  if (/\(\?<?[=!]/.test(simplified)) return "lookahead and lookbehind are not supported";
  for (const [, min, max = min] of simplified.matchAll(/\{([1-9]\d*|0)(?:,([1-9]\d*)?)?\}/g)) {
    if (Number(max) > MAX_REPETITION_COUNT) return `a repetition count must be at most ${MAX_REPETITION_COUNT}`;
  }
  try {
    // JavaScript has the same grammar for the rest, but cannot repeat an anchor and reads `{01}` as a count.
    RegExp(simplified.replace(/[$^]|\{(?=(?:\d+,)?0\d)/g, "_"));
    return undefined;
  } catch {
    return "a bracket is unbalanced, or a repetition operator such as * is misplaced";
  }
}
