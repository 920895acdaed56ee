// Installs the tarball beside old, current and absent peer dependencies.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { execa } from "execa";
import { afterAll, expect, test } from "vitest";
import manifest from "../../package.json" with { type: "json" };
import { createTempDirectory, writeFiles } from "../../scripts/tempProject.ts";
import { installPackage, packPackage } from "./install.ts";
import { getTypeErrors } from "./typeErrors.ts";

const tarballDirectory = await createTempDirectory();
const tarball = await packPackage(tarballDirectory.path);
afterAll(() => tarballDirectory[Symbol.asyncDispose]());

const peerNames = Object.keys(manifest.peerDependencies);
const listInstalledPeers = (directory) => peerNames.filter((name) => existsSync(join(directory, "node_modules", name)));

test("npm resolves the package beside an old version of every peer", async () => {
  await using app = await createTempDirectory();
  const oldPeers = { ai: "^5", convex: "~1.46.0", "convex-test": "0.0.56", express: "^4", hono: "^3", react: "^18" };

  await installPackage(app.path, tarball, oldPeers, ["--package-lock-only"]);

  const { stdout } = await execa("npm", ["ls", "--package-lock-only", "--json"], { cwd: app.path });
  expect(Object.keys(JSON.parse(stdout).dependencies)).toEqual(expect.arrayContaining([manifest.name, ...peerNames]));
});

test("an app with no peers installs none, and can import and type-check the entry points that need none", async () => {
  await using app = await createTempDirectory();
  await installPackage(app.path, tarball, {});
  await writeFiles(app.path, {
    // Without skipLibCheck, so that a declaration file that imports a peer is an error.
    "tsconfig.json": JSON.stringify({ compilerOptions: { module: "NodeNext", strict: true, noEmit: true } }),
    "main.ts": `
      import { quotaAt } from "convex-rate-limiter/quota";
      import { createRateLimiter } from "convex-rate-limiter/standalone";
      const limiter = createRateLimiter({ defaultConfig: { limit: 5, window: "1m" } });
      console.log(typeof quotaAt, (await limiter.check({ key: "user1" })).remaining);`,
  });

  expect(listInstalledPeers(app.path)).toEqual([]);
  expect(await getTypeErrors(app.path)).toBe("");
  expect((await execa("node", ["main.ts"], { cwd: app.path })).stdout).toBe("function 4");
});

test.for(["^4", manifest.devDependencies.express])(
  "a CommonJS app on Express %s installs no Convex, limits requests, and exits when its server closes",
  async (express) => {
    await using app = await createTempDirectory();
    await installPackage(app.path, tarball, { express });
    await writeFiles(app.path, {
      "main.cjs": `
        const app = require("express")();
        app.use(require("convex-rate-limiter/express")({ ms: "30d" })({ limit: 1 }));
        app.get("/", (req, res) => res.end());
        const server = app.listen(0, "127.0.0.1", async () => {
          const getStatus = async () => (await fetch("http://127.0.0.1:" + server.address().port)).status;
          console.log(await getStatus(), await getStatus());
          server.close();
        });`,
    });

    expect(listInstalledPeers(app.path)).toEqual(["express"]);
    expect((await execa("node", ["main.cjs"], { cwd: app.path, timeout: 60_000 })).stdout).toBe("200 429");
  },
);
