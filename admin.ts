// Administration at run time. A component cannot identify its caller, so the app must authorize each call.
import { v, type Infer } from "convex/values";
import { internal } from "./_generated/api.ts";
import { internalMutation, type MutationCtx } from "./_generated/server.ts";
import { mutation, query } from "./src/component/builders.ts";
import { eraseBatch, vErasure, type Erasure } from "./src/component/cleanup.ts";
import { listCounters, vCounterPage } from "./src/component/list.ts";
import { vPosition } from "./src/component/pagination.ts";
import { findBlock, findRules, findTenant } from "./src/component/settings.ts";
import { vCounterKey, vRule, vTenantSettings } from "./src/component/storedValidators.ts";
import { alignBillingPeriods, saveTenant } from "./src/component/tenants.ts";
import { parseDuration } from "./src/core/duration.ts";
import { createConfigError } from "./src/core/errors.ts";
import { compilePatterns } from "./src/core/rules/patterns.ts";
import { collectPatterns } from "./src/core/rules/rule.ts";
import { validateRules } from "./src/core/rules/validate.ts";
import { getTenantSettings, hasTenantSettings, updateTenant } from "./src/core/tenant.ts";
import { MAX_KEY_BYTES, validateName, validateString, validateTenantId } from "./src/core/validation.ts";
import { vDuration, vRequestTime, vUnvalidatedRules } from "./src/protocol/validators.ts";
import { validateCounterKey } from "./utils.ts";

/** Changes the given settings of a tenant. Null clears one, and `expiresAt` makes the change temporary. */
export const setTenant = mutation({
  args: {
    tenantId: v.string(),
    plan: v.optional(v.nullable(v.string())),
    billingAnchor: v.optional(v.nullable(v.number())),
    multiplier: v.optional(v.nullable(v.number())),
    limits: v.optional(v.nullable(v.array(v.object({ name: v.string(), limit: v.nullable(v.number()) })))),
    expiresAt: v.optional(v.number()),
  },
  returns: v.null(),
  handler: async (ctx, { tenantId, ...update }): Promise<null> => {
    const now = Date.now();
    const tenant = await findTenant(ctx.db, validateName("tenantId", tenantId));
    await saveTenant(ctx, tenantId, tenant, updateTenant(tenant, update, now), now);
    return null;
  },
});

/** Returns the settings of a tenant that are in effect, or null if there are none. */
export const getTenant = query({
  args: { tenantId: v.string(), ...vRequestTime() },
  returns: v.nullable(vTenantSettings),
  handler: async (ctx, { tenantId }): Promise<Infer<typeof vTenantSettings> | null> => {
    const tenant = await findTenant(ctx.db, validateName("tenantId", tenantId));
    return hasTenantSettings(tenant, Date.now()) ? { tenantId, ...getTenantSettings(tenant, Date.now()) } : null;
  },
});

/** Removes all settings of a tenant, and keeps its usage. */
export const removeTenant = mutation({
  args: { tenantId: v.string() },
  returns: v.null(),
  handler: async (ctx, { tenantId }): Promise<null> => {
    await saveTenant(ctx, tenantId, await findTenant(ctx.db, validateName("tenantId", tenantId)), null, Date.now());
    return null;
  },
});

export const alignPeriods = internalMutation({
  args: { tenantId: v.string(), changedAt: v.number(), start: vPosition },
  returns: v.null(),
  handler: alignBillingPeriods,
});

/** Replaces the stored rules of the limit `name`. An empty array removes them. */
export const setRules = mutation({
  args: { name: v.string(), rules: vUnvalidatedRules() },
  returns: v.null(),
  handler: async (ctx, { name, rules }) => {
    validateRules(rules);
    compilePatterns(collectPatterns(rules));
    const existingDocument = await findRules(ctx.db, validateName("name", name));
    if (existingDocument) await ctx.db.delete("rules", existingDocument._id);
    if (rules.length > 0) await ctx.db.insert("rules", { name, rules });
    return null;
  },
});

/** Returns the stored rules of the limit `name`. */
export const getRules = query({
  args: { name: v.string() },
  returns: v.array(vRule),
  handler: async (ctx, { name }) => (await findRules(ctx.db, validateName("name", name)))?.rules ?? [],
});

const vBlockedKey = vCounterKey.extend({ name: v.string() });

async function deleteBlock(ctx: MutationCtx, args: Infer<typeof vBlockedKey>): Promise<null> {
  const document = await findBlock(ctx.db, validateCounterKey(args), validateName("name", args.name));
  if (document) await ctx.db.delete("blocks", document._id);
  return null;
}

/** Refuses a key under the limit `name` for `duration`, whatever rule matches. Replaces any earlier block. */
export const block = mutation({
  args: vBlockedKey.extend({ duration: vDuration() }),
  returns: v.null(),
  handler: async (ctx, { duration, ...args }) => {
    const expiresAt = Date.now() + parseDuration("duration", duration);
    await deleteBlock(ctx, args);
    await ctx.db.insert("blocks", { ...args, expiresAt });
    return null;
  },
});

/** Ends the block of a key under the limit `name`. */
export const unblock = mutation({ args: vBlockedKey, returns: v.null(), handler: deleteBlock });

/** Returns a page of a tenant's counters in key order; without `tenantId`, of the counters that have no tenant. */
export const list = query({
  args: {
    tenantId: v.optional(v.string()),
    keyPrefix: v.optional(v.string()),
    cursor: v.optional(v.nullable(v.string())),
    ...vRequestTime(),
  },
  returns: vCounterPage,
  handler: (ctx, { tenantId, keyPrefix = "", cursor }) => {
    if (keyPrefix) validateString("keyPrefix", keyPrefix, MAX_KEY_BYTES);
    return listCounters(ctx.db, validateTenantId(tenantId), keyPrefix, cursor, Date.now());
  },
});

const vEraseProgress = v.object({ done: v.boolean() });

async function runEraseBatch(ctx: MutationCtx, erasure: Erasure): Promise<Infer<typeof vEraseProgress>> {
  const remainingErasure = await eraseBatch(ctx, erasure);
  if (remainingErasure) await ctx.scheduler.runAfter(0, internal.admin.eraseRest, remainingErasure);
  return { done: !remainingErasure };
}

/** Deletes all data of a tenant, or of one key. If the result is not `done`, scheduled functions delete the rest. */
export const erase = mutation({
  args: vErasure.omit("cursor"),
  returns: vEraseProgress,
  handler: async (ctx, { tenantId, key }) => {
    if (key !== undefined) return runEraseBatch(ctx, validateCounterKey({ tenantId, key }));
    if (tenantId === undefined) throw createConfigError("erase", "requires a tenantId, a key, or both");
    const tenant = await findTenant(ctx.db, validateName("tenantId", tenantId));
    if (tenant) await ctx.db.delete("tenants", tenant._id);
    return runEraseBatch(ctx, { tenantId });
  },
});

export const eraseRest = internalMutation({ args: vErasure, returns: vEraseProgress, handler: runEraseBatch });
