// Stage 1, parse: the only place that validates a limit's options.
import {
  NOMINAL_PERIOD_MS,
  toCalendar,
  validateCalendarWindow,
  type Calendar,
  type CalendarWindow,
} from "./calendar.ts";
import { parseDuration, type Duration } from "./duration.ts";
import { createConfigError, createValueError } from "./errors.ts";
import { isRecord, validateArray, validateBoolean, validateEnum, validateLimit, validateName } from "./validation.ts";

export const ALGORITHM_NAMES = ["fixed-window", "sliding-window", "token-bucket"] as const;
export type AlgorithmName = (typeof ALGORITHM_NAMES)[number];

export const MAX_SHARDS = 256;
const MAX_LOCKOUT_DURATIONS = 32;

/** The options of a limit, in every host. */
export type LimitOptions = {
  /** The number of units allowed in each window. */
  limit: number;
  /** A duration such as `"15m"`, or a calendar period such as `{ every: "month" }`. */
  window: Duration | CalendarWindow;
  /** `"fixed-window"` by default. */
  algorithm?: AlgorithmName;
  /** Separates the counters of limits that share a key. */
  name?: string;
  /** The burst size of a token bucket. `limit` by default. */
  capacity?: number;
  /** With `"interval"`, a token bucket gains `limit` tokens at the end of each window instead of continuously. */
  refill?: "continuous" | "interval";
  /** A token bucket allows a request whose tokens will be available within this duration, and reports its `delay`. */
  maxWait?: Duration;
  /** How long to lock a key that exhausts its quota. With an array, each further lock uses the next duration. */
  lockout?: Duration | readonly Duration[];
  /** The number of Convex documents per counter. `"auto"`, the default, follows the load; 1 disables sharding. */
  shards?: number | "auto";
  /** Counts requests but allows them all, and reports `wouldRefuse`. */
  shadow?: boolean;
};

/** The field names of `LimitOptions`. The compiler rejects an option that is missing here or from a validator. */
export const LIMIT_FIELDS = /* @__PURE__ */ Object.keys({
  limit: true,
  window: true,
  algorithm: true,
  name: true,
  capacity: true,
  refill: true,
  maxWait: true,
  lockout: true,
  shards: true,
  shadow: true,
} satisfies Record<keyof LimitOptions, true>);

/** `window` is in ms, and nominal if there is a `calendar`. */
export type ParsedWindow = { window: number; calendar?: Calendar };

/** Validated options, with durations in ms. `capacity` and `shards` get their defaults in stage 2. */
export type ParsedLimit = ParsedWindow & {
  name?: string;
  algorithm: AlgorithmName;
  limit: number;
  capacity?: number;
  /** `refill: "interval"`. */
  stepped?: boolean;
  maxWait?: number;
  lockout?: number[];
  shards?: number | "auto";
  shadow?: boolean;
};

export function parseLimit(options: LimitOptions): ParsedLimit {
  const { name, capacity, refill = "continuous", maxWait, lockout, shards } = options;
  const parsedLimit: ParsedLimit = {
    limit: validateLimit("limit", options.limit),
    ...parseWindow("window", options.window),
    name: name === undefined ? undefined : validateName("name", name),
    algorithm: validateAlgorithm("algorithm", options.algorithm),
    capacity: capacity === undefined ? undefined : validateLimit("capacity", capacity),
    stepped: validateEnum("refill", refill, ["continuous", "interval"]) === "interval",
    maxWait: maxWait === undefined ? undefined : parseDuration("maxWait", maxWait),
    lockout: lockout === undefined ? undefined : parseLockout(lockout),
    shards: shards === undefined ? undefined : validateShards(shards),
    shadow: validateBoolean("shadow", options.shadow),
  };
  validateAlgorithmOptions("", options, parsedLimit.algorithm);
  if (lockout !== undefined && (shards ?? 1) !== 1) {
    throw createConfigError("lockout", "cannot be combined with shards: one shard cannot detect an exhausted quota");
  }
  if (lockout !== undefined && maxWait !== undefined) {
    throw createConfigError(
      "lockout",
      "cannot be combined with maxWait: it would refuse the requests that maxWait queues",
    );
  }
  return parsedLimit;
}

export function validateAlgorithm(field: string, algorithm: unknown = "fixed-window"): AlgorithmName {
  return validateEnum(field, algorithm, ALGORITHM_NAMES);
}

export function parseWindow(field: string, window: LimitOptions["window"]): ParsedWindow {
  if (!isRecord(window)) return { window: parseDuration(field, window) };
  validateCalendarWindow(field, window);
  return toParsedWindow(window);
}

/** Converts a window that was validated, by this release or by the one that stored it. */
export function toParsedWindow(window: LimitOptions["window"]): ParsedWindow {
  if (!isRecord(window)) return { window: parseDuration("window", window) };
  return { window: NOMINAL_PERIOD_MS[window.every], calendar: toCalendar(window) };
}

/** Rejects the `options` that `algorithm` does not support. `prefix` precedes the field name in the error. */
export function validateAlgorithmOptions(
  prefix: string,
  options: Partial<LimitOptions>,
  algorithm: AlgorithmName,
): void {
  if (algorithm !== "fixed-window" && isRecord(options.window)) {
    throw createConfigError(
      `${prefix}window`,
      `can follow the calendar only with algorithm "fixed-window"; received "${algorithm}"`,
    );
  }
  if (algorithm === "token-bucket") return;
  for (const field of ["capacity", "refill", "maxWait"] as const) {
    if (options[field] !== undefined) {
      throw createConfigError(prefix + field, `requires algorithm "token-bucket"; received "${algorithm}"`);
    }
  }
}

function validateShards(shards: number | "auto"): number | "auto" {
  if (shards === "auto" || (Number.isInteger(shards) && shards >= 1 && shards <= MAX_SHARDS)) return shards;
  throw createValueError("shards", `must be "auto" or an integer from 1 to ${MAX_SHARDS}`, shards);
}

function parseLockout(lockout: Duration | readonly Duration[]): number[] {
  if (typeof lockout !== "object") return [parseDuration("lockout", lockout)];
  return validateArray("lockout", lockout, 1, MAX_LOCKOUT_DURATIONS).map((duration, index) =>
    parseDuration(`lockout[${index}]`, duration),
  );
}
