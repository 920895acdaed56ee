import { expect, test } from "vitest";
import { bundleForDeployment } from "../../scripts/convex/cli.ts";
import { repositoryRoot } from "../../scripts/layout.ts";
import { startExample } from "./startExample.ts";

test("GET /api/hello allows five requests a minute for each name, then responds with 429", async () => {
  const url = new URL("/api/hello", await startExample());

  for (const remaining of ["4", "3", "2", "1", "0"]) {
    const response = await fetch(url);
    expect(response.headers.get("X-RateLimit-Remaining")).toBe(remaining);
    expect(await response.json()).toEqual({ message: "Hello, world!" });
  }

  const refusal = await fetch(url);
  expect(refusal.status).toBe(429);
  expect(Number(refusal.headers.get("Retry-After"))).toSatisfy((seconds) => seconds >= 1 && seconds <= 60);

  const otherNameResponse = await fetch(new URL("?name=user1", url));
  expect(await otherNameResponse.json()).toEqual({ message: "Hello, user1!" });
});

test("the Convex CLI bundles the example, with the component, for deployment", async () => {
  const { appDefinition, componentDefinitions } = await bundleForDeployment(repositoryRoot);

  expect(appDefinition.changedModules).toContainEqual(expect.objectContaining({ path: "http.js" }));
  expect(componentDefinitions.map(({ definitionPath }) => definitionPath)).toEqual(["../../dist/component"]);
});
