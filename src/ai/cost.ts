// Converts a model call's parameters, output and reported usage to a cost.
import type { wrapLanguageModel } from "ai";
import { createValueError } from "../core/errors.ts";
import { MAX_LIMIT } from "../core/validation.ts";

type Model = ReturnType<typeof wrapLanguageModel>;
export type CallParams = Parameters<Model["doGenerate"]>[0];
export type StreamResult = Awaited<ReturnType<Model["doStream"]>>;
type GenerateResult = Awaited<ReturnType<Model["doGenerate"]>>;
export type ReportedUsage = GenerateResult["usage"];
type Part = Exclude<CallParams["prompt"][number]["content"], string>[number] | GenerateResult["content"][number];
type ToolOutput = Extract<Part, { output: unknown }>["output"];
type ToolOutputPart = Extract<ToolOutput, { type: "content" }>["value"][number];

/** The token counts of one model call. */
export type TokenUsage = {
  /** Includes `cacheReadTokens` and `cacheWriteTokens`. */
  inputTokens: number;
  /** Includes reasoning tokens. */
  outputTokens: number;
  cacheReadTokens: number;
  cacheWriteTokens: number;
};

/** Both functions return a cost in the limits' unit. A fraction is rounded up. */
export type MeterOptions = {
  /** Returns the cost of `usage`. The default is `inputTokens + outputTokens`. */
  computeCost?: (usage: TokenUsage) => number;
  /**
   * Returns the cost of a call with `params` that generates `params.maxOutputTokens` tokens. It must not decrease as
   * `maxOutputTokens` increases. The default estimates the prompt from its size and applies `computeCost`.
   */
  estimateCost?: (params: CallParams & { maxOutputTokens: number }) => number;
};

/** The cost functions of one model call. Each returns an integer. */
export type CostModel = {
  /** Returns the estimated cost of the prompt and `outputTokens`. */
  estimateCost(outputTokens: number): number;
  /** Returns the cost of `usage`. A count that it omits is estimated, from `outputTokens` for the output. */
  computeCost(usage: ReportedUsage, outputTokens: number): number;
};

const BYTES_PER_TOKEN = 4;
/** A provider counts a file by its pixels, pages or seconds, which its size in bytes does not predict. */
const TOKENS_PER_FILE = 1000;

const encoder = new TextEncoder();

export function createCostModel(params: CallParams, options: MeterOptions): CostModel {
  const { estimateCost, computeCost = (usage) => usage.inputTokens + usage.outputTokens } = options;
  const promptTokens = estimatePromptTokens(params);
  const priceTokens = (inputTokens: number, outputTokens: number, cacheReadTokens = 0, cacheWriteTokens = 0): number =>
    roundCost("computeCost", computeCost({ inputTokens, outputTokens, cacheReadTokens, cacheWriteTokens }));

  return {
    estimateCost: (maxOutputTokens) =>
      estimateCost
        ? roundCost("estimateCost", estimateCost({ ...params, maxOutputTokens }))
        : priceTokens(promptTokens, maxOutputTokens),
    computeCost: ({ inputTokens: input, outputTokens: output }, outputTokens) =>
      priceTokens(input.total ?? promptTokens, output.total ?? outputTokens, input.cacheRead, input.cacheWrite),
  };
}

function roundCost(field: string, cost: unknown): number {
  if (typeof cost === "number" && cost >= 0 && cost <= MAX_LIMIT) return Math.ceil(cost);
  throw createValueError(field, `must return a number from 0 to ${MAX_LIMIT}`, cost);
}

function estimatePromptTokens({ prompt, tools, responseFormat }: CallParams): number {
  let tokenCount = estimateTokens(tools) + estimateTokens(responseFormat?.type === "json" ? responseFormat : "");
  for (const { content } of prompt) {
    tokenCount += typeof content === "string" ? estimateTokens(content) : estimateContentTokens(content);
  }
  return tokenCount;
}

/** Estimates the tokens in the parts of a message or a response. */
export function estimateContentTokens(parts: readonly (Part | ToolOutputPart)[]): number {
  return parts.reduce((tokenCount, part) => tokenCount + estimatePartTokens(part), 0);
}

function estimatePartTokens(part: Part | ToolOutputPart): number {
  if ("text" in part) return estimateTokens(part.text);
  if ("input" in part) return estimateTokens(part.input);
  if ("data" in part) return part.data.type === "text" ? estimateTokens(part.data.text) : TOKENS_PER_FILE;
  if (!("output" in part && "value" in part.output)) return 0;
  return part.output.type === "content" ? estimateContentTokens(part.output.value) : estimateTokens(part.output.value);
}

/** Estimates the tokens in a string, or in the JSON of any other `value`. Counts bytes, so non-Latin text costs more. */
export function estimateTokens(value: unknown = ""): number {
  const text = typeof value === "string" ? value : JSON.stringify(value);
  return Math.ceil(encoder.encode(text).length / BYTES_PER_TOKEN);
}
