// Measures the CPU time that createMeterMiddleware adds to a model call, without Convex's round trips.
// Run with: npm run bench:ai
import { generateText, streamText, wrapLanguageModel } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { createMeterMiddleware } from "../src/ai.ts";
import { createArray } from "../tests/support/collections.ts";
import {
  createFinishPart,
  createPartStream,
  createResponse,
  createTextParts,
  createUsage,
} from "../tests/support/languageModel.ts";

const ROUND_COUNT = 15;
const usage = createUsage(100, 100);

let limiterCallCount = 0;
/** Allows every hold at once, so that only the middleware is timed. */
const limiter = {
  async checkAll() {
    limiterCallCount++;
    return { allowed: true, results: [{ allowed: true, holdId: "hold" }] };
  },
  settleAll: async () => limiterCallCount++,
};
const middleware = createMeterMiddleware({}, limiter, { name: "tokens", key: "org" });

/** Returns the median CPU time in µs of `callModel`, without and with the middleware, in interleaved rounds. */
async function measureCall(callModel, chunkCount, callCount) {
  const parts = [...createTextParts(createArray(chunkCount, (index) => `w${index} `)), createFinishPart(usage)];
  const provider = new MockLanguageModelV4();
  provider.doGenerate = async () => createResponse(usage);
  provider.doStream = async () => ({ stream: createPartStream(parts) });
  const models = [provider, wrapLanguageModel({ model: provider, middleware })];
  const samples = models.map(() => []);
  limiterCallCount = 0;
  for (let round = 0; round < ROUND_COUNT; round++) {
    for (const index of round % 2 ? [0, 1] : [1, 0]) {
      const start = process.threadCpuUsage();
      for (let call = 0; call < callCount; call++) await callModel(models[index]);
      const { user, system } = process.threadCpuUsage(start);
      samples[index].push((user + system) / callCount);
    }
  }
  const [plain, metered] = samples.map((times) => Math.round(times.toSorted((a, b) => a - b)[ROUND_COUNT >> 1]));
  return { "plain µs": plain, "metered µs": metered, "limiter calls": limiterCallCount / ROUND_COUNT / callCount };
}

const prompt = [{ role: "user", content: [{ type: "text", text: "Hello" }] }];
const longPrompt = "word ".repeat(200_000);
const readSdkStream = (model) => streamText({ model, prompt }).consumeStream();
async function readModelStream(model) {
  const reader = (await model.doStream({ prompt })).stream.getReader();
  while (!(await reader.read()).done);
}

console.table({
  doGenerate: await measureCall((model) => model.doGenerate({ prompt }), 0, 5000),
  "doStream, 10 chunks": await measureCall(readModelStream, 10, 1000),
  "doStream, 1,000 chunks": await measureCall(readModelStream, 1000, 100),
  "doStream, 100,000 chunks": await measureCall(readModelStream, 100_000, 1),
  generateText: await measureCall((model) => generateText({ model, prompt }), 0, 300),
  "generateText, 1 MB prompt": await measureCall((model) => generateText({ model, prompt: longPrompt }), 0, 100),
  "streamText, 10 chunks": await measureCall(readSdkStream, 10, 50),
  "streamText, 1,000 chunks": await measureCall(readSdkStream, 1000, 5),
  "streamText, 30,000 chunks": await measureCall(readSdkStream, 30_000, 1),
});
