// Measures the time that the typed client adds to an app function. The component is a stub.
import { RateLimiter as PeerLimiter } from "@convex-dev/rate-limiter";
import { componentsGeneric } from "convex/server";
import { measure } from "mitata";
import { RateLimiter } from "../../src/index.ts";

const result = { allowed: true, remaining: 4, resetAt: 0, limit: 5, window: 60_000, holdId: "hold" };
const runStub = async (): Promise<object> => ({ ...result, ok: true, results: [result] });
const ctx = { runMutation: runStub, runQuery: runStub, runAction: runStub } as never;
const component = componentsGeneric().limiter as never;

export async function measureClientTimes(): Promise<Record<string, Record<string, number>>> {
  const times: Record<string, Record<string, number>> = {};
  for (const count of [5, 500]) {
    const createLimits = <T>(config: T): Record<string, T> =>
      Object.fromEntries(Array.from({ length: count }, (_, i) => [`limit${i}`, config]));
    const limiter = new RateLimiter(
      component,
      createLimits({ limit: 5, window: "1m", algorithm: "sliding-window" } as const),
    );
    const peer = new PeerLimiter(component, createLimits({ kind: "fixed window", rate: 5, period: 60_000 } as const));
    const [name, args] = [`limit${count - 1}`, { key: "user" }];
    const request = new Request("https://example.com/");
    const handler = async (): Promise<Response> => new Response("hello");
    const limitedHandler = limiter.http(name, args, handler);
    const calls: Record<string, () => Promise<unknown>> = {
      "the peer's limit": () => peer.limit(ctx, name, args),
      check: () => limiter.check(ctx, name, args),
      attempt: () => limiter.attempt(ctx, { name, ...args }, () => true),
      withSlot: () => limiter.withSlot(ctx, name, args, () => true),
      "a bare HTTP handler": handler,
      "the handler in limiter.http": () => limitedHandler(ctx, request),
    };
    for (const [label, call] of Object.entries(calls)) {
      (times[label] ??= {})[`µs, ${count} limits`] = Number(((await measure(call)).p50 / 1000).toPrecision(2));
    }
  }
  return times;
}
