// Usage history, the list of throttled keys, and the scheduled functions that maintain them.
import { v, type Infer } from "convex/values";
import { internal } from "./_generated/api.ts";
import { internalMutation } from "./_generated/server.ts";
import { restartAggregator, runAggregator } from "./src/component/aggregator.ts";
import { internalQuery, query } from "./src/component/builders.ts";
import { vPosition } from "./src/component/pagination.ts";
import { vCounterKey } from "./src/component/storedValidators.ts";
import { listThrottledKeys, reevaluateMeters, vThrottledPage } from "./src/component/throttled.ts";
import { saveUsageEvents } from "./src/component/usageEvents.ts";
import { readUsageHistory } from "./src/component/usageHistory.ts";
import { validateName, validateTenantId } from "./src/core/validation.ts";
import { vDeclarations, vRequestTime } from "./src/protocol/validators.ts";
import { createStoredLimitResolver, validateCounterKey } from "./utils.ts";

/** Returns the settled usage of each hour or day from `from` up to `to`, with zeros for idle ones. */
export const getUsageHistory = query({
  args: {
    ...vCounterKey.fields,
    name: v.string(),
    from: v.number(),
    to: v.number(),
    interval: v.union(v.literal("hour"), v.literal("day")),
    timeZone: v.optional(v.string()),
    ...vRequestTime(),
  },
  returns: v.array(v.object({ start: v.number(), used: v.number() })),
  handler: (ctx, args) =>
    readUsageHistory(
      ctx.db,
      { ...args, ...validateCounterKey(args), name: validateName("name", args.name) },
      Date.now(),
    ),
});

/** Returns a page of suspensions, blocks, and locked or exhausted keys of metered limits. */
export const listThrottled = query({
  args: {
    name: v.optional(v.string()),
    tenantId: v.optional(v.string()),
    cursor: v.optional(v.nullable(v.string())),
    declarations: vDeclarations(),
    ...vRequestTime(),
  },
  returns: vThrottledPage,
  handler: (ctx, args): Promise<Infer<typeof vThrottledPage>> => {
    validateTenantId(args.tenantId);
    if (args.name !== undefined) validateName("name", args.name);
    const now = Date.now();
    return listThrottledKeys(ctx.db, args, now, createStoredLimitResolver(ctx, now, args.declarations));
  },
});

/** Several requests may schedule this at once, and the first starts the aggregator. */
export const startAggregator = internalMutation({
  args: {},
  returns: v.null(),
  handler: async (ctx): Promise<null> => {
    if (!(await ctx.db.query("aggregators").first())) await restartAggregator(ctx, null);
    return null;
  },
});

export const aggregate = internalMutation({
  args: { aggregatorId: v.id("aggregators"), from: v.number() },
  returns: v.null(),
  handler: async (ctx, { aggregatorId, from }): Promise<null> => {
    await runAggregator(ctx, aggregatorId, from, Date.now());
    return null;
  },
});

const vTenantScan = v.object({ tenantId: v.string(), start: vPosition });
type MeterPage = Awaited<ReturnType<typeof reevaluateMeters>>;

/** Reevaluates one batch of a tenant's meters after a change of its settings, and schedules the next. */
export const refreshMeters = internalMutation({
  args: vTenantScan,
  returns: v.null(),
  handler: async (ctx, args): Promise<null> => {
    // A snapshot keeps the counters out of the read set, so that a hot key cannot starve this function.
    const page: MeterPage = await ctx.runQuery(internal.history.scanMeters, args, { useStaleSnapshot: true });
    await saveUsageEvents(ctx, page.events);
    if (page.next) await ctx.scheduler.runAfter(0, internal.history.refreshMeters, { ...args, start: page.next });
    return null;
  },
});

export const scanMeters = internalQuery({
  args: vTenantScan,
  returns: v.object({ events: v.array(v.any()), next: v.optional(vPosition) }),
  handler: (ctx, { tenantId, start }): Promise<MeterPage> =>
    reevaluateMeters(ctx.db, tenantId, start, Date.now(), createStoredLimitResolver(ctx, Date.now())),
});
