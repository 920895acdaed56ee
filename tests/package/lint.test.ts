// Lints a mock source tree with the repository's configuration, to show that the import rules report violations.
import { cp } from "node:fs/promises";
import { dirname, join, relative } from "node:path";
import { execa } from "execa";
import { beforeAll, expect, test } from "vitest";
import { createTempProject, writeFiles } from "../../scripts/tempProject.ts";

const STATEMENTS = {
  value: (specifier) => `import { value } from "${specifier}";`,
  type: (specifier) => `import type { Type } from "${specifier}";`,
  "inline type": (specifier) => `export type Type = import("${specifier}").Type;`,
  "re-export": (specifier) => `export { value } from "${specifier}";`,
  "star re-export": (specifier) => `export * from "${specifier}";`,
  dynamic: (specifier) => `export const promise = import("${specifier}");`,
};

// Each row is [importing file, kind of import, imported file or package].
const FORBIDDEN_IMPORTS = [
  ...Object.keys(STATEMENTS).map((kind) => ["src/core/rules/a.ts", kind, "src/http/b.ts"]),
  ["src/core/a.ts", "type", "convex/values"],
  ["src/core/a.ts", "value", "zod"],
  ["src/core/a.ts", "value", "node:crypto"],
  ["src/protocol/a.ts", "type", "src/component/b.ts"],
  ["src/protocol/endpoint.ts", "type", "convex/values"],
  ["src/http/a.ts", "type", "src/standalone/b.ts"],
  ["src/react/a.ts", "type", "src/client/b.ts"],
  ["src/component/a.ts", "type", "utils.ts"],
  ["admin.ts", "value", "src/client/b.ts"],
  ["admin.ts", "value", "purge.ts"],
  ["src/client/a.ts", "type", "src/component/b.ts"],
  ["src/client/a.ts", "value", "_generated/component.ts"],
  ["src/standalone/convex/a.ts", "type", "src/protocol/validators.ts"],
  ["src/index.ts", "value", "src/standalone/b.ts"],
  ["src/quota.ts", "value", "react"],
  ["src/ai.ts", "value", "ai"],
  ["src/express.ts", "value", "express"],
  ["src/hono.ts", "value", "src/client/b.ts"],
  ["src/undeclared/a.ts", "value", "src/core/b.ts"],
];
const ALLOWED_IMPORTS = [
  ["src/core/a.ts", "value", "re2js"],
  ["admin.ts", "value", "utils.ts"],
  ["src/client/a.ts", "type", "_generated/component.ts"],
  ["src/standalone/convex/a.ts", "value", "src/protocol/endpoint.ts"],
  ["src/ai.ts", "type", "ai"],
  ["src/test.ts", "dynamic", "purge.ts"],
  ["crons.ts", "value", "_generated/api.ts"],
  ["_generated/api.ts", "type", "crons.ts"],
];
const CYCLE_DIRECTORIES = ["src/core", "src/component", "src/standalone"];
const CYCLIC_IMPORTS = CYCLE_DIRECTORIES.flatMap((directory) => [
  [`${directory}/first.ts`, "type", `${directory}/second.ts`],
  [`${directory}/second.ts`, "type", `${directory}/third.ts`],
  [`${directory}/third.ts`, "type", `${directory}/first.ts`],
]);

// One import a line, so that a diagnostic's line identifies its row.
const importsByFile = Map.groupBy([...FORBIDDEN_IMPORTS, ...ALLOWED_IMPORTS, ...CYCLIC_IMPORTS], ([file]) => file);
let diagnostics;

function formatImport([file, kind, target]) {
  return STATEMENTS[kind](target.endsWith(".ts") ? `./${relative(dirname(file), target)}` : target);
}

function getReportedRules(row) {
  const line = importsByFile.get(row[0]).indexOf(row) + 1;
  return diagnostics
    .filter(({ filename, labels }) => filename === row[0] && labels[0].span.line === line)
    .map(({ code }) => code)
    .filter((code) => /allowed-imports|no-cycle/.test(code));
}

beforeAll(async () => {
  await using project = await createTempProject();
  for (const path of [".oxlintrc.json", ".gitignore", "scripts/lintPlugin.ts"])
    await cp(path, join(project.path, path));
  for (const [file, rows] of importsByFile) {
    // Each statement declares its own name.
    const lines = rows.map((row, index) => formatImport(row).replace(/\{ (\w+) \}/, `{ $1 as name${index} }`));
    await writeFiles(project.path, { [file]: lines.join("\n") });
  }
  const options = { cwd: project.path, preferLocal: true, reject: false };
  ({ diagnostics } = JSON.parse((await execa("oxlint", ["--format=json", ...importsByFile.keys()], options)).stdout));
});

test.for(FORBIDDEN_IMPORTS)("the linter reports, in %s, a %s import of %s", (row) => {
  expect(getReportedRules(row)).toEqual(["layers(allowed-imports)"]);
});

test.for(ALLOWED_IMPORTS)("the linter accepts, in %s, a %s import of %s", (row) => {
  expect(getReportedRules(row)).toEqual([]);
});

test.for(CYCLIC_IMPORTS)("the linter reports a type-only cycle through %s", (row) => {
  expect(getReportedRules(row)).toEqual([expect.stringContaining("no-cycle")]);
});
