import { globSync } from "node:fs";
import { dirname } from "node:path";

export const repositoryRoot: string = dirname(import.meta.dirname);

/** The component's modules: every TypeScript file at the repository root, except tool configuration. */
export const componentFiles: string[] = [
  "convex.config.ts",
  ...globSync("*.ts", { cwd: repositoryRoot, exclude: ["*.config.ts"] }),
];
