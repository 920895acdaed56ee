import { useConvex, type ConvexReactClient, type OptionalRestArgsOrSkip } from "convex/react";
import { getFunctionName, type DefaultFunctionArgs, type FunctionReference } from "convex/server";
import { convexToJson, type Value } from "convex/values";
import { useEffect, useMemo, useSyncExternalStore } from "react";
import type { Snapshot } from "../core/snapshot.ts";
import { browserClock, ServerClock } from "./clock.ts";
import { createQuotaStore, LOADING_QUOTA, type LiveQuota } from "./quotaStore.ts";

type SnapshotQuery = FunctionReference<"query", "public", DefaultFunctionArgs, Snapshot | null>;
type ServerTimeMutation = FunctionReference<"mutation", "public", Record<string, never>, number>;

export type UseRateLimitOptions = {
  /** The cost of the request that `allowed`, `reason` and `retryAfter` describe. Defaults to 1. */
  cost?: number;
  /** The `serverTime` mutation from `limiter.watch`. Without it, the hook uses the browser's clock uncorrected. */
  serverTime?: ServerTimeMutation;
};

/**
 * Subscribes to a quota, which updates when it is consumed and as time passes. The hook enforces nothing.
 *
 * @param query The `query` from `limiter.watch`.
 * @param rest The query's arguments or `"skip"`, then the options.
 * @returns The quota. While it is loading, or if the key is null, `allowed` is false and the amounts are 0.
 * @throws The query's error, or `RATE_INVALID_CONFIG` if `cost` is not an integer from 0, during the render.
 *
 * @example
 * const { allowed, remaining } = useRateLimit(api.chat.quota, {}, { serverTime: api.chat.serverTime });
 */
export function useRateLimit<Query extends SnapshotQuery>(
  query: Query,
  ...rest: [...OptionalRestArgsOrSkip<Query>, options?: UseRateLimitOptions]
): LiveQuota;
export function useRateLimit(
  query: SnapshotQuery,
  args: DefaultFunctionArgs | "skip" = {},
  { cost, serverTime }: UseRateLimitOptions = {},
): LiveQuota {
  const client = useConvex();
  // `useQuery` would render for every new snapshot, even one that leaves the quota unchanged.
  const queryKey = JSON.stringify([getFunctionName(query), convexToJson(args as Value)]);
  const watch = useMemo(() => (args === "skip" ? undefined : client.watchQuery(query, args)), [client, queryKey]);
  const serverClock = serverTime && args !== "skip" ? getServerClock(client, serverTime) : undefined;
  useEffect(() => serverClock?.startSyncing(), [serverClock]);

  const clock = serverClock ?? browserClock;
  const { subscribe, getQuota } = useMemo(() => createQuotaStore(watch, cost, clock), [watch, cost, clock]);
  // Keeps the query subscribed while a change of `cost` replaces the store.
  useEffect(() => watch?.onUpdate(() => {}), [watch]);
  return useSyncExternalStore(subscribe, getQuota, () => LOADING_QUOTA);
}

const serverClocks = new WeakMap<ConvexReactClient, ServerClock>();

/** Returns the one clock of `client`, so that hooks that synchronize together share a request. */
function getServerClock(client: ConvexReactClient, serverTime: ServerTimeMutation): ServerClock {
  if (!serverClocks.has(client)) serverClocks.set(client, new ServerClock(() => client.mutation(serverTime, {})));
  return serverClocks.get(client)!;
}
