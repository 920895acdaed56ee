// Holds an estimate before each model call, and settles it afterwards.
import type { LanguageModelMiddleware } from "ai";
import type { RateLimiter } from "../client/rateLimiter.ts";
import type { CounterArgs, RunActionCtx } from "../client/types.ts";
import { findLongestRefusal } from "../core/decision.ts";
import { createConfigError } from "../core/errors.ts";
import { validateCallbacks, validateKnownFields } from "../core/validation.ts";
import { createRefusalError, toConvexError, withConvexErrors } from "../protocol/convexErrors.ts";
import { createCostModel, estimateContentTokens, type CallParams, type CostModel, type MeterOptions } from "./cost.ts";
import { meterStream, type CallOutcome } from "./stream.ts";

/** A limit that model calls are charged to, and the counter within it. */
export type MeteredLimit<Name extends string> = CounterArgs & { name: Name };

export type MeterMiddleware = LanguageModelMiddleware & {
  /** Resolves when every model call in progress is settled. The AI SDK does not wait for that after an abort. */
  waitForSettlement: () => Promise<void>;
  /** Returns the total that this middleware has charged to each limit. An unsettled call counts at its estimate. */
  getChargedCost: () => number;
};

type Hold = { holdIds: string[]; cost: number; outputTokens: number };

/** The output that is held for a call without `maxOutputTokens`. */
const DEFAULT_OUTPUT_TOKENS = 4096;

/**
 * Creates AI SDK middleware that charges each model call to every one of `limits`. A call whose prompt exceeds the
 * remaining quota throws `RATE_LIMITED`. If only its output does, it runs with a lower `maxOutputTokens`.
 *
 * @param ctx The context of the action that calls the model.
 * @param limiter The limiter that declares the limits.
 * @param limits The limits to charge, which must share one unit.
 * @param options Replacements for the default price and estimate.
 * @returns The `middleware` for `wrapLanguageModel`.
 * @throws A `ConvexError` with code `RATE_INVALID_CONFIG` if `limits` or `options` is invalid.
 */
export function createMeterMiddleware<Name extends string>(
  ctx: RunActionCtx,
  limiter: RateLimiter<Name>,
  limits: MeteredLimit<NoInfer<Name>> | readonly MeteredLimit<NoInfer<Name>>[],
  options: MeterOptions = {},
): MeterMiddleware {
  const meteredLimits = [limits].flat();
  withConvexErrors(() => validateArguments(meteredLimits, options));
  const pendingSettlements = new Set<Promise<void>>();
  let chargedCost = 0;

  /** Holds the cost of the largest output, up to `outputTokens`, that is within every limit. */
  async function holdEstimate(costs: CostModel, outputTokens: number): Promise<Hold> {
    const cost = costs.estimateCost(outputTokens);
    const checks = meteredLimits.map((limit) => ({ ...limit, cost, hold: true as const, maxWait: 0 }));
    const { results } = await limiter.checkAll(ctx, checks);
    const refusal = findLongestRefusal(results);
    if (!refusal) return { holdIds: results.map(({ holdId }) => holdId!), cost, outputTokens };
    // Only the refusal of the smallest call is thrown, so that its `retryAfter` is the wait for the prompt's cost.
    if (cost <= costs.estimateCost(1)) throw createRefusalError(refusal);

    const remaining = Math.min(...results.filter(({ allowed }) => !allowed).map((result) => result.remaining));
    // An approximate `remaining` can be too high. Halving then bounds the number of attempts.
    return holdEstimate(costs, findMaxOutputTokens(costs, remaining < cost ? remaining : cost / 2, outputTokens));
  }

  /** Holds an estimate and calls the provider. Unless this throws, the caller must call `settleCall` once. */
  async function startCall<Result>(params: CallParams, callProvider: (params: CallParams) => PromiseLike<Result>) {
    const { abortSignal, maxOutputTokens: requestedTokens = DEFAULT_OUTPUT_TOKENS } = params;
    const costs = createCostModel(params, options);
    let hold: Hold | undefined;
    let wasSent = false;

    let resolveSettlement: () => void;
    const settlement = new Promise<void>((resolve) => (resolveSettlement = resolve));
    pendingSettlements.add(settlement);
    async function settleCall(outcome: CallOutcome): Promise<void> {
      try {
        if (hold) {
          const cost = computeFinalCost(costs, outcome);
          await limiter.settleAll(ctx, { holdIds: hold.holdIds, cost });
          chargedCost += cost - hold.cost;
        }
      } catch (error) {
        // The provider has billed the response, so the caller still receives it.
        console.error("createMeterMiddleware could not settle a model call, so its estimate stays charged:", error);
      }
      pendingSettlements.delete(settlement);
      resolveSettlement();
    }

    try {
      hold = await holdEstimate(costs, requestedTokens);
      chargedCost += hold.cost;
      abortSignal?.throwIfAborted();
      wasSent = true;
      const maxOutputTokens = hold.outputTokens < requestedTokens ? hold.outputTokens : params.maxOutputTokens;
      return { result: await callProvider({ ...params, maxOutputTokens }), settleCall };
    } catch (error) {
      await settleCall({ outputTokens: 0, hasFailed: !(wasSent && abortSignal?.aborted) });
      throw toConvexError(error);
    }
  }

  return {
    specificationVersion: "v4",
    async wrapGenerate({ model, params }) {
      const { result, settleCall } = await startCall(params, (heldParams) => model.doGenerate(heldParams));
      await settleCall({ usage: result.usage, outputTokens: estimateContentTokens(result.content) });
      return result;
    },
    async wrapStream({ model, params }) {
      const { result, settleCall } = await startCall(params, (heldParams) => model.doStream(heldParams));
      return { ...result, stream: meterStream(result.stream, params.abortSignal, settleCall) };
    },
    async waitForSettlement() {
      await Promise.all(pendingSettlements);
    },
    getChargedCost: () => chargedCost,
  };
}

function validateArguments(limits: readonly MeteredLimit<string>[], options: MeterOptions): void {
  if (limits.length === 0) throw createConfigError("limits", "must contain at least one limit");
  for (const [index, limit] of limits.entries()) {
    validateKnownFields(`limits[${index}]`, limit, ["name", "key", "tenantId", "context", "limit", "window"]);
  }
  validateKnownFields("options", options, ["computeCost", "estimateCost"]);
  validateCallbacks(options);
}

/** Returns the largest token count below `upperBound` whose estimate is at most `maxCost`, or 1 if there is none. */
function findMaxOutputTokens(costs: CostModel, maxCost: number, upperBound: number): number {
  let lowerBound = 1;
  while (upperBound - lowerBound > 1) {
    const midpoint = Math.floor((lowerBound + upperBound) / 2);
    if (costs.estimateCost(midpoint) <= maxCost) lowerBound = midpoint;
    else upperBound = midpoint;
  }
  return lowerBound;
}

function computeFinalCost(costs: CostModel, { usage, outputTokens, hasFailed }: CallOutcome): number {
  // Some providers report zeros when they have no counts.
  if (usage?.inputTokens.total || usage?.outputTokens.total) return costs.computeCost(usage, outputTokens);
  return hasFailed && outputTokens === 0 ? 0 : costs.estimateCost(outputTokens);
}
