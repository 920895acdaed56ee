import type { TestConvexRoot } from "convex-test";
import type { GenericDataModel } from "convex/server";
import type { ComponentApi } from "../_generated/component.ts";
import schema from "../schema.ts";

// Listed explicitly, because `import.meta.glob` would tie this to Vite. convex-test finds the root by `_generated`.
const modules: Record<string, () => Promise<unknown>> = {
  "./_generated/api.js": () => import("../_generated/api.ts"),
  "./admin.js": () => import("../admin.ts"),
  "./attempts.js": () => import("../attempts.ts"),
  "./fleet.js": () => import("../fleet.ts"),
  "./history.js": () => import("../history.ts"),
  "./live.js": () => import("../live.ts"),
  "./metering.js": () => import("../metering.ts"),
  "./patterns.js": () => import("../patterns.ts"),
  "./purge.js": () => import("../purge.ts"),
  "./rateLimits.js": () => import("../rateLimits.ts"),
  "./shards.js": () => import("../shards.ts"),
};

/**
 * Adds the component to a convex-test instance.
 *
 * @param t The instance.
 * @param name The name that the app's `convex.config.ts` gives the component.
 * @returns A reference to the component.
 */
export function register(
  t: Pick<TestConvexRoot<GenericDataModel>, "registerComponent">,
  name = "rateLimiter",
): ComponentApi {
  return t.registerComponent<ComponentApi>(name, schema, modules);
}

export default { register, schema, modules };
