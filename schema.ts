import { defineSchema, defineTable } from "convex/server";
import { v } from "convex/values";
import { counters, shards, vDocumentCharge } from "./src/component/counterTables.ts";
import {
  vCounterKey,
  vRule,
  vSettingEntry,
  vStoredLimit,
  vStoredPolicy,
  vTenantSettings,
} from "./src/component/storedValidators.ts";

// Each index adds to the cost of every write. So a table that requests write has one, and the purge scans by creation
// time.
export default defineSchema({
  counters,
  shards,

  // Inserted by a check with `hold`. Read and deleted by `settle`, or after its expiry by the purge.
  holds: defineTable({
    ...vCounterKey.fields,
    cost: v.number(),
    expiresAt: v.number(),
    // One for each counter: that of the enforced policy, the credit balance, and that of a shadow rule.
    charges: v.array(
      v.object({ policy: vStoredPolicy, head: v.optional(v.id("counters")), portions: v.array(vDocumentCharge) }),
    ),
    // Present if settling depends on the tenant's current settings. The first charge is then the enforced one.
    storedLimit: v.optional(vStoredLimit),
    // With `storedLimit`: the fixed window that was charged.
    windowId: v.optional(v.number()),
  }).index("by_key", ["tenantId", "key"]),

  // Checks read the next three tables and only `admin` writes them, so they never make two checks conflict.
  tenants: defineTable({
    ...vTenantSettings.fields,
    temporary: v.optional(v.array(vSettingEntry)),
    // The expiry of a temporary multiplier of 0, unless the permanent one is also 0.
    suspendedUntil: v.optional(v.number()),
  })
    .index("by_tenant", ["tenantId"])
    .index("by_suspension", ["suspendedUntil", "multiplier"]),

  rules: defineTable({ name: v.string(), rules: v.array(vRule) }).index("by_name", ["name"]),

  blocks: defineTable({ ...vCounterKey.fields, name: v.string(), expiresAt: v.number() })
    .index("by_key", ["tenantId", "key", "name"])
    .index("by_expiry", ["expiresAt"]),

  // The latest window in which a key consumed credits. Read by requests that consume them, and by `settle`.
  overages: defineTable({
    ...vCounterKey.fields,
    name: v.optional(v.string()),
    counterId: v.id("counters"),
    windowId: v.number(),
    // The credits consumed before this window, and those that refunds of its quota have returned.
    usedBefore: v.number(),
    returned: v.number(),
  }).index("by_key", ["tenantId", "key", "name"]),

  // Read and inserted by `recordUsage` and `grantCredits`.
  idempotencyKeys: defineTable({
    ...vCounterKey.fields,
    name: v.optional(v.string()),
    id: v.string(),
    expiresAt: v.number(),
  }).index("by_key", ["tenantId", "key", "name", "id"]),

  // Settled usage of a metered limit. Inserted by requests, and read and deleted by the aggregator.
  usageEvents: defineTable({
    ...vCounterKey.fields,
    storedLimit: vStoredLimit,
    counterId: v.id("counters"),
    at: v.number(),
    amount: v.number(),
    // The limit that applied, and the counter's reset time.
    limit: v.number(),
    resetAt: v.number(),
    // The fixed window whose thresholds the amount counts towards.
    windowId: v.optional(v.number()),
    mayBeThrottled: v.optional(v.boolean()),
  }).index("by_key", ["tenantId", "key"]),

  // Has one document while the aggregator runs. Requests read it, and the aggregator writes it when it starts or stops.
  aggregators: defineTable({}),

  // One for each metered counter. Written by the aggregator, and read by it and by `listThrottled`.
  meters: defineTable({
    ...vCounterKey.fields,
    counterId: v.id("counters"),
    storedLimit: vStoredLimit,
    windows: v.array(
      v.object({
        id: v.number(),
        resetAt: v.number(),
        used: v.number(),
        // Each threshold that was reported, and the limit at that time.
        alerts: v.array(v.object({ threshold: v.number(), limit: v.number() })),
      }),
    ),
    // The key may be throttled until this time. `listThrottled` verifies it against the counter.
    throttledUntil: v.optional(v.number()),
  })
    .index("by_key", ["tenantId", "key", "counterId"])
    .index("by_throttle", ["throttledUntil"])
    .index("by_tenant_throttle", ["tenantId", "throttledUntil"]),

  // One for each key, limit name and UTC day. Written by the aggregator, and read by `getUsageHistory`.
  usageHistory: defineTable({
    ...vCounterKey.fields,
    name: v.string(),
    dayStart: v.number(),
    // The usage in each quarter of an hour from `dayStart`, without trailing zeros.
    amounts: v.array(v.number()),
    expiresAt: v.number(),
  }).index("by_key", ["tenantId", "key", "name", "dayStart"]),
});
