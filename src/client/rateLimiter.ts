import {
  createFunctionHandle,
  type FunctionArgs,
  type FunctionReference,
  type FunctionReturnType,
  type GenericActionCtx,
  type GenericDataModel,
  type GenericQueryCtx,
  type OptionalRestArgs,
  type Scheduler,
} from "convex/server";
import { ConvexError, type PropertyValidators } from "convex/values";
import type { ComponentApi } from "../../_generated/component.ts";
import type { Status } from "../core/counter.ts";
import { findLongestRefusal } from "../core/decision.ts";
import { createConfigError } from "../core/errors.ts";
import { isMetered, validateCreditAmount, validateIdempotencyKey } from "../core/metering.ts";
import {
  parseTimestamp,
  validateArray,
  validateEnum,
  validateIncurredCost,
  validateKey,
  validateName,
  validateSize,
} from "../core/validation.ts";
import { toConvexError, withConvexErrors } from "../protocol/convexErrors.ts";
import { MAX_BATCH_RULES_SIZE, MAX_BATCH_SIZE, type LimitArgs, type Preview } from "../protocol/validators.ts";
import { Admin, runMutation, runUncachedQuery } from "./admin.ts";
import { runAttempt, type AttemptOutcome, type RequireSuccessValue } from "./attempt.ts";
import { Declarations, declarationsKey, GRANT_FIELDS, RECORD_USAGE_FIELDS } from "./declarations.ts";
import { createHttpHandler, type HttpHandler, type HttpOptions } from "./http.ts";
import type {
  Allowed,
  AllowedBatch,
  BatchResult,
  CheckArgs,
  CounterArgs,
  ImmediateCheckArgs,
  LimitConfig,
  LimiterOptions,
  NamedCheckArgs,
  Refused,
  RunActionCtx,
  RunMutationCtx,
  RunQueryCtx,
} from "./types.ts";
import { createWatch, type Watch, type WatchOptions } from "./watch.ts";

type AnyMutation = FunctionReference<"mutation", "public" | "internal">;

/** Convex itself retries each of these four times, with backoff. */
const MAX_SETTLE_CALLS = 5;

/**
 * An app's named limits, for use in its Convex functions. Each method takes the `ctx` of the calling function and the
 * `name` of a limit. On invalid input it throws a `ConvexError` with code `RATE_INVALID_CONFIG` or `RATE_KEY_MISSING`.
 *
 * @example
 * const limiter = new RateLimiter(components.rateLimiter, { chat: { limit: 20, window: "1h" } });
 * await limiter.enforce(ctx, "chat", { key: userId });
 */
export class RateLimiter<Name extends string, Plan extends string = string> extends Admin<Name, Plan> {
  /**
   * @param component `components.rateLimiter`, from the app's generated API.
   * @param limits The options of each limit, by name.
   * @param options Plans and tenant multipliers.
   * @throws `RATE_INVALID_CONFIG` with the path of an invalid option, which fails the deploy.
   */
  constructor(component: ComponentApi, limits: Record<Name, LimitConfig>, options: LimiterOptions<Name, Plan> = {}) {
    super(withConvexErrors(() => new Declarations(component, limits, options)));
  }

  /**
   * Consumes `args.cost` if it is within the remaining quota.
   *
   * @param args The `key`, and optionally `tenantId`, `cost`, `hold`, `context`, `limit`, `window` and `maxWait`.
   * @returns The result. A refusal has `allowed: false`, and consumes nothing.
   * @throws A `ConvexError` with code `RATE_KEY_MISSING` or `RATE_INVALID_CONFIG` if `name` or `args` is invalid.
   */
  async check<Hold extends boolean = false>(
    ctx: RunMutationCtx,
    name: Name,
    args: CheckArgs<Hold>,
  ): Promise<Allowed<Hold> | Refused> {
    const limitArgs = await this[declarationsKey].buildArgs(name, args);
    const result: unknown = await runMutation(ctx, this.component.rateLimits.checkRateLimit, limitArgs);
    return result as Allowed<Hold> | Refused;
  }

  /**
   * As `check`, but throws a refusal.
   *
   * @returns The allowed result.
   * @throws A `ConvexError` whose data is the result with `code: "RATE_LIMITED"`: see `isRateLimitError`.
   */
  async enforce<Hold extends boolean = false>(
    ctx: RunMutationCtx,
    name: Name,
    args: CheckArgs<Hold>,
  ): Promise<Allowed<Hold>> {
    const limitArgs = await this[declarationsKey].buildArgs(name, args);
    return (await runMutation(ctx, this.component.rateLimits.enforceRateLimit, limitArgs)) as Allowed<Hold>;
  }

  /**
   * Consumes from every limit in `batch`, or from none.
   *
   * @param batch Up to 64 requests, each with the `name` of its limit.
   * @returns A result for each request, and on a refusal the longest `retryAfter`.
   */
  async checkAll<const Batch extends readonly NamedCheckArgs<Name>[]>(
    ctx: RunMutationCtx,
    batch: Batch,
  ): Promise<AllowedBatch<Batch> | (BatchResult & { allowed: false })> {
    const result = await runMutation(ctx, this.component.rateLimits.checkRateLimits, await this.#buildBatchArgs(batch));
    return result as AllowedBatch<Batch> | (BatchResult & { allowed: false });
  }

  /**
   * As `checkAll`, but throws a refusal.
   *
   * @returns The allowed result of each request in `batch`.
   * @throws `RATE_LIMITED`, with the result that has the longest wait.
   */
  async enforceAll<const Batch extends readonly NamedCheckArgs<Name>[]>(
    ctx: RunMutationCtx,
    batch: Batch,
  ): Promise<AllowedBatch<Batch>> {
    const result = await runMutation(
      ctx,
      this.component.rateLimits.enforceRateLimits,
      await this.#buildBatchArgs(batch),
    );
    return result as AllowedBatch<Batch>;
  }

  /**
   * Reads the remaining quota, and consumes nothing. Works in queries; for a live display use `watch`.
   *
   * @returns `resetAt` is null if nothing is in use.
   */
  async peek(ctx: RunQueryCtx, name: Name, args: CounterArgs): Promise<Status> {
    return runUncachedQuery(ctx, this.component.rateLimits.peek, this[declarationsKey].buildReadArgs(name, args));
  }

  /**
   * Reads the decision that `check` would make, and consumes nothing. Works in queries.
   *
   * @returns `remaining` and `used` before the cost, and in `source` why this limit or refusal applies.
   */
  async previewCheck(ctx: RunQueryCtx, name: Name, args: CheckArgs): Promise<Preview & { plan?: Plan }> {
    const limitArgs = this[declarationsKey].buildReadArgs(name, args);
    return (await runUncachedQuery(ctx, this.component.metering.previewCheck, limitArgs)) as Preview & { plan?: Plan };
  }

  /**
   * Deletes the usage and locks of a counter. Credits and history stay.
   *
   * @param args Identifies the counter, as for `check`.
   */
  async reset(ctx: RunMutationCtx, name: Name, args: CounterArgs): Promise<null> {
    return runMutation(ctx, this.component.rateLimits.reset, this[declarationsKey].buildReadArgs(name, args));
  }

  /**
   * Corrects a hold to its true `cost`. In an action, a failure is retried, and finally left to the scheduler.
   *
   * @param args `holdId` comes from a result with `hold: true`. `cost` is an integer from 0; 0 refunds the hold.
   * @returns `settled: false` if the hold is unknown, expired or already settled.
   */
  settle(ctx: RunMutationCtx, { holdId, cost }: { holdId: string; cost: number }): Promise<{ settled: boolean }> {
    return runSettlement(ctx, this.component.rateLimits.settle, {
      holdId,
      cost,
      declarations: this[declarationsKey].getDeclaredLimits(),
    });
  }

  /**
   * As `settle`, for up to 64 holds in one transaction.
   *
   * @param args `cost` is the true cost of each hold.
   * @returns `settled` for each of `holdIds`, in order.
   */
  settleAll(
    ctx: RunMutationCtx,
    { holdIds, cost }: { holdIds: readonly string[]; cost: number },
  ): Promise<{ results: { settled: boolean }[] }> {
    return runSettlement(ctx, this.component.metering.settleAll, {
      holdIds: [...holdIds],
      cost,
      declarations: this[declarationsKey].getDeclaredLimits(),
    });
  }

  /**
   * Records usage that has already happened. It is never refused, even above the limit or under a block.
   *
   * @param args An `idempotencyKey` that repeats within 30 days changes nothing.
   * @returns What `peek` would return afterwards.
   */
  async recordUsage(
    ctx: RunMutationCtx,
    name: Name,
    args: CounterArgs & { cost: number; idempotencyKey?: string },
  ): Promise<Status> {
    withConvexErrors(() => validateIncurredCost(args?.cost));
    const limitArgs = await this[declarationsKey].buildArgs(name, args, RECORD_USAGE_FIELDS);
    return runMutation(ctx, this.component.metering.recordUsage, limitArgs);
  }

  /**
   * Adds purchased units to a key, for a limit with `credits: true`.
   *
   * @param args A negative `amount` removes credits, down to 0. An `idempotencyKey` that repeats within 30 days
   * changes nothing.
   * @returns The balance, which does not reflect requests that are still in flight.
   */
  async grantCredits(
    ctx: RunMutationCtx,
    name: Name,
    args: CounterArgs & { amount: number; idempotencyKey: string },
  ): Promise<{ credits: number }> {
    const limitArgs = await this[declarationsKey].buildArgs(name, args, GRANT_FIELDS);
    withConvexErrors(() => {
      validateCreditAmount(args.amount);
      validateIdempotencyKey(args.idempotencyKey);
    });
    return runMutation(ctx, this.component.metering.grantCredits, limitArgs);
  }

  /**
   * Reads the settled usage of a key, for a limit with `history`. Works in queries.
   *
   * @param args `from` and `to` are epoch ms, and `to` is exclusive. `timeZone` is an IANA name, UTC by default.
   * @returns The `start` and usage of each hour or day that overlaps the range, with zeros for idle ones.
   */
  async getUsageHistory(
    ctx: RunQueryCtx,
    name: Name,
    args: { key: string; tenantId?: string; from: number; to: number; interval: "hour" | "day"; timeZone?: string },
  ): Promise<{ start: number; used: number }[]> {
    withConvexErrors(() => {
      if (this[declarationsKey].getConfig(name).history === undefined) {
        throw createConfigError("getUsageHistory", `requires the history option on the limit ${JSON.stringify(name)}`);
      }
      validateKey(args.key);
      validateEnum("interval", args.interval, ["hour", "day"]);
      for (const field of ["from", "to"] as const) parseTimestamp(field, args[field]);
    });
    return runUncachedQuery(ctx, this.component.history.getUsageHistory, { ...args, name });
  }

  /**
   * Limits failures, as of a login: consumes first, runs `work`, and refunds if it succeeds. The work fails by throwing,
   * or by returning false or null.
   *
   * @param limits One request or several, each with the `name` of its limit.
   * @param work A mutation, whose writes are rolled back if it fails. It cannot rely on `ctx.auth`.
   * @returns The outcome. Return it to the caller: a mutation that throws afterwards rolls back the charge.
   */
  attempt<Work extends AnyMutation>(
    ctx: RunMutationCtx,
    limits: NamedCheckArgs<Name> | readonly NamedCheckArgs<Name>[],
    work: Work & RequireSuccessValue<FunctionReturnType<Work>>,
    ...args: OptionalRestArgs<Work>
  ): Promise<AttemptOutcome<FunctionReturnType<Work>>>;
  /** In an action, `work` can be a callback. */
  attempt<Success>(
    ctx: RunActionCtx,
    limits: NamedCheckArgs<Name> | readonly NamedCheckArgs<Name>[],
    work: (() => Success | Promise<Success>) & RequireSuccessValue<Success>,
  ): Promise<AttemptOutcome<Success>>;
  async attempt(
    ctx: RunMutationCtx,
    limits: NamedCheckArgs<Name> | readonly NamedCheckArgs<Name>[],
    work: AnyMutation | (() => unknown),
    args: unknown = {},
  ): Promise<AttemptOutcome<unknown>> {
    const batch = [limits].flat().map((request) => ({ ...request, hold: true as const, maxWait: 0 }));
    if (batch.length === 0) throw toConvexError(createConfigError("attempt", "requires at least one limit"));
    if (typeof work === "function" && !("runAction" in ctx)) {
      throw toConvexError(
        createConfigError(
          "attempt",
          "accepts a callback only in an action: pass a mutation, whose writes can be rolled back",
        ),
      );
    }
    const runWork = typeof work === "function" ? work : await this.#createSubtransaction(ctx, work, args);

    const { allowed, results } = await this.checkAll(ctx, batch);
    if (!allowed) return { status: "limited", result: findLongestRefusal(results) as Refused };
    const outcome = await runAttempt(runWork);
    const holdIds = results.map(({ holdId }) => holdId);
    if (outcome.status === "ok") {
      await this.#closeHolds(ctx, holdIds, 0);
      return outcome;
    }
    // An open hold stays charged, but reaches history only when it is settled.
    for (const [index, { name, cost = 1 }] of batch.entries()) {
      if (isMetered(this[declarationsKey].getConfig(name))) await this.#closeHolds(ctx, [holdIds[index]!], cost);
    }
    return outcome;
  }

  /**
   * Runs `work` in one of the limit's slots, and frees the slot when it returns or throws.
   *
   * @param name A sliding window, whose length is the time after which the slot of a crashed action is freed.
   * @returns The result of `work`.
   * @throws `RATE_LIMITED` if no slot is free.
   */
  async withSlot<Value>(
    ctx: RunActionCtx,
    name: Name,
    args: ImmediateCheckArgs,
    work: () => Value | Promise<Value>,
  ): Promise<Value> {
    const { algorithm = "fixed-window" } = this[declarationsKey].getConfig(name);
    if (algorithm !== "sliding-window") {
      throw toConvexError(
        createConfigError(
          "withSlot",
          `requires algorithm "sliding-window"; received "${algorithm}", which would free a slot while its job runs`,
        ),
      );
    }
    const { holdId } = await this.enforce(ctx, name, { ...args, hold: true });
    try {
      return await work();
    } finally {
      await this.#closeHolds(ctx, [holdId], 0);
    }
  }

  /**
   * Wraps the handler of an HTTP action. A refusal gets a 429, and any other response gets quota headers.
   *
   * @param options The fields of a request, each a value or a function of `(ctx, request)`.
   * @returns The handler to pass to `httpAction`.
   */
  http<Ctx extends RunMutationCtx = GenericActionCtx<GenericDataModel>>(
    name: Name,
    options: HttpOptions<Ctx>,
    handler: HttpHandler<Ctx>,
  ): (ctx: Ctx, request: Request) => Promise<Response> {
    this[declarationsKey].getConfig(name);
    return createHttpHandler((ctx, args) => this.check(ctx, name, { ...args, maxWait: 0 }), options, handler);
  }

  /**
   * Builds the public functions behind `useRateLimit`. The server alone determines whose quota they show.
   *
   * @param options The fields of a request, each a value or a function of `(ctx, args, loaded)`.
   * @returns A query and a mutation to export.
   */
  watch<
    Ctx = GenericQueryCtx<GenericDataModel>,
    Args extends PropertyValidators = Record<never, never>,
    Loaded = undefined,
  >(name: Name, options: WatchOptions<Ctx, Args, Loaded>): Watch<Args> {
    this[declarationsKey].getConfig(name);
    return createWatch(options, (ctx, args) =>
      ctx.runQuery(this.component.live.snapshot, this[declarationsKey].buildReadArgs(name, args)),
    );
  }

  async #buildBatchArgs(batch: readonly NamedCheckArgs<Name>[]): Promise<{ limits: LimitArgs[] }> {
    withConvexErrors(() => validateArray("limits", batch, 0, MAX_BATCH_SIZE));
    const limits = await Promise.all(batch.map((args) => this[declarationsKey].buildArgs(args.name, args)));
    const allRules = limits.map(({ rules }) => rules);
    withConvexErrors(() => validateSize("the total of a batch's declared rules", allRules, MAX_BATCH_RULES_SIZE));
    return { limits };
  }

  async #createSubtransaction(ctx: RunMutationCtx, work: AnyMutation, args: unknown): Promise<() => Promise<unknown>> {
    const handle = await createFunctionHandle(work);
    return () => runMutation(ctx, this.component.attempts.run, { handle, args });
  }

  /** The work is done, so a failure must not reach the caller. */
  async #closeHolds(ctx: RunMutationCtx, holdIds: string[], cost: number): Promise<void> {
    await this.settleAll(ctx, { holdIds, cost }).catch(console.error);
  }
}

/**
 * Settling is idempotent, so an action repeats it after any failure. Before it rethrows, it schedules the mutation,
 * which Convex retries until it commits. A calling mutation needs neither, because Convex reruns it as a whole.
 */
async function runSettlement<Mutation extends FunctionReference<"mutation", "internal">>(
  ctx: RunMutationCtx & { scheduler?: Scheduler },
  mutation: Mutation,
  args: FunctionArgs<Mutation>,
): Promise<FunctionReturnType<Mutation>> {
  withConvexErrors(() => {
    validateIncurredCost(args.cost);
    for (const holdId of args.holdIds ?? [args.holdId]) validateName("holdId", holdId);
  });
  for (let callCount = 1; ; callCount++) {
    try {
      return await runMutation(ctx, mutation, args);
    } catch (error) {
      if (error instanceof ConvexError || !("runAction" in ctx)) throw error;
      if (callCount < MAX_SETTLE_CALLS) continue;
      await ctx.scheduler?.runAfter(0, mutation, args);
      throw error;
    }
  }
}
