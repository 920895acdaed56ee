import { basename } from "node:path";
import { defineConfig } from "tsdown";
import { componentFiles } from "./scripts/layout.ts";

export default defineConfig({
  entry: {
    // Convex deploys every file under dist/component/, so only the component's own modules go there.
    ...Object.fromEntries(componentFiles.map((file) => [`component/${basename(file, ".ts")}`, file])),
    "component/_generated/component": "_generated/component.ts",
    ai: "src/ai.ts",
    express: "src/express.ts",
    hono: "src/hono.ts",
    index: "src/index.ts",
    quota: "src/quota.ts",
    react: "src/react.ts",
    standalone: "src/standalone/index.ts",
    test: "src/test.ts",
  },
  // A file for each source file lets Convex's bundler omit the modules that a function does not import.
  unbundle: true,
  // Without these two, an import that is unused or inlined remains as a side-effect import. esbuild warns about those
  // in an app's build, and one in a declaration file makes /standalone depend on convex.
  treeshake: { moduleSideEffects: false },
  inputOptions: { optimization: { inlineConst: false } },
  checks: { pluginTimings: false },
  // Convex's bundler would deploy re2js with its comments, in which a scan of the bundle mistakes types for dynamic
  // imports. So the package includes a copy without them.
  deps: { alwaysBundle: ["re2js"], onlyBundle: ["re2js"] },
  copy: [{ from: "node_modules/re2js/LICENSE", to: "dist/vendor/re2js" }],
  outputOptions: (options) => ({
    ...options,
    comments: { jsdoc: false },
    sanitizeFileName: (name) => name.replace("node_modules", "vendor").replace("\0", "_"),
  }),
  platform: "neutral",
  dts: true,
  logLevel: "warn",
});
