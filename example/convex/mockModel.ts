// A language model that streams a fixed text, so that the example needs no API key.
import type { wrapLanguageModel } from "ai";

type Model = ReturnType<typeof wrapLanguageModel>;
type CallOptions = Parameters<Model["doStream"]>[0];
type StreamPart = Awaited<ReturnType<Model["doStream"]>>["stream"] extends ReadableStream<infer Part> ? Part : never;

const BYTES_PER_TOKEN = 4;
const CHUNK_LENGTH = 16;
const CHUNK_INTERVAL_MS = 80;

const REPLY =
  "I am a mock model, so every prompt gets this reply. Before I started, the middleware held the most that this call " +
  "could cost: the tokens of your prompt, plus the longest reply that I may write. That is why the quota dropped at " +
  "once, and why two calls at the same time cannot exceed the budget together. When I finish, the hold is settled at " +
  "the usage that I report, and the difference is refunded. If you press Stop, you are charged for the prompt and for " +
  "the text so far, and for nothing else. If the budget covers your prompt but not a whole reply, I still run, and my " +
  "reply is truncated at the last token. After that, a call is refused before it reaches me, until the window resets " +
  "or you get more tokens from a top-up, a larger plan or support. Ask again to use more of the budget.";

/** Counts the tokens in `text`, as a provider's tokenizer would. */
export function countTokens(text: string): number {
  return Math.ceil(new TextEncoder().encode(text).length / BYTES_PER_TOKEN);
}

export const mockModel: Model = {
  specificationVersion: "v4",
  provider: "example",
  modelId: "mock",
  supportedUrls: {},
  doGenerate: () => Promise.reject(new Error("mockModel supports only streamText")),
  async doStream(options) {
    const parts = generateParts(options);
    const stream = new ReadableStream<StreamPart>({
      async pull(controller) {
        const { done, value } = await parts.next();
        if (done) controller.close();
        else controller.enqueue(value);
      },
    });
    return { stream };
  },
};

async function* generateParts({ prompt, maxOutputTokens = Infinity }: CallOptions): AsyncGenerator<StreamPart, void> {
  const text = REPLY.slice(0, maxOutputTokens * BYTES_PER_TOKEN);
  yield { type: "text-start", id: "reply" };
  for (let offset = 0; offset < text.length; offset += CHUNK_LENGTH) {
    await new Promise((resolve) => setTimeout(resolve, CHUNK_INTERVAL_MS));
    yield { type: "text-delta", id: "reply", delta: text.slice(offset, offset + CHUNK_LENGTH) };
  }
  yield { type: "text-end", id: "reply" };

  const promptParts = prompt.flatMap((message) => (message.role === "user" ? message.content : []));
  const inputTokens = countTokens(promptParts.map((part) => (part.type === "text" ? part.text : "")).join(""));
  const outputTokens = countTokens(text);
  yield {
    type: "finish",
    finishReason: { unified: text === REPLY ? "stop" : "length", raw: undefined },
    usage: {
      inputTokens: { total: inputTokens, noCache: inputTokens, cacheRead: 0, cacheWrite: 0 },
      outputTokens: { total: outputTokens, text: outputTokens, reasoning: 0 },
    },
  };
}
