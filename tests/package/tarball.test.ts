// Installs the tarball in a Convex app, with the latest and with the lowest supported version of convex.
import { globSync, readFileSync } from "node:fs";
import { cp, rm } from "node:fs/promises";
import { join, posix } from "node:path";
import { execa } from "execa";
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from "vitest";
import manifest from "../../package.json" with { type: "json" };
import { bundleForDeployment, generateCode } from "../../scripts/convex/cli.ts";
import { componentFiles } from "../../scripts/layout.ts";
import { createTempDirectory, writeFiles } from "../../scripts/tempProject.ts";
import { installPackage, packPackage } from "./install.ts";
import { getTypeErrors } from "./typeErrors.ts";

const { devDependencies, peerDependencies } = manifest;
const LATEST_VERSIONS = { convex: devDependencies.convex, "convex-test": devDependencies["convex-test"] };
const LOWEST_VERSIONS = { convex: peerDependencies.convex.replace("^", ""), "convex-test": "0.0.56" };

describe.for([
  ["latest", LATEST_VERSIONS],
  ["lowest supported", LOWEST_VERSIONS],
])("with the %s convex", ([, versions]) => {
  let app;
  let component;

  beforeAll(async () => {
    app = await createTempDirectory();
    await installPackage(app.path, await packPackage(app.path), { ...versions, re2js: devDependencies.re2js });
    await cp("tests/package/app", app.path, { recursive: true });
    await cp("example/convex/convex.config.ts", join(app.path, "convex/convex.config.ts"));
    await generateCode(app.path);
    [component] = (await bundleForDeployment(app.path)).componentDefinitions;
  });

  afterAll(() => app[Symbol.asyncDispose]());

  /** Returns the source files that Convex evaluates for `module`: its own, and those of the chunks that it imports. */
  function listLoadedFiles({ source, sourceMap }) {
    const chunks = component.functions.filter(
      ({ path }) => path.startsWith("_deps/") && source.includes(`/${posix.basename(path)}"`),
    );
    return [...JSON.parse(sourceMap).sources, ...chunks.flatMap(listLoadedFiles)];
  }

  test("the CLI deploys the component's modules and nothing else", () => {
    const deployedPaths: string[] = [component.definition, component.schema, ...component.functions]
      .map(({ path }) => path)
      .filter((path) => !path.startsWith("_deps/"));

    expect(deployedPaths.toSorted()).toEqual(componentFiles.map((file) => file.replace(/\.ts$/, ".js")).toSorted());
  });

  test("no deployed module uses import(), which queries and mutations cannot run", () => {
    expect(component.functions.filter(({ source }) => /\bimport\(/.test(source)).map(({ path }) => path)).toEqual([]);
  });

  test.for([
    ["the regex engine", /vendor\/re2js\//, "patterns.js"],
    ["table definitions", /dist\/component\/schema\.js/, "schema.js"],
    ["stored validators", /src\/component\/storedValidators\.js/, "schema.js"],
    ["administration functions", /dist\/component\/admin\.js/, "admin.js"],
    ["cleanup code", /src\/component\/cleanup\.js/, "purge.js"],
  ])("the rateLimits module does not load %s", ([, pattern, importerPath]) => {
    const listMatchingFiles = (modulePath) =>
      listLoadedFiles([component.schema, ...component.functions].find(({ path }) => path === modulePath)).filter(
        (file) => pattern.test(file),
      );

    expect(listMatchingFiles(importerPath)).not.toEqual([]);
    expect(listMatchingFiles("rateLimits.js")).toEqual([]);
  });

  test("the app type-checks, but for a misspelled limit name", async () => {
    await writeFiles(app.path, {
      "misspelled.ts": `
        import type { MutationCtx } from "./convex/_generated/server.js";
        import { limiter } from "./convex/calls.ts";
        export const check = (ctx: MutationCtx) => limiter.check(ctx, "uplaod", { key: "user1" });`,
    });
    onTestFinished(() => rm(join(app.path, "misspelled.ts")));

    expect((await getTypeErrors(app.path)).match(/^\S.*/gm)).toEqual([
      expect.stringMatching(/misspelled\.ts.*"uplaod".*"upload"/),
    ]);
  });

  test("the sources of the component and the client use only API that this version declares", async () => {
    const directory = join(app.path, "sources");
    onTestFinished(() => rm(directory, { recursive: true }));
    for (const path of [...componentFiles, "_generated", "src"]) {
      await cp(path, join(directory, path), { recursive: true });
    }
    const { compilerOptions } = JSON.parse(readFileSync("tsconfig.json", "utf8"));
    const tsconfig = { compilerOptions: { ...compilerOptions, types: [] }, include: ["*.ts", "src/index.ts"] };
    await writeFiles(directory, {
      "tsconfig.json": JSON.stringify(tsconfig),
      // The only Node global that Convex provides, and that generated code reads.
      "process.d.ts": "declare const process: { env: Record<string, string | undefined> };",
    });

    expect(await getTypeErrors(directory)).toBe("");
  });

  test("the app runs on convex-test in plain Node", async () => {
    const results = JSON.parse((await execa("node", ["run.ts"], { cwd: app.path })).stdout);

    expect(results).toMatchObject({
      logins: ["ok", "ok", "ok", "ok", "ok", { code: "RATE_LIMITED", remaining: 0, resetAt: expect.any(Number) }],
      quotaBefore: { remaining: 20, resetAt: null },
      message: { allowed: true, remaining: 19 },
      quotaAfter: { remaining: 19, resetAt: results.message.resetAt },
      uploads: [{ allowed: true }, { allowed: false }],
    });
  });
});

// The build removes doc comments from JavaScript files, with an option that could also apply to declarations.
test.for(["quotaAt", "useRateLimit", "register", "createRateLimiter", "createMeterMiddleware", "ipKey"])(
  "the declaration of %s keeps its doc comment",
  (name) => {
    const declarations = globSync("dist/**/*.d.ts").map((path) => readFileSync(path, "utf8"));
    const pattern = new RegExp(String.raw`@param(?:(?!\*/)[^])*\*/\s*(?:export )?declare function ${name}\b`);

    expect(declarations.filter((text) => pattern.test(text))).toHaveLength(1);
  },
);
