import { parseLimit } from "../../src/core/limit.ts";
import { createPolicy } from "../../src/core/policy.ts";

/** Returns the policy of a limit that has no rule and no tenant. */
export const parsePolicy = (options) => createPolicy(parseLimit(options));
