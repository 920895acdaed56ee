// A rate-limited HTTP route, and the endpoint for servers outside Convex.
import { RateLimiter, registerRoutes } from "convex-rate-limiter";
import { httpRouter } from "convex/server";
import { components } from "./_generated/api.js";
import { httpAction } from "./_generated/server.js";

const limiter = new RateLimiter(components.rateLimiter, {
  hello: { limit: 5, window: "1m" },
});

// The caller chooses this key so that you can try several. A real key must be a value that the caller cannot choose.
function getCallerName(request: Request): string {
  return new URL(request.url).searchParams.get("name") || "world";
}

const http = httpRouter();

http.route({
  method: "GET",
  path: "/api/hello",
  handler: httpAction(
    limiter.http("hello", { key: (_ctx, request) => getCallerName(request) }, async (_ctx, request) =>
      Response.json({ message: `Hello, ${getCallerName(request)}!` }),
    ),
  ),
});

// `ConvexStorage` calls this endpoint.
const secret = process.env.RATE_LIMITER_SECRET;
if (secret) registerRoutes(http, components.rateLimiter, { secret });

export default http;
