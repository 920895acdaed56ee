import { join } from "node:path";
import { createContext, Script } from "node:vm";
import { build, type BuildOptions } from "esbuild";
import { bundleForDeployment } from "../../scripts/convex/cli.ts";
import type { BundledModule } from "../../scripts/convex/push.ts";
import { createTempProject, writeFiles } from "../../scripts/tempProject.ts";
import { getMedian } from "./median.ts";

const ROUND_COUNT = 401;

export type TimesMs = { local: number; peer: number };

/** Returns the source of an app function that checks a limit through a package's typed client. */
function createAppModule(specifier: string, limit: string, call: string): string {
  return `
    import { componentsGeneric, mutationGeneric } from "convex/server";
    import { RateLimiter } from "${specifier}";
    const limiter = new RateLimiter(componentsGeneric().limiter, { api: ${limit} });
    export const send = mutationGeneric({ args: {}, handler: (ctx) => limiter.${call}(ctx, "api", { key: "k" }) });`;
}

/** Returns the modules that Convex would deploy for an app that uses one package. */
async function bundleApp(specifier: string, app: string): Promise<Record<"app" | "component", BundledModule[]>> {
  await using project = await createTempProject();
  await writeFiles(project.path, {
    "convex.json": "{}",
    "convex/send.ts": app,
    "convex/convex.config.ts": `
      import { defineApp } from "convex/server";
      import component from "${specifier}/convex.config.js";
      const app = defineApp();
      app.use(component, { name: "limiter" });
      export default app;`,
  });
  const { appDefinition, componentDefinitions } = await bundleForDeployment(project.path);
  const component = componentDefinitions.find(({ definitionPath }) => !definitionPath.includes("batch-worker"))!;
  return { app: appDefinition.changedModules, component: component.functions };
}

async function compileModule(modules: BundledModule[], entry: string): Promise<Script> {
  await using directory = await createTempProject();
  await writeFiles(
    join(directory.path, "deployed"),
    Object.fromEntries(modules.map(({ path, source }) => [path, source])),
  );
  // Convex evaluates each chunk that a module imports in full, so none of it may be tree-shaken.
  const options = {
    bundle: true,
    format: "iife",
    globalName: "exported",
    write: false,
    ignoreAnnotations: true,
  } satisfies BuildOptions;
  const { outputFiles } = await build({ ...options, entryPoints: [join(directory.path, "deployed", entry)] });
  return new Script(outputFiles[0]!.text);
}

/** Returns the median ms to evaluate each script in a fresh context, as Convex does for every call. */
function measureScripts(local: Script, peer: Script): TimesMs {
  const measureScript = (script: Script): number => {
    const context = createContext({ process: { env: {} }, TextEncoder, TextDecoder, console });
    const start = performance.now();
    script.runInContext(context);
    return performance.now() - start;
  };
  const rounds = Array.from({ length: ROUND_COUNT }, () => ({
    local: measureScript(local),
    peer: measureScript(peer),
  }));
  const getMedianMs = (side: keyof TimesMs): number => Number(getMedian(rounds.map((round) => round[side])).toFixed(2));
  return { local: getMedianMs("local"), peer: getMedianMs("peer") };
}

export async function measureImportTimes(): Promise<
  Record<"the component's hot module" | "an app function with the client", TimesMs>
> {
  const local = await bundleApp(
    "convex-rate-limiter",
    createAppModule("convex-rate-limiter", '{ limit: 5, window: "1m" }', "check"),
  );
  const peerName = "@convex-dev/rate-limiter";
  const peer = await bundleApp(
    peerName,
    createAppModule(peerName, '{ kind: "fixed window", rate: 5, period: 60000 }', "limit"),
  );
  return {
    "the component's hot module": measureScripts(
      await compileModule(local.component, "rateLimits.js"),
      await compileModule(peer.component, "lib.js"),
    ),
    "an app function with the client": measureScripts(
      await compileModule(local.app, "send.js"),
      await compileModule(peer.app, "send.js"),
    ),
  };
}
