// The entry point `convex-rate-limiter/hono`.
import type { Context, MiddlewareHandler } from "hono";
import type { GetConnInfo } from "hono/conninfo";
import { createValueError } from "./core/errors.ts";
import { validateCallbacks, validateKnownFields } from "./core/validation.ts";
import { withHeaders } from "./http/response.ts";
import {
  isAllowed,
  stagesByMiddleware,
  type ClientInfo,
  type MiddlewareFn,
  type RateLimitMiddleware,
} from "./standalone/middleware/fetch.ts";

export { RATE_LIMIT_HEADERS } from "./http/headers.ts";
export {
  createIpRateLimiter,
  createRouteRateLimiter,
  type RateLimiterMiddlewareOptions,
  type RateLimitMiddleware,
} from "./standalone/middleware/fetch.ts";

/** The `info` that the middleware's callbacks receive. */
export type HonoInfo = ClientInfo & { context: Context };

export type HonoAdapterOptions = {
  /** The runtime's `getConnInfo`, which supplies the client's address. Node does not require it. */
  getConnInfo?: GetConnInfo;
};

/**
 * Converts Fetch middleware to Hono middleware.
 *
 * @param middleware The result of `createIpRateLimiter` or `createRouteRateLimiter`.
 * @param options `getConnInfo`, for a runtime other than Node.
 * @returns A handler for `app.use`, with the middleware's `resetKey`.
 * @throws `RATE_INVALID_CONFIG` if an argument is invalid.
 */
export function createHonoAdapter(
  middleware: RateLimitMiddleware<HonoInfo>,
  options?: HonoAdapterOptions,
): MiddlewareHandler & Pick<RateLimitMiddleware, "resetKey">;
export function createHonoAdapter(middleware: MiddlewareFn<HonoInfo>, options?: HonoAdapterOptions): MiddlewareHandler;
export function createHonoAdapter(
  middleware: MiddlewareFn<HonoInfo> & Partial<Pick<RateLimitMiddleware, "resetKey">>,
  options: HonoAdapterOptions = {},
): MiddlewareHandler {
  if (typeof middleware !== "function") {
    throw createValueError(
      "middleware",
      "must be the result of createIpRateLimiter or createRouteRateLimiter",
      middleware,
    );
  }
  validateKnownFields("options", options, ["getConnInfo"]);
  const { getConnInfo } = options;
  validateCallbacks({ getConnInfo });

  const stages = stagesByMiddleware.get(middleware);

  const handler: MiddlewareHandler = async (context, next) => {
    const ip = getConnInfo ? getConnInfo(context).remote.address : context.env?.incoming?.socket?.remoteAddress;
    const request = context.req.raw;
    const info = { ip, context };
    const outcome = stages?.limiter.checkRequest(request, info);
    // The common case. The promises of the general one would take a quarter of the middleware's time.
    if (isAllowed(outcome) && !outcome.refund) {
      await next();
      return replaceResponse(context, withHeaders(context.res, outcome, stages!.limiter.formats, outcome.now));
    }
    let hasCalledNext = false;
    const runHandler = (): Promise<Response> => {
      hasCalledNext = true;
      return next().then(() => context.res);
    };
    const response = await (stages?.respond(outcome, request, runHandler, info) ??
      middleware(request, runHandler, info));
    // `newResponse` keeps the headers that earlier middleware set with `context.header`.
    return hasCalledNext ? replaceResponse(context, response) : context.newResponse(response.body, response);
  };
  return Object.assign(handler, { resetKey: middleware.resetKey });
}

function replaceResponse(context: Context, response: Response): void {
  if (response === context.res || !context.finalized) return;
  // The setter would copy the old response's headers over the new one's.
  context.res = undefined;
  context.res = response;
}
