import { globSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { convexTest } from "convex-test";
import { anyApi } from "convex/server";
import { afterAll } from "vitest";
import { generateCode } from "../../scripts/convex/cli.ts";
import { createTempProject, writeFiles } from "../../scripts/tempProject.ts";
import { extractSampleFiles } from "./samples.ts";

/**
 * Creates a Convex app from the samples in the Markdown file at `pagePath`, with the built package and real generated
 * code. `extraFiles` adds or replaces files, by path. The app is deleted after the calling test file.
 */
export async function createPageApp(pagePath: string, extraFiles: Record<string, string> = {}) {
  const project = await createTempProject();
  afterAll(() => project[Symbol.asyncDispose]());
  await writeFiles(project.path, {
    "convex/convex.config.ts": readFileSync("example/convex/convex.config.ts", "utf8"),
    "harness.ts": `export { register } from "convex-rate-limiter/test";`,
    ...extractSampleFiles(readFileSync(pagePath, "utf8")),
    ...extraFiles,
  });
  await generateCode(project.path);

  const importModule = (path: string) => import(join(project.path, path));
  const modules = Object.fromEntries(
    globSync("convex/**/*.{ts,js}", { cwd: project.path }).map((path) => [path, () => importModule(path)]),
  );
  const { register } = await importModule("harness.ts");
  return {
    path: project.path,
    api: anyApi,
    importModule,
    /** Returns a convex-test instance with an empty database and the component registered. */
    createBackend: () => {
      const t = convexTest({ modules, transactionLimits: true });
      register(t);
      return t;
    },
  };
}
