import { cp, mkdir, mkdtempDisposable, symlink, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { repositoryRoot } from "./layout.ts";

export interface TempDirectory extends AsyncDisposable {
  path: string;
}

export function createTempDirectory(): Promise<TempDirectory> {
  return mkdtempDisposable(join(tmpdir(), "convex-rate-limiter-"));
}

/** Creates a temporary project in which the built package resolves by name, as do this repository's dependencies. */
export async function createTempProject(): Promise<TempDirectory> {
  const project = await createTempDirectory();
  await cp(join(repositoryRoot, "package.json"), join(project.path, "package.json"));
  for (const directory of ["dist", "node_modules"]) {
    await symlink(join(repositoryRoot, directory), join(project.path, directory), "junction");
  }
  return project;
}

/** Writes `files` (contents by relative path) under `directory`, and creates missing parent directories. */
export async function writeFiles(directory: string, files: Record<string, string>): Promise<void> {
  for (const [path, content] of Object.entries(files)) {
    await mkdir(dirname(join(directory, path)), { recursive: true });
    await writeFile(join(directory, path), content);
  }
}
