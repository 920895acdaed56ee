// Stages 1 and 2 in Convex: parses requests, and resolves their tenants and rules into the policies that apply.
import type { QueryCtx } from "./_generated/server.ts";
import type { Head } from "./src/component/counters.ts";
import type { ResolvedRequest, StoredLimit, StoredLimitResolver } from "./src/component/request.ts";
import { selectRulesForAll } from "./src/component/ruleSelection.ts";
import { findRules, readSettings, type StoredSettings } from "./src/component/settings.ts";
import type { CounterKey } from "./src/core/counter.ts";
import { RateLimiterError } from "./src/core/errors.ts";
import { parseLimit, type ParsedLimit } from "./src/core/limit.ts";
import { isMetered, MAX_PLANS, validateMeteringOptions, validatePlanLimit } from "./src/core/metering.ts";
import { encodeKind } from "./src/core/policy.ts";
import {
  applyBlock,
  isStricterRule,
  listCountedPolicies,
  resolvePolicies,
  type Policies,
  type TenantOverride,
} from "./src/core/resolve.ts";
import type { MatchedRules } from "./src/core/rules/match.ts";
import type { Rule } from "./src/core/rules/rule.ts";
import { validateContext, validateRules } from "./src/core/rules/validate.ts";
import {
  getSuspensionExpiry,
  getTenantExpiryTimes,
  getTenantSettings,
  omitOtherLimits,
  validateMultiplier,
} from "./src/core/tenant.ts";
import {
  validateArray,
  validateCost,
  validateKey,
  validateLimit,
  validateName,
  validateTenantId,
} from "./src/core/validation.ts";
import { MAX_BATCH_SIZE, type DeclaredLimits, type LimitArgs, type Preview } from "./src/protocol/validators.ts";

type ResolverCtx = Pick<QueryCtx, "db" | "runQuery">;

export type ParsedRequest = { args: LimitArgs; counterKey: CounterKey; base: ParsedLimit; cost: number };

/** The limit of a request after the tenant's plan, and the tenant's other settings, from `from` on. */
type TenantPhase = {
  from: number;
  base: ParsedLimit;
  override: TenantOverride;
  plan?: string;
  baseSource: "default" | "plan" | "call";
};

/** Stage 1. Throws on invalid input, before anything is read. */
export function parseRequest(args: LimitArgs): ParsedRequest {
  const counterKey = validateCounterKey(args);
  const base = parseLimit(args);
  validateMeteringOptions(args, base);
  validateArray("plans", args.plans ?? [], 0, MAX_PLANS).forEach(({ name, ...planLimit }, index) => {
    validateName(`plans[${index}].name`, name);
    validatePlanLimit(`plans[${index}]`, planLimit, base);
  });
  if (args.callLimit !== undefined) validateLimit("callLimit", args.callLimit);
  if (args.multiplier !== undefined) validateMultiplier("multiplier", args.multiplier);
  if (args.context) validateContext(args.context);
  if (args.rules !== undefined) validateRules(args.rules, base);
  return { args, counterKey, base, cost: validateCost(args.cost) };
}

export function validateCounterKey({ tenantId, key }: CounterKey): CounterKey {
  return { key: validateKey(key), tenantId: validateTenantId(tenantId) };
}

/** Stages 1 and 2 for requests that fail together. */
export async function resolveBatch(
  ctx: ResolverCtx,
  batch: readonly LimitArgs[],
  now: number,
): Promise<ResolvedRequest[]> {
  const requests = await resolveRequests(ctx, validateArray("limits", batch, 0, MAX_BATCH_SIZE).map(parseRequest), now);
  return requests.map((request) => {
    if (request instanceof RateLimiterError) throw request;
    return request;
  });
}

export async function resolveRequest(ctx: ResolverCtx, args: LimitArgs, now: number): Promise<ResolvedRequest> {
  return (await resolveBatch(ctx, [args], now))[0]!;
}

/** Stage 2. A request whose rules cannot be evaluated gets an error in place of its result. */
export async function resolveRequests(
  ctx: ResolverCtx,
  requests: readonly ParsedRequest[],
  now: number,
): Promise<(ResolvedRequest | RateLimiterError)[]> {
  const allSettings = await readSettings(
    ctx.db,
    requests.map(({ args }) => args),
  );
  const allPhases = requests.map((request, index) => getTenantPhases(request, allSettings[index]!, now));
  const selections = requests.flatMap(({ args, counterKey }, index) =>
    allPhases[index]!.map(({ base, override }) => ({
      storedRules: allSettings[index]!.rules,
      declaredRules: args.rules ?? [],
      context: { ...args.context, ...counterKey },
      isStricterRule: (rule: Rule) => isStricterRule(base, rule, override),
    })),
  );
  const pendingMatches = await selectRulesForAll(ctx, selections);
  return Promise.all(
    requests.map(async (request, index) => {
      const phases = allPhases[index]!;
      const matches = pendingMatches.splice(0, phases.length);
      const error = matches.find((match) => match instanceof RateLimiterError);
      return error ?? createResolvedRequest(request, allSettings[index]!, phases, matches as MatchedRules[]);
    }),
  );
}

/** Returns stage 2 for stored limits: the rule that once matched stays, and the tenant's settings are those of `now`. */
export function createStoredLimitResolver(
  { db }: ResolverCtx,
  now: number,
  declarations?: DeclaredLimits,
): StoredLimitResolver {
  const reads = new Map<string, Promise<unknown>>();
  return async ({ tenantId, key, storedLimit }) => {
    const declaration = declarations?.find(({ name }) => name === storedLimit.options.name);
    const request = parseRequest({ ...storedLimit.options, ...declaration, tenantId, key });
    const settings = (await readSettings(db, [request.args], { skipRules: true, reads }))[0]!;
    const phases = getTenantPhases(request, settings, now);
    const matches = phases.map(() => ({ enforced: storedLimit.rule }));
    return createResolvedRequest(request, settings, phases, matches, storedLimit.ruleId);
  };
}

/** Returns a phase from `now`, and one from each later expiry of a block or a tenant setting. */
function getTenantPhases({ args, base }: ParsedRequest, settings: StoredSettings, now: number): TenantPhase[] {
  const { block } = settings;
  const tenant = omitOtherLimits(settings.tenant, base.name);
  const expiryTimes = [...getTenantExpiryTimes(tenant, now), block?.expiresAt ?? now];
  const startTimes = [...new Set([now, ...expiryTimes])].filter((time) => time >= now).toSorted((a, b) => a - b);
  return startTimes.map((from) => {
    const { plan, billingAnchor, multiplier = args.multiplier, limits } = getTenantSettings(tenant, from);
    const planLimit = args.plans?.find(({ name }) => name === plan);
    if (plan !== undefined && args.plans && !planLimit && from === now) {
      console.warn(
        `A tenant has the plan ${JSON.stringify(plan)}, which is not declared, so the limit ${JSON.stringify(base.name)} applies as declared. Add the plan to the limiter's plans, or for fleet servers pass the limiter to registerRoutes.`,
      );
    }
    const { limit = base.limit, capacity = base.capacity } = planLimit ?? {};
    const suspendedUntil = multiplier === 0 ? getSuspensionExpiry(tenant, from, args.multiplier) : undefined;
    const override = {
      // Usage that is recorded during a suspension counts against the limit that will apply after it.
      multiplier:
        multiplier || (suspendedUntil && getTenantSettings(tenant, suspendedUntil).multiplier) || args.multiplier,
      billingAnchor,
      limit: limits?.find(({ name }) => name === base.name)?.limit,
      suspendedUntil,
    };
    const baseSource = args.callLimit ? "call" : (planLimit?.limit ?? planLimit?.capacity) ? "plan" : "default";
    return { from, base: { ...base, limit: args.callLimit ?? limit, capacity }, override, plan, baseSource };
  });
}

/** `matches` has the matched rules of each of the `phases`. `ruleId` replaces the id of the enforced rule. */
async function createResolvedRequest(
  { args, counterKey, cost }: ParsedRequest,
  { rules: storedRules, block }: StoredSettings,
  phases: readonly TenantPhase[],
  matches: readonly MatchedRules[],
  ruleId?: string,
): Promise<ResolvedRequest> {
  const rules = [...storedRules, ...(args.rules ?? [])];
  const isBlocked = ({ from }: TenantPhase): boolean => block !== null && from < block.expiresAt;
  const policiesByPhase = await Promise.all(
    phases.map(async (phase, index): Promise<Policies> => {
      const { enforced, shadow } = resolvePolicies(phase.base, rules, matches[index]!, phase.override);
      enforced.rule = ruleId ?? (await hashRuleId(enforced.rule));
      if (shadow) shadow.rule = await hashRuleId(shadow.rule);
      return isBlocked(phase) ? { enforced: applyBlock(enforced, block!.expiresAt) } : { enforced, shadow };
    }),
  );
  const [phase, rule, { enforced, shadow }] = [phases[0]!, matches[0]!.enforced, policiesByPhase[0]!];
  const needsStoredLimit = args.credits || isMetered(args) || enforced.calendar?.isTenantAnchored;
  return {
    counterKey,
    cost,
    hold: args.hold ?? false,
    enforced,
    shadow,
    hasCredits: args.credits ?? false,
    storedLimit: needsStoredLimit ? toStoredLimit(args, rule, enforced.rule) : undefined,
    laterPolicies: phases.map(({ from }, index) => ({ from, policy: policiesByPhase[index]!.enforced })).slice(1),
    origin: { source: isBlocked(phase) ? "block" : getSource(phase, rule), plan: phase.plan, ruleId: rule?.id },
  };
}

/** Returns the setting of highest precedence that affects the limit. */
function getSource({ override, baseSource }: TenantPhase, rule: Rule | undefined): Preview["source"] {
  if (override.suspendedUntil !== undefined) return "suspension";
  if (rule?.block || rule?.bypass || rule?.limit !== undefined) return "rule";
  if (override.limit !== undefined || (override.multiplier ?? 1) !== 1) return "tenant";
  return rule && baseSource === "default" ? "rule" : baseSource;
}

function toStoredLimit(args: LimitArgs, rule: Rule | undefined, ruleId: string | undefined): StoredLimit {
  const {
    key: _key,
    tenantId: _tenantId,
    cost: _cost,
    hold: _hold,
    rules: _rules,
    context: _context,
    ...options
  } = args;
  const { limit, window, algorithm, capacity } = rule ?? {};
  return { options, rule: rule && { limit, window, algorithm, capacity }, ruleId };
}

/** Conditions can be long and can identify people, so a rule without an `id` is stored under their digest. */
async function hashRuleId(ruleId: string | undefined): Promise<string | undefined> {
  if (ruleId === undefined || /^~?#/.test(ruleId)) return ruleId;
  const digest = await crypto.subtle.digest("SHA-256", new TextEncoder().encode(ruleId));
  return btoa(String.fromCharCode(...new Uint8Array(digest, 0, 18)));
}

/** Returns a test for the head documents that a key can have under the limit of `request` and its rules. */
export async function createCounterFilter(
  { db }: ResolverCtx,
  { args, base }: ParsedRequest,
): Promise<(head: Head) => boolean> {
  const storedRules = base.name === undefined ? [] : ((await findRules(db, base.name))?.rules ?? []);
  const policies = listCountedPolicies(base, [...storedRules, ...(args.rules ?? [])]);
  const ids = new Set(
    await Promise.all(policies.map(async (policy) => `${encodeKind(policy)} ${await hashRuleId(policy.rule)}`)),
  );
  return ({ kind, rule }) => ids.has(`${kind} ${rule}`);
}
