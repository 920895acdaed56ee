import { APICallError, generateText, jsonSchema, stepCountIs, streamText, wrapLanguageModel } from "ai";
import { MockLanguageModelV4 } from "ai/test";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { createMeterMiddleware } from "../../src/ai.ts";
import { openApp } from "../support/app.ts";
import {
  createFinishPart,
  createPartStream,
  createResponse,
  createStreamingModel,
  createTextParts,
  createUsage,
  keepStreamOpen,
} from "../support/languageModel.ts";

const LIMIT = 10_000;
const TOKENS = { name: "tokens", key: "org" };
const SEAT = { name: "seat", key: "user" };
/** A prompt that is estimated at 100 tokens. */
const CALL = { prompt: "p".repeat(400), maxOutputTokens: 8000, onError() {} };
/** Text that is estimated at 10 tokens. */
const DELTA = "d".repeat(40);
const RATE_LIMITED = { data: { code: "RATE_LIMITED" } };
const TOOLS = { lookUp: { inputSchema: jsonSchema({ type: "object" }), execute: () => "found" } };
const TOOL_CALL = { type: "tool-call", toolCallId: "call", toolName: "lookUp", input: `{"q":"${"q".repeat(32)}"}` };

beforeEach(() => void vi.useFakeTimers({ toFake: ["Date"] }));
afterEach(() => {
  vi.useRealTimers();
  vi.restoreAllMocks();
});

const createApiError = (isRetryable) =>
  new APICallError({ message: "Overloaded", isRetryable, responseHeaders: { "retry-after-ms": "0" } });

const createModel = (usage = createUsage(120, 30), content) =>
  new MockLanguageModelV4({ doGenerate: createResponse(usage, content) });

/** Runs `run` in an action, with `provider` metered. `usedTokens` is recorded on the first limit beforehand. */
function runMetered(provider, run, { limits = [TOKENS], options, usedTokens = 0, config } = {}) {
  const { t, limiter } = openApp({
    tokens: { limit: LIMIT, window: "1h", ...config },
    seat: { limit: 500, window: "1h" },
  });
  return t.action(async (actionCtx) => {
    if (usedTokens > 0) await limiter.enforce(actionCtx, "tokens", { key: "org", cost: usedTokens });
    const ctx = { ...actionCtx, runMutation: vi.fn((...args) => actionCtx.runMutation(...args)) };
    const middleware = createMeterMiddleware(ctx, limiter, limits, options);
    async function getCharge({ name, key } = TOKENS) {
      const { limit, remaining } = await limiter.peek(ctx, name, { key });
      return limit - remaining - (name === "tokens" ? usedTokens : 0);
    }
    await run({
      model: wrapLanguageModel({ model: provider, middleware }),
      getCharge,
      middleware,
      ctx,
      limiter,
      actionCtx,
    });
  });
}

describe("createMeterMiddleware with generateText", () => {
  test("charges the reported usage to every limit in two mutations", () =>
    runMetered(
      createModel(),
      async ({ model, getCharge, ctx }) => {
        expect((await generateText({ ...CALL, model, maxOutputTokens: 100 })).text).toBe("Hello");
        expect([await getCharge(TOKENS), await getCharge(SEAT)]).toEqual([150, 150]);
        expect(ctx.runMutation).toHaveBeenCalledTimes(2);
      },
      { limits: [TOKENS, SEAT] },
    ));

  test.for([
    ["no counts", createUsage(), 110],
    ["zeros", createUsage(0, 0), 110],
    ["only the input", createUsage(70), 80],
    ["only the output", createUsage(undefined, 7), 107],
    ["more than the estimate", createUsage(900, 8000), 8900],
  ])("charges a response that reports %s", ([, usage, expectedCharge]) =>
    runMetered(createModel(usage, [{ type: "text", text: DELTA }]), async ({ model, getCharge }) => {
      await generateText({ ...CALL, model });
      expect(await getCharge()).toBe(expectedCharge);
    }),
  );

  test.for([
    ["non-Latin text by its bytes", { type: "text", text: "語".repeat(400) }, 300],
    ["a 1 MB image as one file", { type: "file", mediaType: "image/png", data: new Uint8Array(1e6) }, 1000],
    ["a text file by its text", { type: "file", mediaType: "text/plain", data: { type: "text", text: DELTA } }, 10],
  ])("estimates %s", ([, part, expectedCharge]) =>
    runMetered(createModel(createUsage(), [{ type: "text", text: "" }]), async ({ model, getCharge }) => {
      await generateText({ model, messages: [{ role: "user", content: [part] }] });
      expect(await getCharge()).toBe(expectedCharge);
    }),
  );

  test("charges nothing for a call that the provider rejects", () =>
    runMetered(
      new MockLanguageModelV4({ doGenerate: () => Promise.reject(createApiError(false)) }),
      async ({ model, getCharge }) => {
        await expect(generateText({ ...CALL, model })).rejects.toThrow("Overloaded");
        expect(await getCharge()).toBe(0);
      },
    ));

  test("charges only the successful attempt of a retried call", () => {
    const doGenerate = vi.fn().mockRejectedValueOnce(createApiError(true));
    doGenerate.mockResolvedValue(createResponse(createUsage(120, 30)));
    return runMetered(new MockLanguageModelV4({ doGenerate }), async ({ model, getCharge }) => {
      await generateText({ ...CALL, model });
      expect(doGenerate.mock.calls.map(([params]) => params.maxOutputTokens)).toEqual([8000, 8000]);
      expect(await getCharge()).toBe(150);
    });
  });

  test("charges each tool step, and includes tools and their results in the estimate", () => {
    const responses = [createResponse(createUsage(3000, 20), [TOOL_CALL]), createResponse(createUsage(200, 30))];
    const provider = new MockLanguageModelV4({ doGenerate: async () => responses.shift() });
    return runMetered(provider, async ({ model, getCharge }) => {
      await generateText({ ...CALL, model, tools: TOOLS, stopWhen: stepCountIs(2) });
      const { tools, maxOutputTokens } = provider.doGenerateCalls[1];
      expect(maxOutputTokens).toBe(LIMIT - 3020 - (100 + 10 + 2) - Math.ceil(JSON.stringify(tools).length / 4));
      expect(await getCharge()).toBe(3250);
    });
  });

  test("charges the prompt of a call that is aborted while the provider works", () => {
    const controller = new AbortController();
    const doGenerate = async () => {
      controller.abort();
      throw controller.signal.reason;
    };
    return runMetered(new MockLanguageModelV4({ doGenerate }), async ({ model, getCharge }) => {
      await expect(generateText({ ...CALL, model, abortSignal: controller.signal })).rejects.toThrow("aborted");
      expect(await getCharge()).toBe(100);
    });
  });

  test("charges nothing and skips the provider for a call that is aborted during the hold", () => {
    const provider = createModel();
    return runMetered(provider, async ({ model, getCharge, ctx, actionCtx }) => {
      const controller = new AbortController();
      ctx.runMutation.mockImplementationOnce((...args) => {
        controller.abort();
        return actionCtx.runMutation(...args);
      });
      await expect(generateText({ ...CALL, model, abortSignal: controller.signal })).rejects.toThrow("aborted");
      expect([await getCharge(), provider.doGenerateCalls.length]).toEqual([0, 0]);
    });
  });

  test("settles after one write conflict", () =>
    runMetered(createModel(), async ({ model, getCharge, ctx, actionCtx }) => {
      const conflict = new Error(
        "Documents read from or written to the table changed while this mutation was being run",
      );
      ctx.runMutation.mockImplementationOnce(actionCtx.runMutation).mockRejectedValueOnce(conflict);
      await generateText({ ...CALL, model });
      expect(await getCharge()).toBe(150);
    }));

  test("returns the response, logs, and keeps the estimate when settling fails", () =>
    runMetered(createModel(), async ({ model, getCharge, limiter }) => {
      const logError = vi.spyOn(console, "error").mockImplementation(() => {});
      vi.spyOn(limiter, "settleAll").mockRejectedValue(new Error("Unavailable"));
      expect((await generateText({ ...CALL, model })).text).toBe("Hello");
      expect(logError).toHaveBeenCalledOnce();
      expect(await getCharge()).toBe(8100);
    }));
});

describe("createMeterMiddleware near the limit", () => {
  test.for([
    ["what remains", { usedTokens: 3000 }, 8000, 6900],
    ["the smallest of several limits", { usedTokens: 3000, limits: [TOKENS, SEAT] }, 8000, 400],
    ["the capacity", {}, 50_000, 9900],
    ["one token", { usedTokens: 9899 }, 8000, 1],
    ["what remains when it is omitted", { usedTokens: 9000 }, undefined, 900],
    ["no value when it is omitted and the default is within the quota", {}, undefined, undefined],
    ["its own value under a shadow limit", { config: { shadow: true } }, 50_000, 50_000],
    [
      "what remains despite maxWait",
      { usedTokens: 3000, config: { algorithm: "token-bucket", maxWait: "1h" } },
      8000,
      6900,
    ],
    ["what computeCost affords", { options: { computeCost: (u) => u.inputTokens + u.outputTokens * 5 } }, 8000, 1980],
    ["what estimateCost affords", { options: { estimateCost: (p) => 4000 + p.maxOutputTokens } }, 8000, 6000],
  ])("sets maxOutputTokens to %s", ([, setup, maxOutputTokens, expectedTokens]) => {
    const provider = createModel();
    const run = async ({ model }) => {
      await generateText({ ...CALL, model, maxOutputTokens });
      expect(provider.doGenerateCalls.map((params) => params.maxOutputTokens)).toEqual([expectedTokens]);
    };
    return runMetered(provider, run, setup);
  });

  test("throws RATE_LIMITED with the prompt's retryAfter, and charges nothing, when the prompt exceeds quota", () => {
    const provider = createModel();
    const run = async ({ model, getCharge }) => {
      await expect(generateText({ ...CALL, model, maxOutputTokens: 50_000 })).rejects.toMatchObject({
        data: { code: "RATE_LIMITED", name: "tokens", reason: "limit", retryAfter: 3_600_000 },
      });
      expect([await getCharge(TOKENS), await getCharge(SEAT), provider.doGenerateCalls.length]).toEqual([0, 0, 0]);
    };
    return runMetered(provider, run, { usedTokens: 9900, limits: [SEAT, TOKENS] });
  });

  test("throws RATE_LIMITED after one mutation when a constant estimateCost exceeds quota", () =>
    runMetered(
      createModel(),
      async ({ model, ctx }) => {
        await expect(generateText({ ...CALL, model })).rejects.toMatchObject(RATE_LIMITED);
        expect(ctx.runMutation).toHaveBeenCalledOnce();
      },
      { usedTokens: 9900, options: { estimateCost: () => 500 } },
    ));

  test("halves the estimate when a refusal's approximate remaining is too high", () => {
    const provider = createModel();
    return runMetered(provider, async ({ model, limiter }) => {
      const refusal = { allowed: false, remaining: 9000, approximate: true };
      vi.spyOn(limiter, "checkAll").mockResolvedValueOnce({ allowed: false, results: [refusal] });
      await generateText({ ...CALL, model });
      expect(provider.doGenerateCalls[0].maxOutputTokens).toBe(8100 / 2 - 100);
    });
  });

  test("allows exactly the limit to 20 concurrent calls that each use their maximum", () => {
    const doGenerate = async ({ maxOutputTokens }) => createResponse(createUsage(100, maxOutputTokens));
    return runMetered(new MockLanguageModelV4({ doGenerate }), async ({ model }) => {
      const calls = Array.from({ length: 20 }, () => generateText({ ...CALL, model, maxOutputTokens: 2900 }));
      const outcomes = await Promise.allSettled(calls);
      expect(outcomes.flatMap(({ value }) => value?.usage.totalTokens ?? [])).toEqual([3000, 3000, 3000, 1000]);
      expect(outcomes.at(-1).reason).toMatchObject(RATE_LIMITED);
    });
  });

  test("holds credits after the window's quota, and returns the unused ones", () => {
    const provider = createModel();
    const run = async ({ model, ctx, limiter }) => {
      await limiter.grantCredits(ctx, "tokens", { key: "org", amount: 1000, idempotencyKey: "order" });
      await generateText({ ...CALL, model });
      expect(provider.doGenerateCalls[0].maxOutputTokens).toBe(950);
      expect(await limiter.peek(ctx, "tokens", { key: "org" })).toMatchObject({ remaining: 900, credits: 900 });
    };
    return runMetered(provider, run, { usedTokens: 9950, config: { credits: true } });
  });
});

describe("createMeterMiddleware with streamText", () => {
  const textParts = createTextParts([DELTA, DELTA]);
  const errorPart = { type: "error", error: new Error("Failed") };
  const failStream = (controller) => controller.error(new Error("Disconnected"));
  const toolInputParts = [
    { type: "tool-input-start", id: "call", toolName: "lookUp" },
    { type: "tool-input-delta", id: "call", delta: TOOL_CALL.input },
  ];

  test.for([
    ["finishes", [...textParts, createFinishPart(createUsage(120, 30))], undefined, 150],
    ["finishes without usage", [...textParts, createFinishPart(createUsage())], undefined, 120],
    ["closes without a finish part", textParts, undefined, 120],
    ["reports an error before any output", [errorPart, createFinishPart(createUsage(), "error")], undefined, 0],
    ["reports an error after output", [...textParts, errorPart], undefined, 120],
    ["continues after an error", [errorPart, ...textParts, createFinishPart(createUsage(120, 30))], undefined, 150],
    ["disconnects before any output", [], failStream, 0],
    ["disconnects after output", textParts, failStream, 120],
    ["has a tool call without deltas", [TOOL_CALL], undefined, 110],
    ["has a tool call with deltas", [...toolInputParts, TOOL_CALL], undefined, 110],
  ])("settles a stream that %s before its consumer ends", ([, parts, endStream, expectedCharge]) =>
    runMetered(createStreamingModel(createPartStream(parts, endStream)), async ({ model, getCharge }) => {
      await streamText({ ...CALL, model }).consumeStream();
      expect(await getCharge()).toBe(expectedCharge);
    }),
  );

  test("delivers every part that preceded a disconnection to a late reader, and then the error", () =>
    runMetered(createStreamingModel(createPartStream(textParts, failStream)), async ({ model, middleware }) => {
      const reader = (await model.doStream({ prompt: [] })).stream.getReader();
      await middleware.waitForSettlement();
      for (const part of textParts) expect((await reader.read()).value).toBe(part);
      await expect(reader.read()).rejects.toThrow("Disconnected");
    }));

  test("charges the prompt and the streamed text of an aborted stream", () =>
    runMetered(
      createStreamingModel(createPartStream(textParts, keepStreamOpen)),
      async ({ model, getCharge, middleware }) => {
        const controller = new AbortController();
        const onAbort = middleware.waitForSettlement;
        const { textStream } = streamText({ ...CALL, model, abortSignal: controller.signal, onAbort });
        for await (const _ of textStream) controller.abort();
        expect(await getCharge()).toBe(120);
      },
    ));

  test("cancels the provider's stream and settles once when the consumer cancels", () => {
    const cancel = vi.fn();
    const source = new ReadableStream({ start: (controller) => controller.enqueue(textParts[1]), cancel });
    return runMetered(createStreamingModel(source), async ({ model, getCharge, ctx }) => {
      const reader = (await model.doStream({ prompt: [] })).stream.getReader();
      await reader.read();
      await reader.cancel("stop");
      expect(cancel).toHaveBeenCalledWith("stop");
      expect(await getCharge()).toBe(10);
      expect(ctx.runMutation).toHaveBeenCalledTimes(2);
    });
  });

  test("charges the reported usage of a stream that is never read", () => {
    const parts = [...createTextParts(Array(1000).fill(DELTA)), createFinishPart(createUsage(120, 3000))];
    return runMetered(createStreamingModel(createPartStream(parts)), async ({ model, getCharge, middleware }) => {
      await model.doStream({ prompt: [] });
      await middleware.waitForSettlement();
      expect(await getCharge()).toBe(3120);
    });
  });

  test("settles each hold before the next attempt or tool step", () => {
    const provider = createStreamingModel(
      createPartStream([{ type: "error", error: createApiError(true) }], keepStreamOpen),
      createPartStream([TOOL_CALL, createFinishPart(createUsage(120, 20), "tool-calls")]),
      createPartStream([...textParts, createFinishPart(createUsage(200, 30))]),
    );
    return runMetered(provider, async ({ model, getCharge }) => {
      expect(await streamText({ ...CALL, model, tools: TOOLS, stopWhen: stepCountIs(2) }).text).toBe(DELTA + DELTA);
      expect(provider.doStreamCalls.map((params) => params.maxOutputTokens)).toEqual([8000, 8000, 8000]);
      expect(await getCharge()).toBe(370);
    });
  });

  test("passes RATE_LIMITED to onError when the prompt exceeds quota", () =>
    runMetered(
      createStreamingModel(),
      async ({ model, middleware }) => {
        const onError = vi.fn();
        await streamText({ ...CALL, model, onError }).consumeStream();
        await middleware.waitForSettlement();
        expect(onError.mock.calls).toMatchObject([[{ error: RATE_LIMITED }]]);
      },
      { usedTokens: LIMIT },
    ));
});

test("getChargedCost sums the settled calls and the estimate of an unsettled one", () => {
  const provider = createStreamingModel(
    createPartStream([createFinishPart(createUsage(120, 30))]),
    createPartStream([], keepStreamOpen),
  );
  return runMetered(provider, async ({ model, middleware }) => {
    await streamText({ ...CALL, model }).consumeStream();
    const { stream } = await model.doStream({ prompt: [], maxOutputTokens: 500 });
    expect(middleware.getChargedCost()).toBe(650);
    await stream.cancel();
    expect(middleware.getChargedCost()).toBe(150);
  });
});

describe("createMeterMiddleware options", () => {
  test("computeCost receives cached tokens, and its fraction is rounded up", () =>
    runMetered(
      createModel(createUsage(120, 30, 101)),
      async ({ model, getCharge }) => {
        await generateText({ ...CALL, model });
        expect(await getCharge()).toBe(60);
      },
      { options: { computeCost: (usage) => usage.inputTokens - usage.cacheReadTokens * 0.9 + usage.outputTokens } },
    ));

  test.for([
    [{ limits: [] }, "limits must contain at least one limit"],
    [{ limits: [{ ...TOKENS, cost: 1 }] }, 'limits[0] has no field "cost"'],
    [{ limits: [{ name: "token", key: "org" }] }, "name must be one of"],
    [{ options: { estimate: () => 1 } }, 'options has no field "estimate"'],
    [{ options: { estimateCost: 500 } }, "estimateCost must be a function; received a number"],
    [{ options: { computeCost: () => NaN } }, "computeCost must return a number from 0 to 1000000000000; received NaN"],
  ])("rejects invalid input before it calls the provider: $1", async ([setup, message]) => {
    const provider = createModel();
    await expect(runMetered(provider, ({ model }) => generateText({ ...CALL, model }), setup)).rejects.toMatchObject({
      data: { code: "RATE_INVALID_CONFIG", message: expect.stringContaining(message) },
    });
    expect(provider.doGenerateCalls).toEqual([]);
  });
});
