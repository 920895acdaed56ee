// Runs the app in ../convex on convex-test, with its tables in memory, in place of a deployment.
import { AsyncLocalStorage } from "node:async_hooks";
import { EventEmitter } from "node:events";
import { globSync } from "node:fs";
import rateLimiter from "convex-rate-limiter/test";
import { convexTest } from "convex-test";
import { makeFunctionReference } from "convex/server";
import { ConvexError, convexToJson, jsonToConvex, type JSONValue, type Value } from "convex/values";
import schema from "../convex/schema.ts";

export type FunctionType = "query" | "mutation" | "action";
export type FunctionResult = { value: JSONValue } | { errorMessage: string; errorData?: JSONValue };

type RegisteredFunction = { isPublic?: true; isMutation?: true; _handler: (...args: unknown[]) => unknown };
type ModuleLoaders = Record<string, () => Promise<unknown>>;

/** Emits `mutation` when any mutation starts. A query that a listener runs waits for that transaction to end. */
export const backendEvents = new EventEmitter<{ mutation: [] }>().setMaxListeners(0);

const appFiles = globSync("../convex/{*.ts,_generated/*.js}", {
  cwd: import.meta.dirname,
  exclude: ["../convex/convex.config.ts"],
});
const appModules: ModuleLoaders = Object.fromEntries(
  appFiles.map((file) => [file.replaceAll("\\", "/"), () => import(file)]),
);

// convex-test does not report writes, such as those of scheduled functions, so each mutation's handler is wrapped.
const runOutsideTransaction = AsyncLocalStorage.snapshot();
for (const loadModule of [...Object.values(appModules), ...Object.values(rateLimiter.modules)]) {
  for (const exported of Object.values((await loadModule()) as Record<string, RegisteredFunction>)) {
    if (exported.isMutation !== true) continue;
    const handler = exported._handler;
    exported._handler = (...args) => {
      runOutsideTransaction(() => backendEvents.emit("mutation"));
      return handler(...args);
    };
  }
}

export const backend = convexTest({ schema, modules: appModules, transactionLimits: true });
rateLimiter.register(backend);

/** Runs the public function at `path`, such as `"chat:ask"`. `args` and the result are in Convex's JSON encoding. */
export async function runFunction(type: FunctionType, path: string, args: JSONValue): Promise<FunctionResult> {
  const run = backend[type] as (reference: unknown, args: Value) => Promise<Value>;
  try {
    const [moduleName, exportName = "default"] = path.split(":");
    const module = (await appModules[`../convex/${moduleName}.ts`]?.()) as
      | Record<string, RegisteredFunction>
      | undefined;
    if (!module?.[exportName]?.isPublic) throw new Error(`Could not find public function for ${JSON.stringify(path)}`);
    return { value: convexToJson(await run(makeFunctionReference(path), jsonToConvex(args))) };
  } catch (error) {
    const errorData = error instanceof ConvexError ? convexToJson(error.data as Value) : undefined;
    return { errorMessage: String(error), errorData };
  }
}
