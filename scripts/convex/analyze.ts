import { createRequire } from "node:module";
import { join } from "node:path";
import { createTempDirectory, writeFiles } from "../tempProject.ts";
import type { BundledModule, Push, PushedComponent } from "./push.ts";

/** The members of a registered Convex function that a deployment reads. */
interface ConvexFunction {
  isQuery?: true;
  isMutation?: true;
  isPublic?: true;
  exportArgs(): string;
  exportReturns(): string;
}

interface FunctionAnalysis {
  name: string;
  udfType: "Query" | "Mutation" | "Action";
  visibility: { kind: "public" | "internal" };
  args: string;
  returns: string;
}

type ModuleAnalyses = Record<string, { functions: FunctionAnalysis[] }>;

interface Definition {
  name?: string;
}

/** Evaluates a push as a deployment does, and describes the app and each component by its definition path. */
export async function analyzePush({ appDefinition, componentDefinitions }: Push): Promise<Record<string, object>> {
  const analysis: Record<string, object> = {};
  const componentStubs: Record<string, string> = {};

  /** A definition imports each child component from this path, which a deployment provides. */
  function addStub(componentDefinitionPath: string, defaultName?: string): void {
    const stubPath = `_componentDeps/${Buffer.from(componentDefinitionPath).toString("base64url")}`;
    componentStubs[stubPath] = `export default ${JSON.stringify({ componentDefinitionPath, defaultName })};`;
  }

  // The name of a nested component does not appear in the app's generated code, so a placeholder is sufficient.
  componentDefinitions.forEach(({ definitionPath }, index) => addStub(definitionPath, `component${index}`));
  for (const component of componentDefinitions) {
    const { definitionPath } = component;
    const definition = await evaluateDefinition(component.definition, componentStubs);
    analysis[definitionPath] = describeComponent(definitionPath, definition, await analyzeModules(component));
    addStub(definitionPath, definition.name);
  }

  // An app's generated types are inferred from its sources, so its functions need no analysis.
  analysis[""] = describeComponent("", await evaluateDefinition(appDefinition.definition, componentStubs), {});
  return analysis;
}

function describeComponent(path: string, definition: Definition, modules: ModuleAnalyses): object {
  return {
    definition: { ...definition, path, exports: getPublicExports(modules) },
    functions: modules,
    udfConfig: { serverVersion: "" },
  };
}

function getPublicExports(modules: ModuleAnalyses): object {
  const branch = Object.entries(modules).flatMap(([path, { functions }]) => {
    const module = path.replace(/\.js$/, "");
    const leaves = functions
      .filter(({ visibility }) => visibility.kind === "public")
      .map(({ name }) => [name, { type: "leaf", leaf: `_reference/function/${module}:${name}` }]);
    return leaves.length > 0 ? [[module, { type: "branch", branch: leaves }]] : [];
  });
  return { type: "branch", branch };
}

async function evaluateDefinition(
  { source }: BundledModule,
  imports: Record<string, string> = {},
): Promise<Definition> {
  await using bundle = await writeBundle({ "definition.js": source, ...imports });
  return bundle.require("./definition.js").default.export();
}

async function analyzeModules({ functions: modules }: PushedComponent): Promise<ModuleAnalyses> {
  await using bundle = await writeBundle(Object.fromEntries(modules.map(({ path, source }) => [path, source])));
  const analyses: ModuleAnalyses = {};
  for (const { path } of modules.filter((module) => !module.path.startsWith("_deps/"))) {
    const moduleExports = Object.entries(bundle.require(`./${path}`));
    analyses[path] = {
      functions: moduleExports.flatMap(([name, value]) =>
        isConvexFunction(value) ? [analyzeFunction(name, value)] : [],
      ),
    };
  }
  return analyses;
}

function isConvexFunction(value: unknown): value is ConvexFunction {
  return typeof value === "function" && "exportArgs" in value;
}

function analyzeFunction(name: string, registered: ConvexFunction): FunctionAnalysis {
  return {
    name,
    udfType: registered.isQuery ? "Query" : registered.isMutation ? "Mutation" : "Action",
    visibility: { kind: registered.isPublic ? "public" : "internal" },
    args: registered.exportArgs(),
    returns: registered.exportReturns(),
  };
}

interface Bundle extends AsyncDisposable {
  require: NodeJS.Require;
}

/** Writes `files` to a temporary directory, so that their relative imports resolve. */
async function writeBundle(files: Record<string, string>): Promise<Bundle> {
  const directory = await createTempDirectory();
  await writeFiles(directory.path, { "package.json": `{ "type": "module" }`, ...files });
  // Vitest transforms modules loaded with import(), but not those loaded with require().
  return { ...directory, require: createRequire(join(directory.path, "package.json")) };
}
