import { execa } from "execa";
import { onTestFinished } from "vitest";

/** Starts the example's server on an unused port until the current test ends, and returns its URL. */
export async function startExample() {
  const server = execa("node", ["example/serve.ts"], { env: { PORT: "0" } });
  onTestFinished(async () => {
    server.kill();
    await Promise.allSettled([server]);
  });
  const { value: firstLine } = await server.iterable()[Symbol.asyncIterator]().next();
  return firstLine.replace("Listening on ", "");
}
