// The two rate limiters under test.
import { EPOCH, localComponent, type Component } from "../../tests/support/simulator/backend.ts";
import type { Call } from "../../tests/support/simulator/load.ts";

export type LimitRequest = {
  key: string;
  limit: number;
  window: number;
  algorithm: "fixed-window" | "sliding-window" | "token-bucket";
  refill?: "interval";
  cost?: number;
  shards?: number;
  hold?: boolean;
};

export type Subject = {
  component: Component;
  /** @throws UnsupportedError */
  createCall(request: LimitRequest): Call;
  isAllowed(value: { allowed?: boolean; ok?: boolean } | undefined): boolean;
};

/** The subject lacks a feature that the workload uses. */
export class UnsupportedError extends Error {}

export const localSubject: Subject = {
  component: localComponent,
  createCall: (request) => ["rateLimits:checkRateLimit", request],
  isAllowed: (value) => value?.allowed === true,
};

const peerConfigUrl = import.meta.resolve("@convex-dev/rate-limiter/convex.config.js");
const importPeerModule = (name: string): Promise<{ default: unknown }> => import(new URL(name, peerConfigUrl).href);

export const peerSubject: Subject = {
  component: {
    schema: (await importPeerModule("schema.js")).default,
    modules: { lib: await importPeerModule("lib.js") },
  },
  createCall({ key, limit, window, algorithm, refill, cost = 1, shards, hold }) {
    // It throws on a cost above the capacity of one shard.
    if (algorithm === "sliding-window" || refill || hold || cost > limit / (shards ?? 1)) throw new UnsupportedError();
    const start = algorithm === "fixed-window" ? EPOCH : undefined;
    const config = { kind: algorithm.replace("-", " "), rate: limit, period: window, shards, start };
    return ["lib:rateLimit", { name: "api", key, count: cost, config }];
  },
  isAllowed: (value) => value?.ok === true,
};
