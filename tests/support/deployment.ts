import { convexTest } from "convex-test";
import { componentsGeneric, httpRouter } from "convex/server";
import { registerRoutes } from "../../src/client/endpoint/routes.ts";
import { ConvexStorage } from "../../src/standalone/index.ts";
import { testComponent } from "./testComponent.ts";

export const SECRET = "0123456789abcdef0123456789abcdef";

/** Runs an app that mounts the endpoint for `ConvexStorage`. `batches` collects the request bodies that it receives. */
export function createDeployment(routeOptions = {}) {
  const http = httpRouter();
  const component = componentsGeneric().rateLimiter;
  registerRoutes(http, component, { secret: SECRET, ...routeOptions });
  const modules = { "./_generated/api.js": async () => ({}), "./http.js": async () => ({ default: http }) };
  const t = convexTest({ modules, transactionLimits: true });
  testComponent.register(t, "rateLimiter");
  const batches = [];
  const fetch = (url, init) => {
    batches.push(JSON.parse(init.body));
    return t.fetch(url.pathname, init);
  };
  const connect = (storageOptions = {}) =>
    new ConvexStorage({ url: "http://localhost", secret: SECRET, fetch, ...storageOptions });
  return { t, component, batches, fetch, connect };
}
