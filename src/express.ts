// The entry point `convex-rate-limiter/express`, for Express 4 and 5.
import type { NextFunction, Request, Response } from "express";
import { parseDuration, type Duration } from "./core/duration.ts";
import { createConfigError } from "./core/errors.ts";
import type { AlgorithmName } from "./core/limit.ts";
import { validateBoolean, validateCallbacks, validateKnownFields, validateName } from "./core/validation.ts";
import { writeHeaders, type HeaderMap } from "./http/headers.ts";
import { createRefusalProblem, type Problem } from "./http/response.ts";
import { toRateLimitResult, type BackendDecision } from "./standalone/backend.ts";
import type { Storage } from "./standalone/createBackend.ts";
import {
  COMMON_FIELDS,
  RequestLimiter,
  type CommonMiddlewareOptions,
  type MiddlewareOutcome,
  type RequestCallback,
  type ServerAdapter,
} from "./standalone/middleware/requestLimiter.ts";
import { parseConfig, validateStorageName } from "./standalone/options.ts";
import { MemoryStorage } from "./standalone/storage/memoryStorage.ts";
import type { RateLimitResult } from "./standalone/types.ts";

declare global {
  namespace Express {
    interface Request {
      /** The result of the last rate limiter that counted this request. */
      rateLimit?: RateLimitResult;
    }
  }
}

export type RateLimitOptions = CommonMiddlewareOptions<Request, Response> & {
  /** The number of requests allowed in each window. Required, here or in the common options. */
  limit?: number | RequestCallback<Request, Response, number>;
  /** The window, in ms or as a duration such as `"15m"`. Required, here or in the common options. */
  ms?: Duration;
  /** Returns the key that identifies the client. The default is the key of `req.ip`, which follows `trust proxy`. */
  keyFn?: RequestCallback<Request, Response, string | null | undefined>;
  /** Responds to a refusal instead of the 429. The quota headers are already set. */
  onLimit?: (req: Request, res: Response, next: NextFunction) => unknown;
  /** Classifies a response for `skipSuccessfulRequests` and `skipFailedRequests`. */
  isSuccessful?: RequestCallback<Request, Response, boolean>;
  /** The default is `"sliding-window"`. */
  algorithm?: AlgorithmName;
  /** Appears in debug lines and draft headers. A `storage` requires it, to identify the counters. */
  name?: string;
  /** Where the counters are stored. The default is memory that only this middleware uses. */
  storage?: Storage;
  /** Prints each decision with its key and history. */
  debug?: boolean;
  /** The expected requests per second, which sets how often expired keys are deleted. Measured by default. */
  qps?: number;
};

export type RateLimitHandler = {
  // Generic, so that Express still infers a route's `params` for the handlers that follow.
  <Params>(req: Request<Params>, res: Response, next: NextFunction): unknown;
  /**
   * Restores the full quota of one client.
   *
   * @param key The client's address, or what `keyFn` returns for it.
   */
  resetKey: (key: string) => Promise<void>;
};

const OPTION_FIELDS = [
  "limit",
  "ms",
  "keyFn",
  "onLimit",
  "algorithm",
  "name",
  "storage",
  "debug",
  "qps",
  ...COMMON_FIELDS,
];

/** With a `limit` callback, the limit of the CORS preflights on which it fails. */
const FALLBACK_PREFLIGHT_LIMIT = 100;

const EXPRESS_SERVER: ServerAdapter<Request, Response> = {
  getUrlAndHeaders: (req) => ({ url: req.originalUrl, headers: req }),
  getPeerAddress: (req) => req.socket.remoteAddress,
  getClientAddress: (req) => req.ip,
  trustsAnyProxy: (req) => req.app.get("trust proxy") === true,
  proxyHint: 'Call app.set("trust proxy", n) with the number of your proxies that append to X-Forwarded-For.',
  keyHint: 'the connection is closed or is a Unix socket, which requires "trust proxy" or keyFn',
};

/**
 * Creates a middleware factory.
 *
 * @param commonOptions The defaults for each middleware.
 * @returns A function that creates middleware from its own options. Each middleware has its own counters.
 * @throws `RATE_INVALID_CONFIG`, from either call, if an option is invalid.
 * @example
 * app.use(rateLimit({ ms: "1m" })({ limit: 100 }));
 */
function rateLimit(commonOptions: RateLimitOptions = {}): (options?: RateLimitOptions) => RateLimitHandler {
  validateKnownFields("options", commonOptions, OPTION_FIELDS);
  return (options = {}, ...extraArgs: unknown[]) => {
    if (typeof extraArgs[1] === "function") {
      throw createConfigError("rateLimit(common)", "is a middleware factory; use rateLimit(common)(options)");
    }
    validateKnownFields("options", options, OPTION_FIELDS);
    const definedEntries = Object.entries(options).filter(([, value]) => value !== undefined);
    return createMiddleware({ ...commonOptions, ...Object.fromEntries(definedEntries) });
  };
}

function createMiddleware(options: RateLimitOptions): RateLimitHandler {
  const { onLimit = sendRefusal, isSuccessful } = options;
  validateCallbacks({ onLimit });
  const limiter = createRequestLimiter(options);

  function refundWhenDone(decision: BackendDecision, req: Request, res: Response): void {
    onHandlerEnd(res, (isFinished) => {
      const response = {
        request: req,
        status: res.statusCode,
        headers: toHeaderMap(res),
        isSuccessful: isSuccessful?.bind(undefined, req, res),
      };
      void limiter.refundIfSkipped(decision, isFinished ? response : undefined);
    });
  }

  function applyOutcome(outcome: MiddlewareOutcome, req: Request, res: Response, next: NextFunction): unknown {
    if (outcome === undefined) return next();
    if ("status" in outcome) return sendProblem(res, outcome);
    req.rateLimit = toRateLimitResult(outcome);
    if (!res.headersSent) writeHeaders(toHeaderMap(res), outcome, limiter.formats, outcome.now);
    if (!outcome.allowed) return onLimit(req, res, next);
    if (outcome.refund) refundWhenDone(outcome, req, res);
    return next();
  }

  function middleware(req: Request, res: Response, next: NextFunction): Promise<void> | undefined {
    const outcome = limiter.checkRequest(req, res);
    const completion =
      outcome instanceof Promise
        ? outcome.then((resolvedOutcome) => applyOutcome(resolvedOutcome, req, res, next))
        : applyOutcome(outcome, req, res, next);
    return completion instanceof Promise ? forwardRejection(completion, next) : undefined;
  }
  return Object.assign(middleware, { resetKey: (key: string) => limiter.resetKey(key) }) as RateLimitHandler;
}

function createRequestLimiter(options: RateLimitOptions): RequestLimiter<Request, Response> {
  const { limit, keyFn, algorithm = "sliding-window", name, storage, qps } = options;
  validateCallbacks({ keyFn });
  validateStorageName("name", name, storage);
  if (storage !== undefined && qps !== undefined) {
    throw createConfigError("qps", "cannot be combined with storage: it configures the default MemoryStorage");
  }
  const id = name === undefined ? undefined : validateName("name", name);
  const window = parseDuration("ms", options.ms);
  return new RequestLimiter(options, {
    server: EXPRESS_SERVER,
    base: parseConfig("options", {
      id,
      algorithm,
      window,
      limit: typeof limit === "function" ? FALLBACK_PREFLIGHT_LIMIT : limit!,
    }),
    getLimit: typeof limit === "function" ? limit : undefined,
    storage: storage === undefined ? new MemoryStorage({ qps }) : storage,
    getKey: keyFn,
    debug: validateBoolean("debug", options.debug),
  });
}

/** Express 4 ignores the promise that middleware returns. */
async function forwardRejection(completion: Promise<unknown>, next: NextFunction): Promise<void> {
  try {
    await completion;
  } catch (error) {
    // With a falsy argument, `next` would run the handler.
    next(error || new Error("a rate limit callback failed"));
  }
}

/**
 * Calls `listener` once: with true when the response has been sent, or with false when the connection has closed and
 * the handler has started or ended its response. A handler can still be running after "close".
 */
function onHandlerEnd(res: Response, listener: (isFinished: boolean) => void): void {
  let hasEnded = false;
  const notifyListener = (isFinished: boolean): void => {
    if (hasEnded) return;
    hasEnded = true;
    listener(isFinished);
  };
  const handleClose = (): void => {
    if (res.headersSent) return notifyListener(false);
    // A closed response emits no further events.
    for (const methodName of ["write", "end", "destroy"] as const) {
      const method = res[methodName].bind(res) as (...args: unknown[]) => never;
      res[methodName] = (...args: unknown[]) => {
        notifyListener(false);
        return method(...args);
      };
    }
  };
  if (res.closed) handleClose();
  else res.once("finish", () => notifyListener(true)).once("close", handleClose);
}

function toHeaderMap(res: Response): HeaderMap {
  return { get: (name) => res.getHeader(name)?.toString(), set: (name, value) => res.setHeader(name, value) };
}

function sendRefusal(req: Request, res: Response): void {
  sendProblem(res, createRefusalProblem(req.rateLimit!));
}

function sendProblem(res: Response, { status, headers, body }: Problem): void {
  res.status(status).set(headers).send(body);
}

// The second name makes `require` return the function itself.
export { rateLimit as default, rateLimit as "module.exports" };
