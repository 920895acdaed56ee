// A tenant's settings: permanent values, and temporary values that overlay them until they expire.
import { MAX_RECENT_TIMESTAMP, validateRecentTimestamp } from "./calendar.ts";
import { createConfigError, createValueError, formatType } from "./errors.ts";
import {
  isRecord,
  parseTimestamp,
  validateArray,
  validateKnownFields,
  validateLimit,
  validateName,
} from "./validation.ts";

const MAX_MULTIPLIER = 1e6;
const MIN_MULTIPLIER = 1e-12;
const MAX_TENANT_LIMITS = 256;

/** The settings of a tenant that are in effect. */
export type TenantSettings<Name extends string = string, Plan extends string = string> = {
  /** Selects one of the limiter's `plans`. */
  plan?: Plan;
  /** The epoch ms whose date and time start each period of a window with `anchor: "tenant"`. */
  billingAnchor?: number;
  /** Scales each limit and capacity, rounding down but not below 1. 0 suspends the tenant. */
  multiplier?: number;
  /** Each entry replaces the limit of that name, and is not multiplied. */
  limits?: { name: Name; limit: number }[];
  /** The epoch ms at which the first temporary value expires. */
  expiresAt?: number;
};

/** A change to a tenant's settings. An omitted field is unchanged, and null clears it. */
export type TenantUpdate<Name extends string = string, Plan extends string = string> = {
  /** Selects one of the limiter's `plans`. */
  plan?: Plan | null;
  /** The epoch ms whose date and time start each period of a window with `anchor: "tenant"`. */
  billingAnchor?: number | null;
  /** Scales each limit and capacity, rounding down but not below 1. 0 suspends the tenant. */
  multiplier?: number | null;
  /** Each entry replaces the limit of that name. Entries merge by name. */
  limits?: { name: Name; limit: number | null }[] | null;
  /** Makes the values of this update temporary: the permanent ones return at this epoch ms. */
  expiresAt?: number;
};

const SCALAR_FIELDS = ["plan", "billingAnchor", "multiplier"] as const;

/** One value of the settings. `name` is that of the limit, for an entry of `limits`. */
export type SettingEntry = {
  field: (typeof SCALAR_FIELDS)[number] | "limits";
  name?: string;
  value: string | number | null;
  expiresAt?: number;
};

/** The top-level values are permanent, unless format 1 stored an `expiresAt` with them. */
export type StoredTenant = TenantSettings & { temporary?: SettingEntry[] };

export function validateMultiplier(field: string, value: unknown): number {
  if (typeof value === "number" && (value === 0 || (value >= MIN_MULTIPLIER && value <= MAX_MULTIPLIER))) return value;
  throw createValueError(
    field,
    `must be 0, which suspends the tenant, or a number from ${MIN_MULTIPLIER} to ${MAX_MULTIPLIER}`,
    value,
  );
}

/** Parses the `tenantMultipliers` option. */
export function parseTenantMultipliers(multipliers: unknown): Map<string, number> {
  // `Object.entries` of a Map is empty, so every tenant would silently get the base limit.
  if (!isRecord(multipliers) || Symbol.iterator in multipliers) {
    const received = isRecord(multipliers) ? "a Map or other iterable" : formatType(multipliers);
    throw createConfigError("tenantMultipliers", `must be a plain object; received ${received}`);
  }
  return new Map(
    Object.entries(multipliers).map(([tenantId, multiplier]) => [
      validateName("tenantMultipliers key", tenantId),
      validateMultiplier(`tenantMultipliers[${JSON.stringify(tenantId)}]`, multiplier),
    ]),
  );
}

export function hasTenantSettings(tenant: StoredTenant | null, time: number): boolean {
  return getActiveEntries(tenant, time).length > 0;
}

/** Returns `tenant` without the entries of `limits`, permanent or temporary, for any limit other than `name`. */
export function omitOtherLimits(tenant: StoredTenant | null, name: string | undefined): StoredTenant | null {
  const isRelevant = (entry: { name?: string }): boolean => (entry.name ?? name) === name;
  return (
    tenant && { ...tenant, limits: tenant.limits?.filter(isRelevant), temporary: tenant.temporary?.filter(isRelevant) }
  );
}

/** Returns the settings of `tenant` that are in effect at `time`. */
export function getTenantSettings(tenant: StoredTenant | null, time: number): TenantSettings {
  const entries = getActiveEntries(tenant, time);
  const expiresAt = Math.min(...entries.map((entry) => entry.expiresAt ?? Infinity));
  return { ...toTenantSettings(entries), expiresAt: expiresAt < Infinity ? expiresAt : undefined };
}

/** Returns when the suspension of `tenant` ends. `configuredMultiplier` applies where no multiplier is stored. */
export function getSuspensionExpiry(tenant: StoredTenant | null, time: number, configuredMultiplier?: number): number {
  const { multiplier = configuredMultiplier, expiresAt = Infinity } = getTenantSettings(tenant, time);
  if (multiplier !== 0) return time;
  return expiresAt === Infinity ? Infinity : getSuspensionExpiry(tenant, expiresAt, configuredMultiplier);
}

/** Returns the times after `time` at which a value of `tenant` expires. */
export function getTenantExpiryTimes(tenant: StoredTenant | null, time: number): number[] {
  return getActiveEntries(tenant, time).flatMap(({ expiresAt }) => expiresAt ?? []);
}

/** Returns `tenant` after `update`, or null if no value remains. */
export function updateTenant(tenant: StoredTenant | null, update: TenantUpdate, now: number): StoredTenant | null {
  validateTenantUpdate(update, now);
  const entries = getActiveEntries(tenant, now);
  const expiresAt = update.expiresAt && Math.floor(update.expiresAt);
  const clearedLimits = entries.flatMap(({ name }) => (name === undefined ? [] : { name, limit: null }));
  const changes = toSettingEntries({
    ...update,
    limits: update.limits === null ? clearedLimits : update.limits,
    expiresAt,
  });

  const permanent = entries.filter((entry) => entry.expiresAt === undefined);
  let temporary = entries.filter((entry) => entry.expiresAt !== undefined);
  for (const change of changes) {
    temporary = temporary.filter((entry) => !isEndedBy(entry, change));
    (expiresAt === undefined ? permanent : temporary).push(change);
  }

  const settings = toTenantSettings(permanent);
  if (Math.max(settings.limits?.length ?? 0, temporary.filter(({ name }) => name).length) > MAX_TENANT_LIMITS) {
    throw createConfigError("limits", `would give the tenant more than ${MAX_TENANT_LIMITS} limits`);
  }
  if (temporary.length > 0) return { ...settings, temporary };
  return Object.keys(settings).length > 0 ? settings : null;
}

/** Returns whether `change` ends the temporary `entry`. A suspension and a temporary multiplier keep their own expiry. */
function isEndedBy(entry: SettingEntry, change: SettingEntry): boolean {
  if (entry.field !== change.field || entry.name !== change.name) return false;
  if (change.value === null) return true;
  return change.expiresAt === undefined ? isSuspension(entry) : isSuspension(entry) === isSuspension(change);
}

export function isSuspension({ value }: SettingEntry): boolean {
  return value === 0;
}

export function validateTenantUpdate(
  { plan, billingAnchor, multiplier, limits, expiresAt }: TenantUpdate,
  now: number,
): void {
  const isPresent = (value: unknown): boolean => value !== undefined && value !== null;
  if (isPresent(plan)) validateName("plan", plan);
  if (isPresent(billingAnchor)) validateRecentTimestamp("billingAnchor", billingAnchor);
  if (isPresent(multiplier)) validateMultiplier("multiplier", multiplier);
  if (expiresAt !== undefined && !(parseTimestamp("expiresAt", expiresAt) > now && expiresAt < MAX_RECENT_TIMESTAMP)) {
    throw createValueError("expiresAt", "must be in the future, in milliseconds since the epoch", expiresAt);
  }
  const names = new Set<string>();
  validateArray("limits", limits ?? [], 0, MAX_TENANT_LIMITS).forEach((entry, index) => {
    validateKnownFields(`limits[${index}]`, entry, ["name", "limit"]);
    const { name, limit } = entry;
    if (names.has(name)) throw createValueError(`limits[${index}].name`, "must not repeat", name);
    names.add(validateName(`limits[${index}].name`, name));
    if (limit !== null) validateLimit(`limits[${index}].limit`, limit);
  });
  if (
    expiresAt !== undefined &&
    limits !== null &&
    toSettingEntries({ plan, billingAnchor, multiplier, limits }).length === 0
  ) {
    throw createConfigError("expiresAt", "requires a value to apply to: plan, billingAnchor, multiplier or limits");
  }
}

/** Returns the entries that have not expired by `time`, with the temporary ones last. */
function getActiveEntries(tenant: StoredTenant | null, time: number): SettingEntry[] {
  if (!tenant) return [];
  return [...toSettingEntries(tenant), ...(tenant.temporary ?? [])].filter(
    ({ expiresAt = Infinity }) => time < expiresAt,
  );
}

function toSettingEntries({ limits, expiresAt, ...values }: TenantUpdate): SettingEntry[] {
  return [
    ...SCALAR_FIELDS.flatMap((field) =>
      values[field] === undefined ? [] : { field, value: values[field], expiresAt },
    ),
    ...(limits ?? []).map(({ name, limit }) => ({ field: "limits" as const, name, value: limit, expiresAt })),
  ];
}

/** Of the entries for one value the last applies, except that a temporary multiplier does not end a suspension. */
function toTenantSettings(entries: readonly SettingEntry[]): TenantSettings {
  const applied = new Map<string, SettingEntry>();
  for (const entry of entries) {
    const id = `${entry.field} ${entry.name}`;
    const previous = applied.get(id);
    if (!(previous && isSuspension(previous) && entry.value && entry.expiresAt)) applied.set(id, entry);
  }
  const settings: TenantSettings = {};
  for (const { field, name, value } of applied.values()) {
    if (value === null) continue;
    if (name === undefined) Object.assign(settings, { [field]: value });
    else (settings.limits ??= []).push({ name, limit: value as number });
  }
  return settings;
}
