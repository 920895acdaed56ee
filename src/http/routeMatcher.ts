// Route patterns such as "/login", "POST /users/:id" and "/api/*".
import { createConfigError } from "../core/errors.ts";
import { splitPath, splitRequestPath } from "../core/path.ts";

// The wildcard segments. A higher value is less specific.
const ANY_SEGMENT = 2;
const ANY_SUFFIX = 3;

type Segment = string | typeof ANY_SEGMENT | typeof ANY_SUFFIX;
/** `segments` are normalized. `exactSegments` keep the case and the empty segments. */
type Route = { method?: string; segments: Segment[]; exactSegments: Segment[] };

const ROUTE = /^(?:(?:ALL|(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|QUERY))\s+)?(\/\S*|\*)$/i;
const PARAMETER = /^:\w+$/;
/** Other routers' syntax, and dot segments. As literal text they would match no request, and so limit nothing. */
const UNSUPPORTED_SYNTAX = /[:*?#$^+|\\()[\]{}<>]|^\.+$/;

/**
 * Returns a function that finds the value of the most specific route that matches a request. Servers can route another
 * spelling of a path to different handlers, so there is one distinct value for each reading of the path.
 */
export function createRouteMatcher<T>(table: Iterable<[route: string, value: T]>): (request: Request) => T[] {
  const routesById = new Map<string, Route & { value: T }>();
  for (const [text, value] of table) {
    const route = parseRoute(text);
    const id = JSON.stringify([route.method, route.segments]);
    if (routesById.has(id)) throw createConfigError(getRouteField(text), "duplicates an earlier route");
    routesById.set(id, { ...route, value });
  }
  const routes = [...routesById.values()].toSorted((a, b) => (getSpecificityKey(a) < getSpecificityKey(b) ? -1 : 1));
  return ({ method, url }) => {
    if (routes.length === 0) return [];
    const { pathname } = new URL(url);
    const findRoute = (field: "segments" | "exactSegments", path: string[]) =>
      routes.find((route) => matchesMethod(route, method) && matchesPath(route[field], path));
    const matches = new Set(splitRequestPath(pathname).map((path) => findRoute("segments", path)));
    matches.add(findRoute("exactSegments", pathname.slice(1).split("/").map(encodeSegment)));
    return [...matches].flatMap((route) => (route ? [route.value] : []));
  };
}

export function getRouteField(route: string): string {
  return `routes[${JSON.stringify(route)}]`;
}

function parseRoute(text: string): Route {
  const [, method, path] = ROUTE.exec(text.trim()) ?? [];
  if (path === undefined) {
    throw createConfigError(getRouteField(text), 'must be a route such as "/login", "POST /users/:id" or "/api/*"');
  }
  const rawSegments = path.replace(/^\//, "").split("/");
  if (rawSegments.at(-2) === "*" && rawSegments.at(-1) === "") rawSegments.pop();
  const exactSegments = rawSegments.map((segment, index): Segment => {
    if (PARAMETER.test(segment)) return ANY_SEGMENT;
    if (segment === "*" && index === rawSegments.length - 1) return ANY_SUFFIX;
    if (!UNSUPPORTED_SYNTAX.test(segment)) return encodeSegment(segment);
    throw createConfigError(
      getRouteField(text),
      `has the unsupported segment ${JSON.stringify(segment)}; use ":name" for one segment, a final "*" for the rest ` +
        "of the path, or percent-encoding for a literal character",
    );
  });
  const segments = exactSegments.flatMap<Segment>((segment) =>
    typeof segment === "string" ? splitPath(segment) : segment,
  );
  return { method: method?.toUpperCase(), segments, exactSegments };
}

/** Percent-encodes reserved and non-ASCII characters, which clients send in either form. */
function encodeSegment(segment: string): string {
  return segment.replace(/[^\w.~%-]+/g, encodeURIComponent);
}

/** The key of a more specific route sorts first. Segments take precedence over the method. */
function getSpecificityKey({ method, segments }: Route): string {
  const segmentRanks = segments.map((segment) => (typeof segment === "string" ? 1 : segment));
  return `${segmentRanks.join("")}0${method === "HEAD" ? 0 : method ? 1 : 2}`;
}

/** GET also matches HEAD, because servers run the GET handler for it. */
function matchesMethod({ method }: Route, requestMethod: string): boolean {
  return (
    method === undefined || method === requestMethod.toUpperCase() || (method === "GET" && requestMethod === "HEAD")
  );
}

function matchesPath(segments: Segment[], path: string[]): boolean {
  const matchesLength =
    segments.at(-1) === ANY_SUFFIX ? path.length >= segments.length - 1 : path.length === segments.length;
  return (
    matchesLength &&
    segments.every((segment, index) =>
      typeof segment === "string" ? segment === path[index] : segment === ANY_SUFFIX || path[index] !== "",
    )
  );
}
