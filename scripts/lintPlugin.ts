// An oxlint plugin that keeps the source's imports one-way. `no-restricted-imports` matches a specifier's text, in which
// "../shards.ts" and "../core/" mean different things at each depth; these rules match the resolved path.
import { existsSync, readFileSync } from "node:fs";
import { dirname, matchesGlob, relative, resolve } from "node:path";

/** Each list holds globs of repository paths and package specifiers. */
interface Layer {
  files: string[];
  /** What `files` may import. */
  imports: string[];
  /** What they may import with `import type` only. */
  types?: string[];
}

const CORE = ["src/core/**"];
const CONVEX = ["convex/*"];
const HTTP = [...CORE, "src/http/**"];
const PROTOCOL = [...CORE, ...CONVEX, "src/protocol/**"];
const COMPONENT = [...PROTOCOL, "src/component/**", "_generated/*"];
const CLIENT = [...PROTOCOL, ...HTTP, "src/client/**"];
const STANDALONE = [...HTTP, "src/standalone/**", "src/protocol/endpoint.ts"];
const COMPONENT_API = "_generated/component.ts";

/** The first layer that matches a file applies. A file in no layer may import nothing. */
const LAYERS: Layer[] = [
  { files: CORE, imports: [...CORE, "re2js"] },
  { files: ["src/quota.ts", "src/protocol/endpoint.ts"], imports: CORE },
  { files: ["src/protocol/**"], imports: PROTOCOL },
  { files: ["src/http/**"], imports: HTTP },
  { files: ["src/react.ts", "src/react/**"], imports: [...CORE, ...CONVEX, "src/react/**", "src/quota.ts", "react"] },
  { files: ["src/component/**"], imports: COMPONENT },
  { files: ["*.ts"], imports: [...COMPONENT, "utils.ts"] },
  { files: ["src/index.ts", "src/client/**"], imports: CLIENT, types: [COMPONENT_API] },
  { files: ["src/ai.ts", "src/ai/**"], imports: [...CLIENT, "src/ai/**"], types: [COMPONENT_API, "ai"] },
  { files: ["src/standalone/**"], imports: [...STANDALONE, "zod", "@opentelemetry/api", "node:*"] },
  { files: ["src/express.ts"], imports: STANDALONE, types: ["express"] },
  { files: ["src/hono.ts"], imports: STANDALONE, types: ["hono", "hono/*"] },
  { files: ["src/test.ts"], imports: ["*.ts", "_generated/*"], types: [...CONVEX, "convex-test"] },
];

interface ImportNode {
  type: string;
  source?: { value?: unknown } | null;
  importKind?: string;
  exportKind?: string;
}

interface RuleContext {
  cwd: string;
  filename: string;
  report(diagnostic: { node: ImportNode; message: string }): void;
}

/** `file` and `target` are relative to `root`, unless `target` is a package specifier. */
interface Import {
  root: string;
  file: string;
  target: string;
  isTypeOnly: boolean;
}

/** Creates a rule that reports each import or re-export for which `findViolation` returns a message. */
function createImportRule(findViolation: (edge: Import) => string | undefined): object {
  return {
    create(context: RuleContext) {
      const root = context.cwd;
      const file = relative(root, context.filename);
      function visitImport(node: ImportNode): void {
        const specifier = node.source?.value;
        if (typeof specifier !== "string") return;
        const isTypeOnly = node.type === "TSImportType" || (node.importKind ?? node.exportKind) === "type";
        const message = findViolation({ root, file, target: resolveSpecifier(root, file, specifier), isTypeOnly });
        if (message) context.report({ node, message });
      }
      return {
        ImportDeclaration: visitImport,
        ImportExpression: visitImport,
        ExportAllDeclaration: visitImport,
        ExportNamedDeclaration: visitImport,
        TSImportType: visitImport,
      };
    },
  };
}

function resolveSpecifier(root: string, file: string, specifier: string): string {
  return specifier.startsWith(".") ? relative(root, resolve(root, dirname(file), specifier)) : specifier;
}

function matchesAnyGlob(path: string, globs: string[] = []): boolean {
  return globs.some((glob) => matchesGlob(path, glob));
}

function findLayerViolation({ file, target, isTypeOnly }: Import): string | undefined {
  const layer = LAYERS.find(({ files }) => matchesAnyGlob(file, files));
  if (matchesAnyGlob(target, layer?.imports)) return undefined;
  if (!matchesAnyGlob(target, layer?.types)) return `${file} must not import ${target}; see scripts/lintPlugin.ts`;
  return isTypeOnly ? undefined : `${file} must import ${target} with "import type"`;
}

/** As `import/no-cycle` with type imports, but skips _generated/, whose api.ts imports the type of every root module. */
function findCycle({ root, file, target }: Import): string | undefined {
  // A breadth-first search: iterating a Map also visits the entries that are added meanwhile.
  const importChains = new Map([[target, [file, target]]]);
  for (const [path, chain] of importChains) {
    if (path === file) return `Import cycle: ${chain.join(" -> ")}`;
    if (!path.endsWith(".ts") || path.startsWith("_generated") || !existsSync(resolve(root, path))) continue;
    for (const [, specifier] of readFileSync(resolve(root, path), "utf8").matchAll(/(?:from |import[ (])"(\..+?)"/g)) {
      const dependency = resolveSpecifier(root, path, specifier!);
      if (!importChains.has(dependency)) importChains.set(dependency, [...chain, dependency]);
    }
  }
  return undefined;
}

export default {
  meta: { name: "layers" },
  rules: { "allowed-imports": createImportRule(findLayerViolation), "no-cycle": createImportRule(findCycle) },
};
