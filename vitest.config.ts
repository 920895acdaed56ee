import { defineConfig } from "vitest/config";

const convexTests = ["tests/{client,component}/**/*.test.ts"];
const packageTests = ["tests/package/**/*.test.ts"];

// No test asserts a duration. The timeouts only end a test that hangs, so they allow for a busy two-core machine.
const sourceTimeouts = { testTimeout: 120_000, hookTimeout: 120_000 };

export default defineConfig({
  test: {
    projects: [
      {
        test: {
          name: "node",
          include: ["tests/**/*.test.{ts,tsx}"],
          exclude: [...convexTests, ...packageTests, "tests/{browser,deployment,redis}/**"],
          ...sourceTimeouts,
        },
      },
      {
        test: { name: "convex", include: convexTests, environment: "edge-runtime", ...sourceTimeouts },
      },
      {
        test: {
          name: "package",
          include: packageTests,
          globalSetup: "tests/package/build.ts",
          maxConcurrency: 2,
          testTimeout: 600_000,
          hookTimeout: 600_000,
          // These start compilers and installers, which would starve the other projects' tests of CPU.
          sequence: { groupOrder: 1 },
        },
      },
    ],
  },
});
