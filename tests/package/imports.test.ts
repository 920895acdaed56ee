// What each entry point of the build makes an app load.
import { globSync, readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { bundleSource } from "../support/bundle.ts";

/** For each feature: a pattern for its files, and an import that must include them. */
const FEATURES = {
  convex: [/node_modules\/convex\//, `export * from "convex-rate-limiter";`],
  zod: [/node_modules\/zod\//, `export * from "convex-rate-limiter/standalone";`],
  OpenTelemetry: [/node_modules\/@opentelemetry\//, `export * from "convex-rate-limiter/standalone";`],
  "the regex engine": [/vendor\/re2js\//, `export * from "convex-rate-limiter/standalone";`],
  "the endpoint": [/src\/client\/endpoint\//, `export { registerRoutes } from "convex-rate-limiter";`],
};

// An assertion that no file matches a pattern proves nothing once the files have moved.
test.for(Object.keys(FEATURES))("the pattern for %s matches a bundle that uses it", async (feature) => {
  const [pattern, source] = FEATURES[feature];
  expect((await bundleSource(source)).bundledFiles).toContainEqual(expect.stringMatching(pattern));
});

test.for<[string, string[]]>([
  ["convex-rate-limiter", ["zod", "OpenTelemetry", "the regex engine"]],
  ["convex-rate-limiter/ai", ["zod", "OpenTelemetry", "the regex engine"]],
  ["convex-rate-limiter/express", ["convex", "zod", "the regex engine"]],
  ["convex-rate-limiter/hono", ["convex", "zod", "the regex engine"]],
  ["convex-rate-limiter/quota", ["convex", "zod", "OpenTelemetry", "the regex engine"]],
  ["convex-rate-limiter/standalone", ["convex"]],
])("%s loads none of %j", async ([specifier, features]) => {
  const { loadedFiles } = await bundleSource(`export * from "${specifier}";`);

  expect(loadedFiles).toContainEqual(expect.stringMatching(/^dist\//));
  expect(loadedFiles.filter((file) => features.some((feature) => FEATURES[feature][0].test(file)))).toEqual([]);
});

test("a bundle that uses only RateLimiter excludes the endpoint", async () => {
  const { bundledFiles } = await bundleSource(`export { RateLimiter } from "convex-rate-limiter";`);

  expect(bundledFiles.filter((file) => FEATURES["the endpoint"][0].test(file))).toEqual([]);
});

test("no built module has a side-effect import, which a bundler warns about in a package without side effects", () => {
  const paths = globSync("dist/**/*.js");

  expect(paths).toContain("dist/index.js");
  expect(paths.filter((path) => /^import "/m.test(readFileSync(path, "utf8")))).toEqual([]);
});
