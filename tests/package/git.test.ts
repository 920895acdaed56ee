import { pathToFileURL } from "node:url";
import { execa } from "execa";
import { expect, test } from "vitest";
import { repositoryRoot } from "../../scripts/layout.ts";
import { createTempDirectory } from "../../scripts/tempProject.ts";
import { installPackage } from "./install.ts";

/** Commits the working tree to a new repository, so that the test sees uncommitted changes too. */
async function commitWorkingTree(repository: string) {
  const identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgSign=false"];
  const runGit = (...args: string[]) => execa("git", [...identity, `--git-dir=${repository}`, ...args]);
  await runGit("init", "--bare");
  await runGit(`--work-tree=${repositoryRoot}`, "add", "--all");
  await runGit(`--work-tree=${repositoryRoot}`, "commit", "--message=Snapshot");
}

test("an install from a git URL builds the package", async () => {
  await using repository = await createTempDirectory();
  await using app = await createTempDirectory();
  await commitWorkingTree(repository.path);

  await installPackage(app.path, `git+${pathToFileURL(repository.path).href}`);

  const script = `
    import { RateLimiter } from "convex-rate-limiter";
    import component from "convex-rate-limiter/convex.config.js";
    console.log(RateLimiter.name, component.export().name);`;
  const { stdout } = await execa("node", ["--eval", script], { cwd: app.path });
  expect(stdout).toBe("RateLimiter rateLimiter");
});
