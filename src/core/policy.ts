import { NOMINAL_PERIOD_MS, type Calendar, type CalendarUnit } from "./calendar.ts";
import { ALGORITHM_NAMES, type AlgorithmName, type ParsedLimit } from "./limit.ts";

/** The limit that applies to one request, after its rule and its tenant's settings. */
export type Policy = {
  name?: string;
  /** The id of the matched rule: see `getRuleId`. */
  rule?: string;
  algorithm: AlgorithmName;
  limit: number;
  /** The maximum usage at one time. Equal to `limit` for the two window algorithms. */
  capacity: number;
  /** In ms. Nominal if there is a `calendar`. */
  window: number;
  calendar?: Calendar;
  /** `refill: "interval"`. */
  stepped: boolean;
  /** A bucket does not refill before this time. Nonzero only for a shard. */
  refillFrom: number;
  maxWait?: number;
  lockout?: number[];
  shards: number | "auto";
  shadow: boolean;
  bypass: boolean;
  /** When the block ends: `Infinity` if never, and 0 if there is none. */
  blockedUntil: number;
};

/** Fills in the defaults. Every policy has the same fields in the same order, so that V8 gives them one shape. */
export function createPolicy(fields: ParsedLimit & Partial<Policy>): Policy {
  return {
    name: fields.name,
    rule: fields.rule,
    algorithm: fields.algorithm,
    limit: fields.limit,
    capacity: fields.capacity ?? fields.limit,
    window: fields.window,
    calendar: fields.calendar,
    stepped: fields.stepped ?? false,
    refillFrom: fields.refillFrom ?? 0,
    maxWait: fields.maxWait,
    lockout: fields.lockout,
    shards: fields.shards ?? (fields.lockout ? 1 : "auto"),
    shadow: fields.shadow ?? false,
    bypass: fields.bypass ?? false,
    blockedUntil: fields.blockedUntil ?? 0,
  };
}

type KindFields = Pick<Policy, "algorithm" | "window" | "calendar">;

/** Returns the algorithm-and-window id, such as `f60000`. With tenant, name, rule and key it identifies a counter. */
export function encodeKind({ algorithm, window, calendar }: KindFields): string {
  if (!calendar) return algorithm[0]! + window;
  return `${algorithm[0]}${calendar.every} ${calendar.timeZone} ${calendar.isTenantAnchored ? "tenant" : calendar.phase}`;
}

/** The inverse of `encodeKind`. A tenant's anchor is not encoded, so such a calendar has a period offset of 0. */
export function decodeKind(kind: string): KindFields {
  const algorithm = ALGORITHM_NAMES.find((name) => name[0] === kind[0])!;
  const [length, timeZone, offset] = kind.slice(1).split(" ");
  if (timeZone === undefined) return { algorithm, window: Number(length) };
  const every = length as CalendarUnit;
  const anchor = offset === "tenant" ? { phase: 0, isTenantAnchored: true } : { phase: Number(offset) };
  return { algorithm, window: NOMINAL_PERIOD_MS[every], calendar: { every, timeZone, ...anchor } };
}
