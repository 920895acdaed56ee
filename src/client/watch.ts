import {
  mutationGeneric,
  queryGeneric,
  type GenericDataModel,
  type GenericQueryCtx,
  type RegisteredMutation,
  type RegisteredQuery,
} from "convex/server";
import { v, type ObjectType, type PropertyValidators } from "convex/values";
import type { Snapshot } from "../core/snapshot.ts";
import { computeFields } from "./computed.ts";
import type { Computed, CounterArgs, RunQueryCtx } from "./types.ts";

/** A null key means that there is no quota to show, as before signing in. */
type WatchedArgs = Omit<CounterArgs, "key"> & { key: string | null };

export type WatchOptions<Ctx, Args extends PropertyValidators, Loaded = undefined> = {
  /** Validators of the arguments that the browser may pass. None by default; authorize whatever you accept. */
  args?: Args;
  /** Runs first, and once. The other options get its result as their third argument. Null means no quota to show. */
  load?: (ctx: Ctx, args: ObjectType<Args>) => Loaded | null | Promise<Loaded | null>;
} & Computed<WatchedArgs, [ctx: Ctx, args: ObjectType<Args>, loaded: Loaded]>;

/** Export both from a module of your app, and pass them to `useRateLimit`. */
export type Watch<Args extends PropertyValidators> = {
  query: RegisteredQuery<"public", ObjectType<Args>, Promise<Snapshot | null>>;
  serverTime: RegisteredMutation<"public", Record<string, never>, number>;
};

export function createWatch<Ctx, Args extends PropertyValidators, Loaded>(
  { args: argValidators = {} as Args, load, key, ...fields }: WatchOptions<Ctx, Args, Loaded>,
  readSnapshot: (ctx: RunQueryCtx, args: CounterArgs) => Promise<Snapshot>,
): Watch<Args> {
  const handler = async (ctx: GenericQueryCtx<GenericDataModel>, args: ObjectType<Args>): Promise<Snapshot | null> => {
    const loaded = await load?.(ctx as Ctx, args);
    if (loaded === null) return null;
    const callbackArgs: [Ctx, ObjectType<Args>, Loaded] = [ctx as Ctx, args, loaded as Loaded];
    // The key is computed before the other options, so that they may assume a signed-in user.
    const keyValue = typeof key === "function" ? await key(...callbackArgs) : key;
    if (keyValue === null) return null;
    const values = await computeFields<Omit<CounterArgs, "key">, typeof callbackArgs>(fields, ...callbackArgs);
    return readSnapshot(ctx, { ...values, key: keyValue });
  };
  return {
    query: queryGeneric({ args: argValidators, handler: handler as never }) as Watch<Args>["query"],
    // A mutation, because a query that reads the clock may be served from a cache.
    serverTime: mutationGeneric({ args: {}, returns: v.number(), handler: () => Date.now() }),
  };
}
