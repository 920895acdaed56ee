import { anyApi, internalMutationGeneric } from "convex/server";
import { RateLimiter } from "../../src/index.ts";
import { Backend } from "./simulator/backend.ts";

/** A function reference for `onThreshold`. Its calls appear in `backend.appCalls`. */
export const NOTIFY_USAGE = anyApi.billing.notifyUsage;

/** Runs an app on the simulator, with one mutation that calls a method of its `RateLimiter`. */
export function createSimulatedApp(limits, limiterOptions = {}, simulationOptions = {}) {
  const limiter = new RateLimiter(anyApi, limits, limiterOptions);
  const callMethod = internalMutationGeneric({
    args: undefined,
    handler: (ctx, { method, args }) => limiter[method](ctx, ...args),
  });
  const backend = new Backend({ ...simulationOptions, appModules: { app: { callMethod } } });

  /** Returns the simulator's path and arguments for `limiter[method](ctx, ...args)`. */
  const createCall = (method, ...args) => ["app:callMethod", { method, args }];

  return {
    backend,
    createCall,
    /** Queues `limiter[method](ctx, ...args)` at the current virtual time. `backend.drain` throws its error. */
    submit(method, args, onOutcome) {
      backend.submit(backend.now, ...createCall(method, ...args), (outcome) => {
        if (outcome.error) throw outcome.error;
        onOutcome(outcome);
      });
    },
    /** Runs `limiter[method](ctx, ...args)` to completion, and returns its `Outcome`. */
    call: (method, ...args) => backend.call(...createCall(method, ...args)),
    schedulePurge: () => backend.schedule({ at: backend.now, path: "purge:run", args: {} }),
  };
}
