// Runs the samples in docs/guides/ai-sdk.md against the real packages.
import { setTimeout } from "node:timers/promises";
import { abortStream, Agent, createThread, listStreams } from "@convex-dev/agent";
import agentTest from "@convex-dev/agent/test";
import { MockLanguageModelV4 } from "ai/test";
import { componentsGeneric } from "convex/server";
import { afterEach, expect, test, vi } from "vitest";
import {
  createFinishPart,
  createPartStream,
  createResponse,
  createStreamingModel,
  createTextParts,
  createUsage,
  keepStreamOpen,
} from "../../support/languageModel.ts";
import { createPageApp } from "../pageApp.ts";

const app = await createPageApp("docs/guides/ai-sdk.md");
const { limiter } = await app.importModule("convex/limits.ts");
const components = componentsGeneric();
/** The prompt is estimated at 100 tokens, and each delta at 10. */
const ARGS = { tenantId: "acme", userId: "user", prompt: "p".repeat(400) };
const DELTA = "word ".repeat(8);

// With latency, an action that does not wait for the settlement ends before it.
const settleAll = limiter.settleAll.bind(limiter);
limiter.settleAll = async (...args) => {
  await setTimeout(100);
  return settleAll(...args);
};

afterEach(() => void vi.unstubAllGlobals());

const getCharges = (t) =>
  t.query(async (ctx) => [
    1_000_000 - (await limiter.peek(ctx, "tokens", { tenantId: "acme", key: "org" })).remaining,
    50_000 - (await limiter.peek(ctx, "seat", { tenantId: "acme", key: "user" })).remaining,
  ]);

async function openThread(stream) {
  const t = app.createBackend();
  agentTest.register(t);
  vi.stubGlobal("providerModel", createStreamingModel(stream));
  vi.stubGlobal("agent", new Agent(components.agent, { name: "support", languageModel: new MockLanguageModelV4() }));
  return { t, threadId: await t.mutation((ctx) => createThread(ctx, components.agent)) };
}

test("ask charges the reported usage to the tenant and the user", async () => {
  const t = app.createBackend();
  vi.stubGlobal("providerModel", new MockLanguageModelV4({ doGenerate: createResponse(createUsage(120, 30)) }));
  expect(await t.action(app.api.chat.ask, ARGS)).toBe("Hello");
  expect(await getCharges(t)).toEqual([150, 150]);
});

test("streamAnswer charges the prompt and the streamed text after an abort", async () => {
  const t = app.createBackend();
  const { streamAnswer } = await app.importModule("convex/chat.ts");
  vi.stubGlobal("providerModel", createStreamingModel(createPartStream(createTextParts([DELTA]), keepStreamOpen)));
  await t.action(async (ctx) => {
    const controller = new AbortController();
    const { textStream } = streamAnswer(ctx, ARGS.tenantId, ARGS.userId, ARGS.prompt, controller.signal);
    for await (const _ of textStream) controller.abort();
  });
  expect(await getCharges(t)).toEqual([110, 110]);
});

test("an agent's reply is charged its reported usage", async () => {
  const parts = [...createTextParts([DELTA]), { type: "text-end", id: "text" }, createFinishPart(createUsage(120, 30))];
  const { t, threadId } = await openThread(createPartStream(parts));
  await t.action(app.api.support.reply, { ...ARGS, threadId });
  expect(await getCharges(t)).toEqual([150, 150]);
});

test("an agent's reply that abortStream stops is charged the prompt and the streamed text", async () => {
  let deltaCount = 1;
  async function emitDelta(controller) {
    await setTimeout(20);
    controller.enqueue({ type: "text-delta", id: "text", delta: DELTA });
    deltaCount++;
  }
  const { t, threadId } = await openThread(createPartStream(createTextParts([DELTA]), emitDelta));
  const reply = t.action(app.api.support.reply, { ...ARGS, threadId });
  const findStream = async () => (await t.query((ctx) => listStreams(ctx, components.agent, { threadId })))[0];
  const { streamId } = await vi.waitUntil(findStream, { timeout: 60_000 });
  await t.mutation((ctx) => abortStream(ctx, components.agent, { streamId, reason: "Stop" }));
  await Promise.allSettled([reply]);
  expect(await getCharges(t)).toEqual([100 + deltaCount * 10, 100 + deltaCount * 10]);
});
