/** One output file of the Convex CLI's bundler. */
export interface BundledModule {
  path: string;
  source: string;
  sourceMap: string;
}

export interface PushedComponent {
  definitionPath: string;
  definition: BundledModule;
  schema: BundledModule | null;
  functions: BundledModule[];
}

/** The fields of the Convex CLI's push request that this repository reads. */
export interface Push {
  appDefinition: { definition: BundledModule; changedModules: BundledModule[] };
  componentDefinitions: PushedComponent[];
}
