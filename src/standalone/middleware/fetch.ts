// Middleware for any server that uses Request and Response.
import { createConfigError, createValueError, withFieldPath } from "../../core/errors.ts";
import {
  isRecord,
  validateCallbacks,
  validateInteger,
  validateKnownFields,
  validateName,
} from "../../core/validation.ts";
import { getForwardedAddress } from "../../http/ip.ts";
import { createRefusalResponse, toResponse, withHeaders } from "../../http/response.ts";
import { createRouteMatcher, getRouteField } from "../../http/routeMatcher.ts";
import { toRateLimitResult, type BackendDecision, type ConfiguredLimit } from "../backend.ts";
import type { Storage } from "../createBackend.ts";
import { logListenerError, reportDiagnostic } from "../logging.ts";
import { parseConfig, validateStorageName } from "../options.ts";
import { MemoryStorage } from "../storage/memoryStorage.ts";
import type { RateLimitConfig, RateLimitResult } from "../types.ts";
import {
  COMMON_FIELDS,
  RequestLimiter,
  type CommonMiddlewareOptions,
  type MiddlewareOutcome,
  type RequestCallback,
  type ServerAdapter,
} from "./requestLimiter.ts";

/** The facts about a request that a `Request` does not contain. */
export type ClientInfo = {
  /** The address of the other end of the connection. */
  ip?: string;
};

/** Calls `next` for an allowed request, and returns the response to send. */
export type MiddlewareFn<Info extends ClientInfo = ClientInfo> = (
  request: Request,
  next: () => Promise<Response>,
  info?: Info,
) => Promise<Response>;

export type RateLimitMiddleware<Info extends ClientInfo = ClientInfo> = MiddlewareFn<Info> & {
  /**
   * Restores the full quota of one client.
   *
   * @param key The client's address, or what `keyExtractor` returns for it.
   * @param route For `createRouteRateLimiter`, one route as written in `routes`. The default is every route.
   */
  resetKey: (key: string, route?: string) => Promise<void>;
};

export type RateLimiterMiddlewareOptions<Info extends ClientInfo = ClientInfo> = CommonMiddlewareOptions<
  Request,
  Info
> & {
  /** Returns the key that identifies the client. The default is the key of the client's address. */
  keyExtractor?: RequestCallback<Request, Info, string | null | undefined>;
  /** Called for each refusal. It may return a Response to send instead of the 429. If it throws, the 429 is sent. */
  onLimited?: (result: RateLimitResult, request: Request, info: Info) => unknown;
  /** Classifies a response for `skipSuccessfulRequests` and `skipFailedRequests`. */
  isSuccessful?: (request: Request, response: Response, info: Info) => boolean | PromiseLike<boolean>;
  /** The number of your own proxies that append to `X-Forwarded-For`. With the default of 0 the header is ignored. */
  trustedProxies?: number;
};

/** The two halves of one limit's middleware, for route tables and adapters that run them separately. */
type MiddlewareStages<Info> = {
  limiter: RequestLimiter<Request, Info>;
  respond(
    this: void,
    outcome: MiddlewareOutcome | Promise<MiddlewareOutcome>,
    request: Request,
    next: () => Promise<Response>,
    info: Info,
  ): Promise<Response>;
};

export const stagesByMiddleware = new WeakMap<object, MiddlewareStages<ClientInfo>>();

const OPTION_FIELDS = [...COMMON_FIELDS, "keyExtractor", "onLimited", "trustedProxies"];
const MAX_TRUSTED_PROXIES = 32;

/**
 * Creates middleware that applies one limit to each client.
 *
 * @param config The limit. With a `storage` it requires an `id`.
 * @param storage Where the counters are stored. The default is memory that only this middleware uses.
 * @param options The key, cost, headers, refunds and callbacks.
 * @returns Middleware of the form `(request, next, { ip })`.
 * @throws `RATE_INVALID_CONFIG` if an argument is invalid.
 */
export function createIpRateLimiter<Info extends ClientInfo = ClientInfo>(
  config: RateLimitConfig,
  storage?: Storage,
  options: RateLimiterMiddlewareOptions<Info> = {},
): RateLimitMiddleware<Info> {
  const base = parseMiddlewareConfig(config);
  validateStorageName("config.id", base.name, storage);
  return createMiddleware(base, storage, options);
}

/**
 * Creates middleware that applies the limit of the most specific matching route. Other requests are not counted.
 * The most specific route with `shadow` counts in addition.
 *
 * @param routes Limits by route, such as `"/login"`, `"POST /users/:id"` or `"/api/*"`.
 * @param storage Where the counters are stored. The default is memory that only this middleware uses.
 * @param options The key, cost, headers, refunds and callbacks.
 * @returns Middleware of the form `(request, next, { ip })`.
 * @throws `RATE_INVALID_CONFIG` if an argument is invalid. The message names the route.
 */
export function createRouteRateLimiter<Info extends ClientInfo = ClientInfo>(
  routes: Record<string, RateLimitConfig>,
  storage: Storage = new MemoryStorage(),
  options: RateLimiterMiddlewareOptions<Info> = {},
): RateLimitMiddleware<Info> {
  const entries = isRecord(routes) ? Object.entries(routes) : [];
  if (entries.length === 0) throw createConfigError("routes", "must be an object with at least one route");
  const middlewareByRoute = new Map<string, RateLimitMiddleware<Info>>();
  for (const [route, config] of entries) {
    const field = getRouteField(route);
    const base = withFieldPath(field, () => parseMiddlewareConfig(config));
    base.name ??= validateName(`${field}, which has no id,`, route);
    middlewareByRoute.set(route, createMiddleware(base, storage, options));
  }
  const [findEnforced, findShadow] = [false, true].map((isShadow) =>
    createRouteMatcher([...middlewareByRoute].filter(([route]) => Boolean(routes[route]!.shadow) === isShadow)),
  );
  const middleware: MiddlewareFn<Info> = async (request, next, info = {} as Info) => {
    // The checks are concurrent, so that they end within one storage `timeout`.
    const checks = await Promise.all(
      [...findEnforced!(request), ...findShadow!(request)].map(async (routeMiddleware) => {
        const { limiter, respond } = stagesByMiddleware.get(routeMiddleware)!;
        return { respond, outcome: await limiter.checkRequest(request, info) };
      }),
    );
    // A refusal responds last, so that the skip options apply to every route that consumed.
    const stack = checks.toSorted((a, b) => Number(isAllowed(b.outcome)) - Number(isAllowed(a.outcome)));
    const runFrom = (index: number): Promise<Response> =>
      stack[index]?.respond(stack[index].outcome, request, () => runFrom(index + 1), info) ?? next();
    return runFrom(0);
  };

  async function resetKey(key: string, route?: string): Promise<void> {
    if (route !== undefined && !middlewareByRoute.has(route)) {
      throw createValueError("route", "must be one of the keys of routes", route);
    }
    const selectedRoutes = route === undefined ? [...middlewareByRoute.keys()] : [route];
    await Promise.all(selectedRoutes.map((selectedRoute) => middlewareByRoute.get(selectedRoute)!.resetKey(key)));
  }
  return Object.assign(middleware, { resetKey });
}

export function isAllowed(
  outcome: MiddlewareOutcome | Promise<MiddlewareOutcome>,
): outcome is BackendDecision & { allowed: true } {
  return outcome !== undefined && "allowed" in outcome && outcome.allowed;
}

function parseMiddlewareConfig(config: RateLimitConfig): ConfiguredLimit {
  const base = parseConfig("config", config);
  if (base.maxWait === undefined) return base;
  throw createConfigError("maxWait", "cannot be used in middleware, which does not delay requests");
}

/** Returns a copy of `response`, and calls `listener` when its body ends, fails or is cancelled. */
function onBodyEnd(response: Response, listener: () => unknown): Response {
  // With this buffer, a body of one chunk ends even if nothing reads it.
  const { readable, writable } = new TransformStream(undefined, undefined, { highWaterMark: 2 });
  response.body!.pipeTo(writable).then(listener, listener);
  return new Response(readable, response);
}

function createServerAdapter(trustedProxies: number): ServerAdapter<Request, ClientInfo> {
  return {
    getUrlAndHeaders: (request) => request,
    getPeerAddress: (_request, { ip }) => ip,
    getClientAddress: (request, { ip }) => getForwardedAddress(request, trustedProxies) ?? (ip || undefined),
    proxyHint: "Set trustedProxies to the number of your proxies that append to X-Forwarded-For.",
    keyHint: "pass { ip } to the middleware or getConnInfo to createHonoAdapter, or set trustedProxies or keyExtractor",
  };
}

function createMiddleware<Info extends ClientInfo>(
  base: ConfiguredLimit,
  storage: Storage | undefined,
  options: RateLimiterMiddlewareOptions<Info>,
): RateLimitMiddleware<Info> {
  validateKnownFields("options", options, OPTION_FIELDS);
  const { keyExtractor, onLimited, isSuccessful, trustedProxies = 0, logger } = options;
  validateCallbacks({ keyExtractor, onLimited });
  const server = createServerAdapter(validateInteger("trustedProxies", trustedProxies, 0, MAX_TRUSTED_PROXIES));
  const limiter = new RequestLimiter<Request, Info>(options, { server, base, storage, getKey: keyExtractor });

  function sendRefusal(refusal: BackendDecision, request: Request, info: Info): Promise<Response> {
    return createRefusalResponse(
      refusal,
      () => onLimited?.(toRateLimitResult(refusal), request, info),
      (error) =>
        logger
          ? logListenerError(error, logger)
          : reportDiagnostic("listener-failure", "onLimited threw (pass a logger to receive each error)"),
    );
  }

  async function runRefundable(
    decision: BackendDecision,
    request: Request,
    next: () => Promise<Response>,
    info: Info,
  ): Promise<Response> {
    const refundIfSkipped = (
      { status, headers }: { status: number; headers?: Headers },
      classifyResponse?: () => unknown,
    ): Promise<void> =>
      limiter.refundIfSkipped(
        decision,
        request.signal.aborted ? undefined : { request, status, headers, isSuccessful: classifyResponse },
      );
    let response: Response;
    try {
      response = await next();
    } catch (error) {
      // A handler that threw has failed, whatever `isSuccessful` would return.
      await refundIfSkipped({ status: 500 });
      throw error;
    }
    // Servers discard the body for a HEAD request or a closed connection, and may not cancel it.
    if (limiter.limitsConcurrency && response.body && request.method !== "HEAD" && !request.signal.aborted) {
      return onBodyEnd(response, () => limiter.refundIfSkipped(decision));
    }
    await refundIfSkipped(response, isSuccessful?.bind(undefined, request, response, info));
    return response;
  }

  const respond: MiddlewareStages<Info>["respond"] = async (pendingOutcome, request, next, info) => {
    const outcome = pendingOutcome instanceof Promise ? await pendingOutcome : pendingOutcome;
    if (outcome === undefined) return next();
    if ("status" in outcome) return toResponse(outcome);
    let response: Response;
    if (!outcome.allowed) response = await sendRefusal(outcome, request, info);
    else response = await (outcome.refund ? runRefundable(outcome, request, next, info) : next());
    return withHeaders(response, outcome, limiter.formats, outcome.now);
  };
  const middleware: MiddlewareFn<Info> = async (request, next, info = {} as Info) =>
    await respond(limiter.checkRequest(request, info), request, next, info);
  stagesByMiddleware.set(middleware, { limiter, respond } as MiddlewareStages<ClientInfo>);
  return Object.assign(middleware, { resetKey: (key: string) => limiter.resetKey(key) });
}
