import { defineConfig } from "vitest/config";

// Separate from the main config, so that `npm test` needs no browser.
export default defineConfig({
  test: {
    include: ["tests/browser/*.test.ts"],
    globalSetup: "tests/package/build.ts",
    testTimeout: 90_000,
    hookTimeout: 90_000,
    expect: { poll: { timeout: 30_000 } },
  },
});
