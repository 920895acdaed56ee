// A limiter's declared limits and plans, and the arguments of component functions that are built from them.
import { createFunctionHandle } from "convex/server";
import { convexToJson, type Value } from "convex/values";
import type { ComponentApi } from "../../_generated/component.ts";
import { createConfigError, createValueError, withFieldPath } from "../core/errors.ts";
import { LIMIT_FIELDS, parseLimit, type ParsedLimit } from "../core/limit.ts";
import {
  isMetered,
  MAX_PLANS,
  METERING_FIELDS,
  validateMeteringOptions,
  validatePlanLimit,
  type MeteringOptions,
} from "../core/metering.ts";
import { encodeKind } from "../core/policy.ts";
import { CONTEXT_FIELDS, validateContext, validateRules } from "../core/rules/validate.ts";
import { parseTenantMultipliers } from "../core/tenant.ts";
import {
  isRecord,
  validateArray,
  validateBoolean,
  validateCost,
  validateEnum,
  validateKey,
  validateKnownFields,
  validateLimit,
  validateName,
  validateTenantId,
} from "../core/validation.ts";
import { withConvexErrors } from "../protocol/convexErrors.ts";
import type { DeclaredLimits, LimitArgs } from "../protocol/validators.ts";
import type { CheckArgs, LimitConfig, LimiterOptions } from "./types.ts";

const CONFIG_FIELDS = [...LIMIT_FIELDS.filter((field) => field !== "name"), ...METERING_FIELDS, "rules"];

const COUNTER_FIELDS = ["key", "tenantId", "context", "limit", "window", "name"];
const CHECK_FIELDS = [...COUNTER_FIELDS, "cost", "hold", "maxWait"];
export const RECORD_USAGE_FIELDS = [...COUNTER_FIELDS, "cost", "idempotencyKey"];
export const GRANT_FIELDS = [...COUNTER_FIELDS, "amount", "idempotencyKey"];

type MeteringArgs = Pick<LimitArgs, keyof MeteringOptions<string>>;

/** The key under which a limiter keeps its declarations, for `registerRoutes`. */
export const declarationsKey = /* @__PURE__ */ Symbol("declarations");

export class Declarations {
  readonly component: ComponentApi;
  readonly #limits: Record<string, LimitConfig>;
  readonly #plans: NonNullable<LimiterOptions["plans"]>;
  readonly #multipliers: Map<string, number>;

  /** Validates everything, so that a mistake fails the deploy instead of the first request. */
  constructor(component: ComponentApi, limits: Record<string, LimitConfig>, options: LimiterOptions) {
    if (!component) throw createValueError("component", "must be components.rateLimiter", component);
    validateKnownFields("options", options, ["plans", "tenantMultipliers"]);
    const { plans = {}, tenantMultipliers = {} } = options;
    if (!isRecord(limits)) throw createValueError("limits", "must be an object with a limit for each name", limits);
    validateArray("plans", Object.keys(plans), 0, MAX_PLANS);
    const names = Object.keys(limits);
    for (const [plan, planLimits] of Object.entries(plans)) {
      validateKnownFields(`plans[${JSON.stringify(validateName("a plan's name", plan))}]`, planLimits, names);
    }
    for (const [name, config] of Object.entries(limits)) {
      const path = `limits[${JSON.stringify(name)}]`;
      validateKnownFields(path, config, CONFIG_FIELDS);
      const base = withFieldPath(path, () => parseLimitConfig(name, config));
      for (const [plan, planLimits] of Object.entries(plans)) {
        const planLimit = getOwn(planLimits, name);
        if (planLimit !== undefined) validatePlanLimit(`plans[${JSON.stringify(plan)}].${name}`, planLimit, base);
      }
    }
    this.component = component;
    this.#limits = limits;
    this.#plans = plans;
    this.#multipliers = parseTenantMultipliers(tenantMultipliers);
  }

  getConfig(name: string): LimitConfig {
    const config = getOwn(this.#limits, name);
    if (!config) withConvexErrors(() => validateEnum("name", name, Object.keys(this.#limits)));
    return config!;
  }

  validatePlan(plan: string): void {
    const names = Object.keys(this.#plans);
    if (names.length === 0) throw createValueError("plan", "must be declared in the limiter's plans option", plan);
    validateEnum("plan", plan, names);
  }

  /** Returns the arguments for a request that consumes nothing, and so records no usage. */
  buildReadArgs<Args extends CheckArgs>(name: string, args: Args, fields = CHECK_FIELDS): LimitArgs & Args {
    const { history: _history, thresholds: _thresholds, onThreshold: _onThreshold, ...config } = this.getConfig(name);
    const { tenantId, limit: callLimit, window = config.window, maxWait = config.maxWait } = args ?? {};
    const options = { ...config, name, window, maxWait: maxWait === 0 ? undefined : maxWait };
    withConvexErrors(() => {
      validateRequestArgs(args, fields);
      if (callLimit !== undefined) validateLimit("limit", callLimit);
      if (window !== config.window || options.maxWait !== config.maxWait) parseLimit(options);
    });
    return { ...args, ...options, callLimit, ...(tenantId && this.buildTenantArgs(name, tenantId)) } as LimitArgs &
      Args;
  }

  buildTenantArgs(name: string, tenantId: string): Pick<LimitArgs, "plans" | "multiplier"> {
    return { plans: this.#getPlans(name), multiplier: this.#multipliers.get(tenantId) };
  }

  async buildArgs<Args extends CheckArgs>(name: string, args: Args, fields?: string[]): Promise<LimitArgs & Args> {
    const readArgs = this.buildReadArgs(name, args, fields);
    return isMetered(this.getConfig(name)) ? { ...(await this.buildMeteringArgs(name)), ...readArgs } : readArgs;
  }

  /** Returns the options that a fleet server cannot supply. `name` need not be declared. */
  async buildMeteringArgs(name: string): Promise<MeteringArgs> {
    const { credits, history, thresholds, onThreshold } = getOwn(this.#limits, name) ?? {};
    try {
      const handle = onThreshold && (await createFunctionHandle(onThreshold));
      return { credits, history, thresholds: thresholds as number[] | undefined, onThreshold: handle };
    } catch (error) {
      console.error(`onThreshold of the limit ${JSON.stringify(name)} does not exist, so it gets no alerts`, error);
      return { credits, history, thresholds: undefined, onThreshold: undefined };
    }
  }

  /** Returns the limits whose holds and meters are resolved again later. */
  getDeclaredLimits(): DeclaredLimits {
    return Object.entries(this.#limits)
      .filter(([, config]) => config.credits || isMetered(config))
      .map(([name, { limit }]) => ({ name, limit, plans: this.#getPlans(name) }));
  }

  /** Returns the algorithm-and-window id of `name`, if a plan or a metering option relies on it. */
  getDeclaredKind(name: string): string | undefined {
    const config = getOwn(this.#limits, name);
    const hasPlan = Object.values(this.#plans).some((planLimits) => getOwn(planLimits, name));
    return config && (hasPlan || config.credits || isMetered(config)) ? encodeKind(parseLimit(config)) : undefined;
  }

  /** Returns every declared plan, with what it sets for the limit `name`. */
  #getPlans(name: string): NonNullable<LimitArgs["plans"]> {
    return Object.entries(this.#plans).map(([plan, planLimits]) => ({ name: plan, ...getOwn(planLimits, name) }));
  }
}

function getOwn<T>(record: Partial<Record<string, T>>, name: string): T | undefined {
  return Object.hasOwn(record, name) ? record[name] : undefined;
}

function parseLimitConfig(name: string, config: LimitConfig): ParsedLimit {
  const base = parseLimit({ ...config, name });
  validateMeteringOptions(config, base);
  if (config.rules !== undefined) validateRules(config.rules, base);
  if (typeof config.onThreshold === "function") {
    throw createConfigError(
      "onThreshold",
      "must be a function reference such as internal.billing.notifyUsage, not a callback",
    );
  }
  return base;
}

/** Rejects what Convex's own validation would, because its errors have no code and quote the key. */
function validateRequestArgs(args: CheckArgs | undefined, fields: readonly string[]): void {
  validateKey(args?.key);
  validateKnownFields("the request", args, fields);
  const { tenantId, cost, hold, context } = args!;
  validateTenantId(tenantId);
  validateCost(cost);
  validateBoolean("hold", hold);
  if (context === undefined) return;
  validateKnownFields("context", context, CONTEXT_FIELDS);
  validateContext(context);
  try {
    convexToJson(context as Value);
  } catch {
    throw createConfigError(
      "context",
      "must contain only Convex values: no Date, Map or class, and only ASCII field names",
    );
  }
}
