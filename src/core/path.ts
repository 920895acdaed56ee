// Path normalization for route tables and rules. Servers differ on case, repeated slashes and percent-encoding, so
// every spelling that can reach a handler must normalize to that handler's path.

/** Returns the non-empty segments of `path`, percent-decoded and in lower case. */
export function splitPath(path: string): string[] {
  return path
    .split("/")
    .filter(Boolean)
    .map((segment) => segment.replace(/(?:%[\da-f]{2})+/gi, decodeEscapes).toLowerCase());
}

/** As `splitPath`, once for each reading of `%2F`: most servers keep it within a segment, but some split on it. */
export function splitRequestPath(path: string): string[][] {
  const splitOnEscapes = path.replace(/%2f/gi, "/");
  return splitOnEscapes === path ? [splitPath(path)] : [splitPath(path), splitPath(splitOnEscapes)];
}

/** A quick test for the common paths that are their own only normal form. */
export function isNormalPath(path: string): boolean {
  return /^(?:\/[a-z\d_-][a-z\d_.-]*)+$/.test(path);
}

/**
 * Returns the normal forms of a path that no URL parser has seen: one for each reading of `%2F`, without the query and
 * dot segments. If `path` has a trailing slash, each form is followed by itself with one.
 */
export function normalizePath(path: string): string[] {
  // Only the case can differ.
  if (/^(?:\/[\w-][\w.-]*)+$/.test(path)) return [path.toLowerCase()];
  const pathname = removeQuery(path).replaceAll("\\", "/");
  const forms = splitRequestPath(pathname).map(joinSegments);
  return pathname.endsWith("/") ? forms.flatMap((form) => (form === "/" ? form : [form, `${form}/`])) : forms;
}

export function removeQuery(path: string): string {
  return path.split(/[?#]/, 1)[0]!;
}

/** Returns whether any reading of `pathname` has a `..` segment, and so may leave the directory that it starts with. */
export function hasParentSegment(pathname: string): boolean {
  return /(?:^|[/\\]|%2f|%5c)(?:\.|%2e){2}(?:$|[/\\]|%2f|%5c)/i.test(pathname);
}

function joinSegments(segments: readonly string[]): string {
  const resolvedSegments: string[] = [];
  for (const segment of segments) {
    if (segment === "..") resolvedSegments.pop();
    else if (segment !== ".") resolvedSegments.push(segment.replaceAll("/", "%2f"));
  }
  return `/${resolvedSegments.join("/")}`;
}

/** Unlike `decodeURIComponent`, does not throw on invalid UTF-8. */
function decodeEscapes(escapes: string): string {
  return new TextDecoder().decode(Uint8Array.from(escapes.slice(1).split("%"), (hex) => parseInt(hex, 16)));
}
