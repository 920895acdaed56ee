// Regenerates _generated/ and example/convex/_generated/ with the Convex CLI, offline.
import { cp, mkdir, rm, writeFile } from "node:fs/promises";
import { join } from "node:path";
import { build } from "tsdown";
import { generateCode } from "./convex/cli.ts";
import { componentFiles, repositoryRoot } from "./layout.ts";
import { createTempProject } from "./tempProject.ts";

/** The CLI treats every file under a component's directory as a module, so it runs on a copy of the sources only. */
async function generateComponentCode(): Promise<void> {
  await using project = await createTempProject();
  const componentDirectory = join(project.path, "component");
  await mkdir(join(project.path, "convex"));
  for (const source of [...componentFiles, "src"]) {
    await cp(join(repositoryRoot, source), join(componentDirectory, source), { recursive: true });
  }
  // The CLI does not search a directory that contains this file for modules, but still resolves imports from it.
  await writeFile(join(componentDirectory, "src/convex.config.ts"), "");

  await generateCode(project.path, ["--component-dir=component"]);

  const outputDirectory = join(repositoryRoot, "_generated");
  await rm(outputDirectory, { recursive: true, force: true });
  await cp(join(componentDirectory, "_generated"), outputDirectory, { recursive: true });
}

/** The example imports the package by name, so it needs a build. convex.json gives the CLI its directory. */
async function generateExampleCode(): Promise<void> {
  await build({ cwd: repositoryRoot });
  await generateCode(repositoryRoot);
}

await generateComponentCode();
await generateExampleCode();
