import type { FunctionArgs, FunctionReference, FunctionReturnType } from "convex/server";
import type { ComponentApi } from "../../_generated/component.ts";
import type { Duration } from "../core/duration.ts";
import { createConfigError } from "../core/errors.ts";
import type { Rule } from "../core/rules/rule.ts";
import { validateTenantUpdate, type TenantSettings, type TenantUpdate } from "../core/tenant.ts";
import { validateKey, validateKnownFields, validateName } from "../core/validation.ts";
import { toConvexError, withConvexErrors } from "../protocol/convexErrors.ts";
import { declarationsKey, type Declarations } from "./declarations.ts";
import type { RunMutationCtx, RunQueryCtx } from "./types.ts";

type Tenant = { tenantId: string };
type NamedKey<Name> = { name: Name; key: string; tenantId?: string };
type ResultOf<Function extends keyof ComponentApi["admin"]> = Promise<
  FunctionReturnType<ComponentApi["admin"][Function]>
>;

/** A suspended tenant, or a key that is refused under one limit. `until` is an epoch ms, absent if there is no end. */
export type ThrottledEntry<Name extends string = string> = { until?: number } & (
  | { reason: "suspended"; tenantId: string; key?: undefined; name?: undefined }
  | ({ reason: "blocked" | "lockout" | "limit" } & NamedKey<Name>)
);

/** Runs a component mutation, or explains why `ctx` cannot. */
export async function runMutation<Mutation extends FunctionReference<"mutation", "internal">>(
  ctx: RunMutationCtx,
  mutation: Mutation,
  args: FunctionArgs<Mutation>,
): Promise<FunctionReturnType<Mutation>> {
  if (typeof ctx?.runMutation === "function") return ctx.runMutation(mutation, args);
  throw toConvexError(
    createConfigError(
      "ctx",
      "must be that of a mutation or an action. A query cannot write: call peek or previewCheck there",
    ),
  );
}

/** Runs a component query that reads the clock, with arguments that Convex's query cache has not seen. */
export function runUncachedQuery<Query extends FunctionReference<"query", "internal">>(
  ctx: RunQueryCtx,
  query: Query,
  args: FunctionArgs<Query>,
): Promise<FunctionReturnType<Query>> {
  return ctx.runQuery(query, { ...args, requestedAt: Date.now() });
}

/**
 * Changes that apply from the next request, with no deploy. They have no authorization of their own. Each method takes
 * the `ctx` of the calling function, and throws `RATE_INVALID_CONFIG` on invalid input without changing anything.
 */
export class Admin<Name extends string, Plan extends string> {
  readonly [declarationsKey]: Declarations;
  protected readonly component: ComponentApi;

  constructor(declarations: Declarations) {
    this[declarationsKey] = declarations;
    this.component = declarations.component;
  }

  /**
   * Changes the given settings of a tenant, and keeps the others and all usage.
   *
   * @param update Null clears a field. With `expiresAt`, the given values are temporary.
   * @throws `RATE_INVALID_CONFIG` if `plan` is not declared.
   */
  async setTenant(ctx: RunMutationCtx, update: Tenant & TenantUpdate<Name, Plan>): Promise<null> {
    withConvexErrors(() => {
      validateKnownFields("the update", update, [
        "tenantId",
        "plan",
        "billingAnchor",
        "multiplier",
        "limits",
        "expiresAt",
      ]);
      validateName("tenantId", update.tenantId);
      validateTenantUpdate(update, 0);
      if (update.plan) this[declarationsKey].validatePlan(update.plan);
    });
    return runMutation(ctx, this.component.admin.setTenant, update);
  }

  /** @returns The settings of a tenant that are in effect, or null if there are none. */
  getTenant(ctx: RunQueryCtx, tenant: Tenant): Promise<(Tenant & TenantSettings<Name, Plan>) | null> {
    return runUncachedQuery(ctx, this.component.admin.getTenant, tenant) as ReturnType<this["getTenant"]>;
  }

  /** Removes all settings of a tenant, and keeps its usage and credits. */
  removeTenant(ctx: RunMutationCtx, tenant: Tenant): Promise<null> {
    return runMutation(ctx, this.component.admin.removeTenant, tenant);
  }

  /** Replaces the stored rules of a limit, which apply together with the declared ones. An empty array removes them. */
  setRules(ctx: RunMutationCtx, args: { name: Name; rules: Rule[] }): Promise<null> {
    return runMutation(ctx, this.component.admin.setRules, args);
  }

  /** @returns The stored rules of a limit. */
  getRules(ctx: RunQueryCtx, args: { name: Name }): Promise<Rule[]> {
    return ctx.runQuery(this.component.admin.getRules, args);
  }

  /**
   * Refuses a key under one limit for `duration`, whatever rule matches. Replaces any earlier block.
   *
   * @param args `name` is the limit. `duration` is ms or text such as `"1h"`, at most 400 days.
   */
  block(ctx: RunMutationCtx, args: NamedKey<Name> & { duration: Duration }): Promise<null> {
    return runMutation(ctx, this.component.admin.block, args);
  }

  /**
   * Ends the block of a key under one limit.
   *
   * @param args The `name`, `key` and `tenantId` that were passed to `block`.
   */
  unblock(ctx: RunMutationCtx, args: NamedKey<Name>): Promise<null> {
    return runMutation(ctx, this.component.admin.unblock, args);
  }

  /**
   * Lists the counters of a tenant in key order; without `tenantId`, those that have no tenant.
   *
   * @returns Up to 100 counters, and the `cursor` of the next page or null.
   */
  list(
    ctx: RunQueryCtx,
    args: { tenantId?: string; keyPrefix?: string; cursor?: string | null } = {},
  ): ResultOf<"list"> {
    return runUncachedQuery(ctx, this.component.admin.list, args);
  }

  /**
   * Lists suspensions, blocks, and the locked or exhausted keys of limits with `history`, across all tenants.
   *
   * @param args `name` and `tenantId` filter the entries.
   * @returns Up to 100 entries, and the `cursor` of the next page or null.
   */
  listThrottled(
    ctx: RunQueryCtx,
    args: { name?: Name; tenantId?: string; cursor?: string | null } = {},
  ): Promise<{ entries: ThrottledEntry<Name>[]; cursor: string | null }> {
    return runUncachedQuery(ctx, this.component.history.listThrottled, {
      ...args,
      declarations: this[declarationsKey].getDeclaredLimits(),
    }) as ReturnType<this["listThrottled"]>;
  }

  /**
   * Deletes all data of a tenant, or of one key, including credits and history.
   *
   * @returns `done: false` if scheduled functions will delete the rest.
   */
  async erase(ctx: RunMutationCtx, args: Tenant | { key: string; tenantId?: string }): ResultOf<"erase"> {
    // Convex drops an undefined field, which would turn erasing one key into erasing its whole tenant.
    if ("key" in args) withConvexErrors(() => validateKey(args.key));
    return runMutation(ctx, this.component.admin.erase, args);
  }
}
