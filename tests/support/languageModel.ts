import { MockLanguageModelV4 } from "ai/test";

export const createUsage = (inputTokens, outputTokens, cacheRead) => ({
  inputTokens: { total: inputTokens, cacheRead },
  outputTokens: { total: outputTokens },
});

export const createResponse = (usage, content = [{ type: "text", text: "Hello" }]) => ({
  content,
  usage,
  finishReason: { unified: content[0].type === "tool-call" ? "tool-calls" : "stop" },
  warnings: [],
});

export const createTextParts = (deltas) => [
  { type: "text-start", id: "text" },
  ...deltas.map((delta) => ({ type: "text-delta", id: "text", delta })),
];

export const createFinishPart = (usage, unified = "stop") => ({ type: "finish", usage, finishReason: { unified } });

/** Returns a stream that emits one of `parts` for each read, and then calls `endStream` with its controller. */
export function createPartStream(parts, endStream = (controller) => controller.close()) {
  let index = 0;
  const pull = (controller) => (index < parts.length ? controller.enqueue(parts[index++]) : endStream(controller));
  return new ReadableStream({ pull }, { highWaterMark: 0 });
}

/** An `endStream` for a provider that has not finished. */
export const keepStreamOpen = () => {};

/** Returns a mock model whose successive `doStream` calls return `streams`. */
export const createStreamingModel = (...streams) =>
  new MockLanguageModelV4({ doStream: async () => ({ stream: streams.shift() }) });
