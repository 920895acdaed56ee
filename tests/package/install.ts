import { join } from "node:path";
import { execa } from "execa";
import manifest from "../../package.json" with { type: "json" };
import { writeFiles } from "../../scripts/tempProject.ts";

const { convex, "convex-test": convexTest } = manifest.devDependencies;

/** Packs the current build into `directory`, and returns the tarball's `file:` specifier. */
export async function packPackage(directory: string) {
  const { stdout } = await execa("npm", ["pack", "--ignore-scripts", "--silent", "--pack-destination", directory]);
  return `file:${join(directory, stdout)}`;
}

/**
 * Creates an app in `directory` that depends on the package at `specifier` and on `otherDependencies` (by default this
 * repository's convex and convex-test), and runs `npm install` with `npmFlags`.
 */
export async function installPackage(
  directory: string,
  specifier: string,
  otherDependencies: Record<string, string> = { convex, "convex-test": convexTest },
  npmFlags: string[] = [],
) {
  const dependencies = { [manifest.name]: specifier, ...otherDependencies };
  await writeFiles(directory, { "package.json": JSON.stringify({ private: true, type: "module", dependencies }) });
  await execa("npm", ["install", "--prefer-offline", "--no-audit", ...npmFlags], { cwd: directory });
}
