import { readFile } from "node:fs/promises";
import { join } from "node:path";
import { brotliDecompressSync } from "node:zlib";
import { execa } from "execa";
import { serve } from "srvx";
import { createTempDirectory } from "../tempProject.ts";
import { analyzePush } from "./analyze.ts";
import type { Push } from "./push.ts";

/** Runs `convex codegen` in `projectDirectory`, against a mock deployment on loopback. */
export async function generateCode(projectDirectory: string, flags: string[] = []): Promise<void> {
  await runConvexCli(projectDirectory, ["codegen", ...flags]);
}

/** Returns the push request that `convex deploy` would send for `projectDirectory`. */
export async function bundleForDeployment(projectDirectory: string): Promise<Push> {
  await using outputDirectory = await createTempDirectory();
  const file = join(outputDirectory.path, "push");
  await runConvexCli(projectDirectory, [
    "deploy",
    "--codegen=disable",
    "--push-all-modules",
    `--write-push-request=${file}`,
  ]);
  return JSON.parse(await readFile(`${file}.json`, "utf8"));
}

async function runConvexCli(projectDirectory: string, args: string[]): Promise<void> {
  const deployment = await serve({
    hostname: "127.0.0.1",
    port: 0,
    silent: true,
    gracefulShutdown: false,
    fetch: handleRequest,
  }).ready();
  try {
    const flags = [`--url=${new URL(deployment.url!).origin}`, "--admin-key=unused", "--typecheck=disable"];
    // CI=1 disables the CLI's prompts and crash reports.
    await execa("convex", [...args, ...flags], { cwd: projectDirectory, preferLocal: true, env: { CI: "1" } });
  } finally {
    await deployment.close();
  }
}

/** Responds to the CLI as an empty deployment does. */
async function handleRequest(request: Request): Promise<Response> {
  switch (new URL(request.url).pathname) {
    case "/api/get_config_hashes":
      return Response.json({ config: { functions: "convex" }, moduleHashes: [] });
    case "/api/deploy2/start_push":
      return handleStartPush(JSON.parse(brotliDecompressSync(await request.bytes()).toString()));
    default:
      return new Response(null, { status: 404 });
  }
}

async function handleStartPush(push: Push): Promise<Response> {
  try {
    return Response.json({
      analysis: await analyzePush(push),
      // The CLI's response schema requires the remaining fields; codegen does not read them.
      app: {
        definitionPath: "",
        componentPath: "",
        args: {},
        childComponents: {},
        httpRoutes: { httpModuleRoutes: null, mounts: [] },
        exports: {},
      },
      appAuth: [],
      componentDefinitionPackages: {},
      environmentVariables: {},
      externalDepsId: null,
      schemaChange: {},
    });
  } catch (error) {
    // The CLI prints the message of a 400 response, but retries a 500.
    return Response.json({ code: "InvalidModules", message: String(error) }, { status: 400 });
  }
}
