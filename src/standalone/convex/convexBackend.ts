import type { Result } from "../../core/decision.ts";
import { createConfigError, RateLimiterError } from "../../core/errors.ts";
import type { RequestContext } from "../../core/rules/rule.ts";
import { getUtf8Length, isRecord } from "../../core/validation.ts";
import { MAX_BODY_BYTES, type ItemError, type Operation } from "../../protocol/endpoint.ts";
import type { Backend, BackendDecision, CheckRequest, CounterRecord, LimiterConfig } from "../backend.ts";
import { readClock } from "../options.ts";
import type { BatchEntry, Batcher } from "../storage/batcher.ts";
import type { OutagePolicy } from "../storage/outagePolicy.ts";
import { OutageError, retryRefund } from "../storage/pendingCall.ts";
import type { RefusalCache } from "./refusalCache.ts";
import { createInvalidResponseError, type ItemResponse } from "./transport.ts";

/** Leaves 1 KiB of the body for the operation and the separators. */
export const MAX_ITEMS_BYTES = MAX_BODY_BYTES - 1024;

/** The state that all limiters on one `ConvexStorage` share. */
export type Connection = {
  getBatcher(operation: Operation): Batcher<string, ItemResponse>;
  refusals: RefusalCache;
  outagePolicy: OutagePolicy;
};

type SendOptions<T> = Pick<BatchEntry<string, ItemResponse, T>, "signal" | "getCachedResult">;

/** Sends each request with its limit to the component, which resolves and decides it in a transaction. */
export class ConvexBackend implements Backend {
  readonly #config: LimiterConfig;
  readonly #connection: Connection;

  constructor(config: LimiterConfig, connection: Connection) {
    this.#config = config;
    this.#connection = connection;
  }

  async check({ context, cost, limit, refundable, signal }: CheckRequest): Promise<BackendDecision> {
    const { base, clock } = this.#config;
    const { refusals } = this.#connection;
    const checkJson = this.#serializeItem(context, { cost, limit: limit ?? base.limit, hold: refundable && cost > 0 });
    let [sentAt, generation] = [0, 0];
    // Also called when the check is dequeued, so that one refusal settles all identical checks in the queue.
    const getCachedResult = (): BackendDecision | undefined => {
      [sentAt, generation] = [readClock(clock), refusals.generation];
      return refusals.get(context.key, checkJson, sentAt);
    };
    const parseDecision = (result: unknown, now: number): BackendDecision => {
      if (!isResult(result)) throw createInvalidResponseError();
      const { allowed, holdId } = result;
      const decision: BackendDecision = { ...result, now, consumed: allowed ? cost : 0 };
      if (!allowed) refusals.set(checkJson, { decision, generation, sentAt, receivedAt: readClock(clock) });
      if (holdId !== undefined) {
        decision.refund = () => this.#refund(context, holdId);
        // Not retried: the charge stays either way, and an open hold expires.
        decision.settle = () => this.#closeHold("settle", context, holdId);
      }
      return decision;
    };
    return getCachedResult() ?? this.#sendItem("check", checkJson, parseDecision, { signal, getCachedResult });
  }

  async reset(target: RequestContext | string, signal?: AbortSignal): Promise<void> {
    const [operation, context] =
      typeof target === "string" ? (["resetKey", { key: target }] as const) : (["reset", target] as const);
    await this.#sendItem(operation, this.#serializeItem(context), parseResetResponse, { signal });
    this.#connection.refusals.invalidate(context.key);
  }

  async read(target: RequestContext | string, signal?: AbortSignal): Promise<CounterRecord | undefined> {
    const itemJson =
      typeof target === "string"
        ? this.#serializeItem({ key: target }, { rules: undefined, context: undefined })
        : this.#serializeItem(target);
    return this.#sendItem("read", itemJson, parseReadResponse, { signal });
  }

  /** A hold is settled at most once, so a retry is safe even if the lost attempt was committed. */
  async #refund(context: RequestContext, holdId: string): Promise<void> {
    await retryRefund(() => this.#closeHold("refund", context, holdId));
    this.#connection.refusals.invalidate(context.key);
  }

  async #closeHold(operation: "refund" | "settle", { tenantId, key }: RequestContext, holdId: string): Promise<void> {
    // The endpoint groups items by tenant, name and key, so that each counter is in one transaction.
    const itemJson = JSON.stringify({ name: this.#config.base.name, tenantId, key, holdId });
    await this.#sendItem(operation, itemJson, parseHoldResponse);
  }

  #serializeItem({ key, tenantId, ...context }: RequestContext, overrides?: object): string {
    const { base, ruleset, multipliers } = this.#config;
    return JSON.stringify({
      ...base.options,
      name: base.name,
      key,
      tenantId,
      multiplier: tenantId === undefined ? undefined : multipliers?.get(tenantId),
      context: toJsonContext(context),
      rules: ruleset?.rules,
      ...overrides,
    });
  }

  #sendItem<T>(
    operation: Operation,
    itemJson: string,
    parseValue: (value: unknown, now: number) => T,
    options?: SendOptions<T>,
  ): Promise<T> {
    const byteLength = getUtf8Length(itemJson);
    if (byteLength > MAX_ITEMS_BYTES) {
      throw createConfigError(
        "rules",
        `must, with the limit and context, be at most ${MAX_ITEMS_BYTES} bytes of JSON; received ${byteLength} bytes`,
      );
    }
    const parseResponse = ({ value, now }: ItemResponse): T => {
      throwIfItemError(value);
      const result = parseValue(value, now);
      this.#connection.outagePolicy.hasResponded = true;
      return result;
    };
    return this.#connection.getBatcher(operation).enqueue({ item: itemJson, byteLength, parseResponse, ...options });
  }
}

function throwIfItemError(value: unknown): void {
  if (!isRecord(value) || !isRecord(value.error)) return;
  const { code, message } = (value as ItemError).error;
  if (code === "RATE_INVALID_CONFIG" || code === "RATE_KEY_MISSING") throw new RateLimiterError(code, message);
  throw code === "RATE_STORAGE_ERROR" ? new OutageError(message) : createInvalidResponseError();
}

function parseResetResponse(value: unknown): void {
  if (value !== null) throw createInvalidResponseError();
}

function parseHoldResponse(value: unknown): void {
  if (typeof value !== "boolean") throw createInvalidResponseError();
}

function parseReadResponse(value: unknown): CounterRecord | undefined {
  if (value === null) return undefined;
  if (isRecord(value) && isRecord(value.policy) && isRecord(value.counter)) return value as CounterRecord;
  throw createInvalidResponseError();
}

function isResult(value: unknown): value is Result {
  if (!isRecord(value) || typeof value.allowed !== "boolean") return false;
  const { remaining, resetAt, limit, window, retryAfter = 0, credits = 0, name = "" } = value;
  return typeof name === "string" && [remaining, resetAt, limit, window, retryAfter, credits].every(Number.isFinite);
}

/** Keeps the values that a rule can match. A rule treats any other, such as a Date or a BigInt, as missing. */
function toJsonContext(value: unknown): unknown {
  if (typeof value === "string") return value.toWellFormed();
  if (isRecord(value)) {
    return Object.fromEntries(Object.entries(value).map(([name, field]) => [name, toJsonContext(field)]));
  }
  return typeof value === "boolean" || Number.isFinite(value) ? value : undefined;
}
