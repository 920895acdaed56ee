import { describe, expect, test } from "vitest";
import { createRouteMatcher } from "../../src/http/routeMatcher.ts";
import { matchErrorCode } from "../support/matchers.ts";

/** Returns a function that finds the routes for a path and a method, joined by commas. */
function createMatcher(...routes) {
  const findRoute = createRouteMatcher(routes.map((route) => [route, route]));
  return (path, method = "GET") => findRoute(new Request(`http://localhost${path}`, { method })).join();
}

describe("createRouteMatcher", () => {
  test("returns the most specific route in either order of declaration", () => {
    const routes = ["*", "/api/*", "/api/:id", "GET /api/:id", "/api/me", "/api", "/café"];
    const requests = [["/x"], ["/api/1/2"], ["/api/1", "POST"], ["/api/1", "HEAD"], ["/api/me"], ["/api"], ["/café"]];
    for (const findRoute of [createMatcher(...routes), createMatcher(...routes.toReversed())]) {
      expect(requests.map(([path, method]) => findRoute(path, method))).toEqual(routes);
    }
  });

  test.for(["/users/a%2Fb", "/users/%2f", "/users%2Fa"])("matches %s with either reading of %%2F", (path) => {
    expect(createMatcher("ALL /users/:id")(path)).toBe("ALL /users/:id");
  });

  test.for([
    ["/users/me", "/users/me"],
    ["/users/myCafé", "/users/myCafé"],
    ["/users/ME", "/users/me,/users/:id"],
    ["/users/%6De", "/users/me,/users/:id"],
    ["/users/me/", "/users/me,/*"],
    ["/users/files%2Fa", "/users/:id,/users/files/*"],
  ])("returns a route for each reading of %s: %s", ([path, expected]) => {
    expect(createMatcher("/users/me", "/users/myCafé", "/users/:id", "/users/files/*", "/*")(path)).toBe(expected);
  });

  test("reads a percent-encoded character as a literal", () => {
    const findRoute = createMatcher("/jobs%3Abatch", "/files/%2A", "/.well-known/@me");
    expect(["/jobs:batch", "/files/*", "/files/a", "/.well-known/@me"].map((path) => findRoute(path))).toEqual([
      "/jobs%3Abatch",
      "/files/%2A",
      "",
      "/.well-known/@me",
    ]);
  });

  test.for([
    "/orders/[orderId]",
    "/orders/[...path]",
    "/orders/{orderId}",
    "/orders/<int:orderId>",
    "/orders/$orderId",
    "/orders/:id?",
    "/orders/:id.json",
    "/orders/order-:id",
    "/orders/:",
    "/orders/(.*)",
    "/orders|carts",
    "/orders/\\d+",
    "/orders/**",
    "/orders*",
    "/*/orders",
    "/orders/../carts",
    "/orders?page=1",
  ])("rejects %s and names the unsupported segment", (route) => {
    expect(() => createMatcher(route)).toThrow(
      matchErrorCode("RATE_INVALID_CONFIG", /^routes\[".+"\] has the unsupported segment ".+"; use ":name"/),
    );
  });

  test.for(["login", "POTS /login", "GET,POST /login", "https://example.com/login"])("rejects %s", (route) => {
    expect(() => createMatcher(route)).toThrow(matchErrorCode("RATE_INVALID_CONFIG", /must be a route such as/));
  });

  test("rejects two spellings of one route", () => {
    expect(() => createMatcher("/a/:id", "/A/:name/")).toThrow(matchErrorCode("RATE_INVALID_CONFIG", /duplicates/));
  });
});
