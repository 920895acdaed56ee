// Runs `npm run test:deployment` against the example's local server, on an unused loopback port. Requires a build.
import { execa } from "execa";
import { repositoryRoot } from "../../scripts/layout.ts";

const server = execa("node", ["example/serve.ts"], {
  cwd: repositoryRoot,
  env: { PORT: "0" },
  stderr: "inherit",
  reject: false,
});
try {
  const { value: firstLine } = await server.iterable()[Symbol.asyncIterator]().next();
  const url = /^Listening on (\S+)/.exec(firstLine ?? "")?.[1];
  if (!url) throw new Error(`example/serve.ts must print its URL first; received ${JSON.stringify(firstLine)}`);

  const { exitCode = 1 } = await execa("npm", ["run", "test:deployment"], {
    cwd: repositoryRoot,
    env: { CONVEX_URL: url, CONVEX_SITE_URL: url },
    stdio: "inherit",
    reject: false,
  });
  process.exitCode = exitCode;
} finally {
  server.kill();
  await server;
}
