// Saves a tenant's settings, and updates the documents that depend on them.
import { internal } from "../../_generated/api.ts";
import type { Doc } from "../../_generated/dataModel.ts";
import type { MutationCtx } from "../../_generated/server.ts";
import { getPeriod, withAnchor } from "../core/calendar.ts";
import { decodeKind } from "../core/policy.ts";
import { getTenantSettings, isSuspension, type StoredTenant } from "../core/tenant.ts";
import { moveWindowEnd } from "./counters.ts";
import { createCounterScan } from "./list.ts";
import { getPosition, scanIndex, type Position } from "./pagination.ts";
import { findTenant } from "./settings.ts";

/** Lets the aggregator create the meters of usage that precedes the change. */
const METER_REFRESH_DELAY_MS = 4500;
/** Small, because the first batch runs in the caller's mutation and conflicts with a write to any counter in it. */
const ALIGNMENT_BATCH_SIZE = 32;

/** Replaces the `previous` document of a tenant with `settings`, or deletes it if they are null. */
export async function saveTenant(
  ctx: MutationCtx,
  tenantId: string,
  previous: Doc<"tenants"> | null,
  settings: StoredTenant | null,
  now: number,
): Promise<void> {
  const { db, scheduler } = ctx;
  const temporary = settings?.temporary ?? [];
  const suspendedUntil = settings?.multiplier === 0 ? undefined : temporary.find(isSuspension)?.expiresAt;
  const document = { ...settings, tenantId, suspendedUntil };
  if (settings) await (previous ? db.replace("tenants", previous._id, document) : db.insert("tenants", document));
  else if (previous) await db.delete("tenants", previous._id);

  if (getTenantSettings(previous, now).billingAnchor !== getTenantSettings(settings, now).billingAnchor) {
    await alignBillingPeriods(ctx, { tenantId, changedAt: now, start: [""] });
  }
  const changedAt = temporary.find(({ field }) => field === "billingAnchor")?.expiresAt;
  if (changedAt) await scheduler.runAt(changedAt, internal.admin.alignPeriods, { tenantId, changedAt, start: [""] });

  const findFirst = (table: "meters" | "usageEvents"): Promise<unknown> =>
    db
      .query(table)
      .withIndex("by_key", (q) => q.eq("tenantId", tenantId))
      .first();
  if ((await findFirst("meters")) ?? (await findFirst("usageEvents"))) {
    await scheduler.runAfter(METER_REFRESH_DELAY_MS, internal.history.refreshMeters, { tenantId, start: [""] });
  }
}

/**
 * Ends each open window with `anchor: "tenant"` at the first boundary after `changedAt` of the current billing anchor.
 * Handles one batch of counters from `start`, and schedules the next.
 */
export async function alignBillingPeriods(
  ctx: MutationCtx,
  { tenantId, changedAt, start }: { tenantId: string; changedAt: number; start: Position },
): Promise<null> {
  const { billingAnchor } = getTenantSettings(await findTenant(ctx.db, tenantId), Math.max(changedAt, Date.now()));
  const scan = createCounterScan(tenantId);
  let readCount = 0;
  for await (const head of scanIndex(ctx.db, scan, start)) {
    if (readCount >= ALIGNMENT_BATCH_SIZE) {
      await ctx.scheduler.runAfter(0, internal.admin.alignPeriods, {
        tenantId,
        changedAt,
        start: getPosition(scan, head),
      });
      break;
    }
    readCount++;
    const { calendar } = decodeKind(head.kind);
    const { state } = head;
    if (!calendar?.isTenantAnchored || !("endsAt" in state) || state.endsAt <= changedAt) continue;
    const newCalendar = billingAnchor === undefined ? calendar : withAnchor(calendar, billingAnchor);
    const { end } = getPeriod(newCalendar, Math.max(changedAt, state.at));
    if (end !== state.endsAt) await moveWindowEnd(ctx.db, head, end);
  }
  return null;
}
