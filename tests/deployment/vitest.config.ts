// Separate from the main config, because these tests need a running deployment of the example.
import { defineConfig } from "vitest/config";

function parseOrigin(variable: string, value: string | undefined): string {
  const url = URL.parse(value ?? "");
  if (url && ["http:", "https:"].includes(url.protocol)) return url.origin;
  throw new Error(
    `${variable} must be the http(s) URL of a deployment of the example; received ${JSON.stringify(value)}. ` +
      `To test the local server, run "node tests/deployment/runLocally.ts".`,
  );
}

const convexUrl = parseOrigin("CONVEX_URL", process.env.CONVEX_URL);
const siteUrl = process.env.CONVEX_SITE_URL || convexUrl.replace(/\.convex\.cloud$/, ".convex.site");

export default defineConfig({
  test: {
    include: ["tests/deployment/*.test.ts"],
    env: { CONVEX_URL: convexUrl, CONVEX_SITE_URL: parseOrigin("CONVEX_SITE_URL", siteUrl) },
    reporters: "verbose",
    testTimeout: 120_000,
    hookTimeout: 60_000,
    expect: { poll: { timeout: 30_000, interval: 250 } },
  },
});
