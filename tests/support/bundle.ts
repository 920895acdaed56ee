import { build } from "esbuild";

/**
 * Bundles and minifies the module `source`, except for the packages in `external`. Returns the size, the files that an
 * import without a bundler would load, and the files that remain after tree shaking.
 */
export async function bundleSource(source: string, external: string[] = []) {
  const { metafile } = await build({
    stdin: { contents: source, resolveDir: "." },
    external: [...external, "node:*"],
    bundle: true,
    minify: true,
    format: "esm",
    metafile: true,
    write: false,
  });
  const { bytes, inputs } = Object.values(metafile.outputs)[0]!;
  return { byteCount: bytes, loadedFiles: Object.keys(metafile.inputs), bundledFiles: Object.keys(inputs) };
}

/** Returns the minified size of `src/<entry>.ts` without React and Convex, which an app already includes. */
export async function measureBrowserEntry(entry: string) {
  return (await bundleSource(`export * from "./src/${entry}.ts";`, ["react", "convex"])).byteCount;
}
