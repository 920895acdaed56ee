// Validators of stored documents, which the module of the check functions must not load.
import { v } from "convex/values";
import { vAlgorithm, vEvery, vLimitOptions, vShards, vWindow } from "../protocol/validators.ts";

/** A policy as holds store it: see `toStoredPolicy`. */
export const vStoredPolicy = v.object({
  name: v.optional(v.string()),
  rule: v.optional(v.string()),
  algorithm: vAlgorithm(),
  limit: v.number(),
  capacity: v.number(),
  window: v.number(),
  calendar: v.optional(
    v.object({ every: vEvery(), timeZone: v.string(), phase: v.number(), isTenantAnchored: v.optional(v.boolean()) }),
  ),
  stepped: v.boolean(),
  maxWait: v.optional(v.number()),
  lockout: v.optional(v.array(v.number())),
  shards: vShards(),
  shadow: v.boolean(),
  // Written by format 1 only, always with their default values.
  refillFrom: v.optional(v.number()),
  bypass: v.optional(v.boolean()),
  blockedUntil: v.optional(v.number()),
});

export const vTenantSettings = v.object({
  tenantId: v.string(),
  plan: v.optional(v.string()),
  billingAnchor: v.optional(v.number()),
  multiplier: v.optional(v.number()),
  limits: v.optional(v.array(v.object({ name: v.string(), limit: v.number() }))),
  expiresAt: v.optional(v.number()),
});

export const vSettingEntry = v.object({
  field: v.union(v.literal("plan"), v.literal("billingAnchor"), v.literal("multiplier"), v.literal("limits")),
  name: v.optional(v.string()),
  value: v.union(v.string(), v.number(), v.null()),
  expiresAt: v.optional(v.number()),
});

const vScalar = v.union(v.string(), v.number(), v.boolean());

const vCondition = v.object({
  field: v.string(),
  operator: v.union(v.literal("eq"), v.literal("neq"), v.literal("in"), v.literal("nin"), v.literal("matches")),
  value: v.union(vScalar, v.array(vScalar)),
});

export const vRule = v.object({
  id: v.optional(v.string()),
  description: v.optional(v.string()),
  priority: v.optional(v.number()),
  conditions: v.optional(v.array(vCondition)),
  limit: v.optional(v.number()),
  window: v.optional(vWindow()),
  algorithm: v.optional(vAlgorithm()),
  capacity: v.optional(v.number()),
  bypass: v.optional(v.boolean()),
  block: v.optional(v.boolean()),
  shadow: v.optional(v.boolean()),
});

/** Enough of a request's limit to resolve it again under later tenant settings. It has no context and no conditions. */
export const vStoredLimit = v.object({
  options: vLimitOptions(),
  rule: v.optional(vRule),
  ruleId: v.optional(v.string()),
});

export const vCounterKey = v.object({ tenantId: v.optional(v.string()), key: v.string() });
