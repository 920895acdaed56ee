// Plans, credits, history and thresholds: the options that need the component's tables.
import type { Decision } from "./decision.ts";
import { MINUTE_MS, parseDuration, type Duration } from "./duration.ts";
import { createConfigError, createValueError } from "./errors.ts";
import { validateAlgorithmOptions, type ParsedLimit } from "./limit.ts";
import {
  MAX_LIMIT,
  validateArray,
  validateBoolean,
  validateInteger,
  validateKnownFields,
  validateLimit,
  validateString,
} from "./validation.ts";

export const MAX_PLANS = 32;
const MAX_THRESHOLDS = 8;
const MAX_IDEMPOTENCY_KEY_BYTES = 255;

export type MeteringOptions<Callback> = {
  /** Lets `grantCredits` add units, which are consumed after the window's own quota. Requires a fixed window. */
  credits?: boolean;
  /** How long to keep settled usage for `getUsageHistory`, up to 400 days. */
  history?: Duration;
  /** Fractions of the limit, above 0 and up to 1, at which `onThreshold` is scheduled. Requires a fixed window. */
  thresholds?: readonly number[];
  /** The mutation or action to schedule, once per threshold and window. */
  onThreshold?: Callback;
};

export const METERING_FIELDS = /* @__PURE__ */ Object.keys({
  credits: true,
  history: true,
  thresholds: true,
  onThreshold: true,
} satisfies Record<keyof MeteringOptions<unknown>, true>);

/** What a plan sets for one limit. */
export type PlanLimit = { limit?: number; capacity?: number };

/** The arguments of `onThreshold`. */
export type ThresholdEvent = {
  name: string;
  key: string;
  tenantId?: string;
  /** The entry of `thresholds` that was reached. */
  threshold: number;
  /** The settled usage in the window. */
  used: number;
  limit: number;
  /** The epoch ms at which the window ends. */
  resetAt: number;
};

/** Returns whether the settled usage of a limit is recorded. */
export function isMetered({ history, thresholds }: MeteringOptions<unknown>): boolean {
  return history !== undefined || thresholds !== undefined;
}

export function validateMeteringOptions(options: MeteringOptions<unknown>, base: ParsedLimit): void {
  const { history, thresholds, onThreshold } = options;
  if (validateBoolean("credits", options.credits)) {
    validateFixedWindow("credits", base);
    if (base.lockout) {
      throw createConfigError("credits", "cannot be combined with lockout: it would lock a key that still has credits");
    }
  }
  if (history !== undefined && parseDuration("history", history) < MINUTE_MS) {
    throw createValueError(
      "history",
      'must be at least a minute, and a number is in ms: write "90d" for days',
      history,
    );
  }
  if (isMetered(options) && base.name === undefined) {
    throw createConfigError("name", "is required with history or thresholds");
  }
  if (thresholds === undefined) {
    if (onThreshold !== undefined) throw createConfigError("onThreshold", "requires thresholds, such as [0.8, 1]");
    return;
  }
  validateFixedWindow("thresholds", base);
  validateArray("thresholds", thresholds, 1, MAX_THRESHOLDS).forEach((threshold, index) => {
    if (typeof threshold === "number" && threshold > 0 && threshold <= 1) return;
    throw createValueError(`thresholds[${index}]`, "must be a fraction above 0 and up to 1, such as 0.8", threshold);
  });
  if (!onThreshold) throw createConfigError("thresholds", "requires onThreshold, the function to schedule");
}

function validateFixedWindow(field: string, { algorithm }: ParsedLimit): void {
  if (algorithm !== "fixed-window") {
    throw createConfigError(field, `requires algorithm "fixed-window"; received "${algorithm}"`);
  }
}

export function validatePlanLimit(path: string, planLimit: PlanLimit, { algorithm }: ParsedLimit): void {
  validateKnownFields(path, planLimit, ["limit", "capacity"]);
  if (planLimit.limit !== undefined) validateLimit(`${path}.limit`, planLimit.limit);
  if (planLimit.capacity !== undefined) validateLimit(`${path}.capacity`, planLimit.capacity);
  validateAlgorithmOptions(`${path}.`, planLimit, algorithm);
}

export function validateCreditAmount(amount: unknown): number {
  return validateInteger("amount", amount, -MAX_LIMIT, MAX_LIMIT);
}

export function validateIdempotencyKey(idempotencyKey: unknown): string {
  return validateString("idempotencyKey", idempotencyKey, MAX_IDEMPOTENCY_KEY_BYTES);
}

/** Returns the part of `cost` that credits may pay for, given the window's own `refusal` of it. */
export function getQuotaShortfall(refusal: Decision | undefined, cost: number): number {
  return refusal?.reason === "limit" || refusal?.reason === "too-large" ? cost - refusal.remaining : 0;
}

/** Corrects the window's `refusal` of `cost`, where a credit `balance` does not cover the shortfall. */
export function toCreditRefusal(refusal: Decision, cost: number, balance: number): Decision {
  if (cost > refusal.limit + balance) return refusal;
  return { ...refusal, reason: "limit", retryAfter: refusal.resetAt - refusal.now };
}

/** Adds a credit `balance` to the `decision` about a window. */
export function withCreditBalance(decision: Decision, balance: number): Decision {
  const isBlocked = decision.policy !== undefined && decision.policy.blockedUntil > decision.now;
  return { ...decision, credits: balance, remaining: isBlocked ? 0 : decision.remaining + balance };
}
