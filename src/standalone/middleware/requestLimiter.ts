// The middleware logic that is independent of the server.
import { toEntries } from "../../core/algorithms/cumulativeLog.ts";
import { createConfigError, formatType, RateLimiterError } from "../../core/errors.ts";
import { removeQuery } from "../../core/path.ts";
import type { RequestContext } from "../../core/rules/rule.ts";
import { validateContext } from "../../core/rules/validate.ts";
import { validateBoolean, validateCallbacks, validateCost, validateKey, validateLimit } from "../../core/validation.ts";
import { parseHeadersOption, type HeaderFormat, type HeaderMap, type HeadersOption } from "../../http/headers.ts";
import { ipKey, validateIpv6Subnet, type IpKeyOptions } from "../../http/ip.ts";
import { createStorageProblem, toClientProblem, type Problem } from "../../http/response.ts";
import {
  openBackend,
  type Backend,
  type BackendDecision,
  type CheckRequest,
  type ConfiguredLimit,
} from "../backend.ts";
import { assertNotInConvex } from "../convexRuntime.ts";
import { createBackend, type Storage } from "../createBackend.ts";
import { invokeListener, logIfStorageFailure, reportDiagnostic } from "../logging.ts";
import { validateClock, validateLogger } from "../options.ts";
import { MemoryStorage } from "../storage/memoryStorage.ts";
import type { Clock, LoggerLike } from "../types.ts";

/** A callback that receives `(req, res)` in Express and `(request, info)` in other servers. It may be async. */
export type RequestCallback<Req, Info, T> = (request: Req, info: Info) => T | PromiseLike<T>;

/** The options of every middleware. */
export type CommonMiddlewareOptions<Req, Info> = {
  /** Returns whether to pass a request on without counting it. */
  skip?: RequestCallback<Req, Info, boolean>;
  /** The units that a request consumes. The default is 1. */
  cost?: number | RequestCallback<Req, Info, number>;
  headers?: HeadersOption;
  /** Refunds a request whose status is 2xx, or for which `isSuccessful` returns true. */
  skipSuccessfulRequests?: boolean;
  /** Refunds a request whose status is 400 or more, or for which `isSuccessful` returns false. */
  skipFailedRequests?: boolean;
  /** The prefix length that identifies one IPv6 client in the default key. The default is 56. */
  ipv6Subnet?: number;
  clock?: Clock;
  /** Receives storage failures and diagnostics. Without it they go to the console, at most once a minute each. */
  logger?: LoggerLike;
};

export const COMMON_FIELDS = [
  "skip",
  "cost",
  "headers",
  "skipSuccessfulRequests",
  "skipFailedRequests",
  "isSuccessful",
  "ipv6Subnet",
  "clock",
  "logger",
];

/** `url` is absolute, or only a path and a query. */
type RequestUrlAndHeaders = { url: string; headers: Pick<HeaderMap, "get"> };

/** How to read one server's requests. */
export type ServerAdapter<Req, Info> = {
  getUrlAndHeaders(request: Req): RequestUrlAndHeaders;
  /** Returns the address of the other end of the connection. */
  getPeerAddress(request: Req, info: Info): string | undefined;
  /** Returns the address that a trusted proxy forwarded, or else the peer's. */
  getClientAddress(request: Req, info: Info): string | undefined;
  /** Returns whether the server accepts any `X-Forwarded-For` entry as the client's address. */
  trustsAnyProxy?(request: Req): boolean;
  /** Instructions for error messages: how to set the number of trusted proxies, and how to supply a key. */
  proxyHint: string;
  keyHint: string;
};

type RequestLimiterConfig<Req, Info> = {
  server: ServerAdapter<Req, Info>;
  base: ConfiguredLimit;
  storage: Storage | undefined;
  /** The default is the key of the client's address. */
  getKey?: RequestCallback<Req, Info, string | null | undefined>;
  /** Replaces `base.limit`. */
  getLimit?: RequestCallback<Req, Info, number>;
  debug?: boolean;
};

/** A decision, a response to send instead of running the handler, or undefined for a request that is not counted. */
export type MiddlewareOutcome = BackendDecision | Problem | undefined;

/** A response that the client received. `isSuccessful` calls the option of that name, if there is one. */
type CompletedResponse<Req> = {
  request: Req;
  status: number;
  headers?: RequestUrlAndHeaders["headers"];
  isSuccessful?: () => unknown;
};

const FORWARDING_HEADERS = ["X-Forwarded-For", "Forwarded", "X-Real-IP"];
const MAX_DEBUG_HITS = 20;

export class RequestLimiter<Req extends { method: string }, Info> {
  readonly formats: HeaderFormat[];
  /** Whether every request is refunded when its response ends. */
  readonly limitsConcurrency: boolean;
  readonly #options: CommonMiddlewareOptions<Req, Info>;
  readonly #config: RequestLimiterConfig<Req, Info>;
  readonly #backend: Backend;
  readonly #ipKeyOptions: IpKeyOptions;
  readonly #isRefundable: boolean;
  readonly #isInMemory: boolean;
  /** Such a storage can have stored rules, and reports its own failures. */
  readonly #hasOwnBackend: boolean;
  /** The cost of every request, if no option requires the asynchronous path. */
  readonly #constantCost: number | undefined;
  #isFirstRequest = true;

  constructor(
    options: CommonMiddlewareOptions<Req, Info> & { isSuccessful?: unknown },
    config: RequestLimiterConfig<Req, Info>,
  ) {
    const { skip, cost, isSuccessful, clock, logger } = options;
    const { base, storage, getKey, getLimit, debug } = config;
    validateCallbacks({ skip, isSuccessful });
    validateClock(clock);
    validateLogger(logger);
    const skipsSuccesses = validateBoolean("skipSuccessfulRequests", options.skipSuccessfulRequests);
    const skipsFailures = validateBoolean("skipFailedRequests", options.skipFailedRequests);
    this.#isRefundable = skipsSuccesses || skipsFailures;
    this.limitsConcurrency = skipsSuccesses && skipsFailures;
    if (isSuccessful && !this.#isRefundable) {
      throw createConfigError("isSuccessful", "requires skipSuccessfulRequests or skipFailedRequests");
    }
    const constantCost = typeof cost === "function" ? undefined : validateCost(cost);
    this.#hasOwnBackend = openBackend in Object(storage);
    this.#constantCost = skip || getKey || getLimit || debug || this.#hasOwnBackend ? undefined : constantCost;
    const formats = parseHeadersOption(options.headers);
    // A client that obeyed the headers of a shadow limit would enforce it.
    this.formats = base.shadow ? [] : formats;
    this.#options = { ...options };
    this.#config = config;
    this.#ipKeyOptions = { ipv6Subnet: validateIpv6Subnet(options.ipv6Subnet) };
    this.#isInMemory = storage === undefined || storage instanceof MemoryStorage;
    if (this.#isInMemory) assertNotInConvex();
    this.#backend = createBackend({ base, clock, logger }, storage);
  }

  /**
   * Is synchronous for counters in memory and options without callbacks.
   * Throws or rejects with a callback's error, and for an invalid cost or limit.
   */
  checkRequest(request: Req, info: Info): MiddlewareOutcome | Promise<MiddlewareOutcome> {
    if (this.#isInMemory) assertNotInConvex();
    const cost = this.#constantCost;
    if (cost === undefined || request.method === "OPTIONS") return this.#checkAsync(request, info);
    try {
      const key = this.#getAddressKey(request, info);
      return this.#decide({ context: { key }, cost, refundable: this.#isRefundable }, request, info);
    } catch (error) {
      return this.#toProblem(error);
    }
  }

  /**
   * Refunds `decision` if the options exempt its request, or else settles it. Call it once, when the handler ends.
   * `response` is undefined if the client disconnected, because a client must not be able to cause its own refund.
   */
  async refundIfSkipped(decision: BackendDecision, response?: CompletedResponse<Req>): Promise<void> {
    // The storage calls are not awaited, so that the response does not wait for them.
    try {
      if (await this.#isSkipped(response)) return void decision.refund?.()?.catch(this.#logRefundError);
    } catch (error) {
      this.#logRefundError(error);
    }
    // If this fails the charge still stands, and its hold expires.
    decision.settle?.().catch(() => {});
  }

  /** With the default key, `key` is an address in any notation, or the key of an IPv6 network. */
  async resetKey(key: string): Promise<void> {
    const isAddress = !validateKey(key).includes("/") && !this.#config.getKey;
    const counterKey = isAddress ? ipKey(key, this.#ipKeyOptions) : key;
    await Promise.all([this.#backend.reset(counterKey), this.#backend.reset(toPreflightKey(counterKey))]);
  }

  async #checkAsync(request: Req, info: Info): Promise<MiddlewareOutcome> {
    try {
      const checkRequest = await (this.#isPreflight(request)
        ? this.#parsePreflight(request, info)
        : this.#parseRequest(request, info));
      return checkRequest && this.#decide(checkRequest, request, info);
    } catch (error) {
      return this.#toProblem(error);
    }
  }

  /** Stage 1, parse. Returns undefined for a request that `skip` exempts. */
  async #parseRequest(request: Req, info: Info): Promise<CheckRequest | undefined> {
    const { skip } = this.#options;
    if (skip && (await skip(request, info))) return undefined;
    return {
      context: this.#createContext(await this.#readKey(request, info), request, info),
      cost: await this.#readCost(request, info),
      limit: await this.#readLimit(request, info),
      refundable: this.#isRefundable,
    };
  }

  /**
   * A CORS preflight must not consume the quota of the request that follows it, but any client can send one to a
   * handler that accepts every method. It therefore consumes from a second counter, and is refunded if a CORS layer
   * responds to it. Callbacks may throw on it, because it has no credentials and no body.
   */
  async #parsePreflight(request: Req, info: Info): Promise<CheckRequest | undefined> {
    if (await Promise.try(() => this.#options.skip?.(request, info)).catch(() => false)) return undefined;
    const address = this.#config.server.getClientAddress(request, info);
    const key = await this.#readKey(request, info).catch(() => this.#toAddressKey(address));
    return {
      context: this.#createContext(toPreflightKey(key), request, info),
      cost: await this.#readCost(request, info).catch(() => 1),
      limit: await this.#readLimit(request, info).catch(() => undefined),
      refundable: true,
    };
  }

  #isPreflight(request: Req): boolean {
    if (request.method !== "OPTIONS") return false;
    const { headers } = this.#config.server.getUrlAndHeaders(request);
    const hasBody = Number(headers.get("Content-Length")) > 0 || headers.get("Transfer-Encoding");
    return Boolean(headers.get("Access-Control-Request-Method")) && !hasBody;
  }

  async #readKey(request: Req, info: Info): Promise<string> {
    const { getKey } = this.#config;
    if (!getKey) return this.#getAddressKey(request, info);
    const key = (await getKey(request, info)) ?? "";
    if (typeof key !== "string") {
      const message = `Responding with 400: the key callback must return a string; received ${formatType(key)}.`;
      reportDiagnostic("key-not-string", message, this.#options.logger);
    }
    return validateKey(key);
  }

  async #readCost(request: Req, info: Info): Promise<number> {
    const { cost } = this.#options;
    // A callback that returns undefined must not get the default cost.
    return validateCost(typeof cost === "function" ? ((await cost(request, info)) ?? null) : cost);
  }

  async #readLimit(request: Req, info: Info): Promise<number | undefined> {
    const { getLimit } = this.#config;
    return getLimit && validateLimit("limit", await getLimit(request, info));
  }

  /** A path that is too long is rejected, because a truncated one could avoid a rule. */
  #createContext(key: string, request: Req, info: Info): RequestContext {
    if (!this.#hasOwnBackend) return { key };
    const { server } = this.#config;
    const path = getPath(server.getUrlAndHeaders(request).url);
    const context = { key, ip: server.getClientAddress(request, info)?.trim(), path, method: request.method };
    validateContext(context);
    return context;
  }

  #getAddressKey(request: Req, info: Info): string {
    const { server } = this.#config;
    const address = server.getClientAddress(request, info);
    if (address !== undefined) return ipKey(address, this.#ipKeyOptions);
    // Has no `field`, so it is the server's error and not a 400.
    throw new RateLimiterError("RATE_KEY_MISSING", `the server supplied no client address; ${server.keyHint}`);
  }

  #toAddressKey(address: string | undefined): string {
    return ipKey(address, { ...this.#ipKeyOptions, fallback: "unknown" });
  }

  #decide(checkRequest: CheckRequest, request: Req, info: Info): BackendDecision | Promise<MiddlewareOutcome> {
    const { key } = checkRequest.context;
    const decision = this.#backend.check(checkRequest);
    return decision instanceof Promise
      ? decision.then((resolvedDecision) => this.#report(resolvedDecision, key, request, info), this.#toProblem)
      : this.#report(decision, key, request, info);
  }

  #report(decision: BackendDecision, key: string, request: Req, info: Info): BackendDecision {
    if (this.#config.debug) invokeListener(() => this.#printDebugLine(decision, key));
    // Reading headers would slow down every request, and a shared key has no effect until it causes a refusal.
    if (this.#isFirstRequest || !decision.allowed) this.#diagnoseProxy(key, request, info);
    this.#isFirstRequest = false;
    if (decision.wouldRefuse) {
      const { name = "unnamed" } = this.#config.base;
      const message = `A shadow limit or rule (${JSON.stringify(name)}) would have refused a request.`;
      reportDiagnostic(`would-refuse:${name}`, message, this.#options.logger);
    }
    return decision;
  }

  /** Returns the 503 for a storage failure or the 400 for an invalid key. Rethrows any other `error`. */
  readonly #toProblem = (error: unknown): Problem => {
    const { logger } = this.#options;
    if (!logIfStorageFailure(error, logger)) return toClientProblem(error);
    if (!logger && !this.#hasOwnBackend) {
      reportDiagnostic("storage-failure", `Responding with 503: ${formatError(error)}`);
    }
    return createStorageProblem();
  };

  /** Reports a `key` that contains a proxy's address, or an address that the client can choose. */
  #diagnoseProxy(key: string, request: Req, info: Info): void {
    const { server } = this.#config;
    const { logger } = this.#options;
    if (server.trustsAnyProxy?.(request)) {
      if (!key.includes(this.#toAddressKey(server.getClientAddress(request, info)))) return;
      const message = "Every proxy is trusted, so a client can choose its own key with X-Forwarded-For.";
      return reportDiagnostic("any-proxy-trusted", `${message} ${server.proxyHint}`, logger);
    }
    const { headers } = server.getUrlAndHeaders(request);
    const peerKey = this.#toAddressKey(server.getPeerAddress(request, info));
    // A header that contains the peer's address is from a client on the proxy's own host.
    const headerName = FORWARDING_HEADERS.find((name) => headers.get(name)?.includes(peerKey) === false);
    if (!headerName || !key.includes(peerKey)) return;
    const message = `A request's ${headerName} header was ignored, so all clients behind a proxy share one key.`;
    reportDiagnostic("proxy-not-trusted", `${message} ${server.proxyHint}`, logger);
  }

  async #isSkipped(response: CompletedResponse<Req> | undefined): Promise<boolean | undefined> {
    if (this.limitsConcurrency) return true;
    const { skipSuccessfulRequests, skipFailedRequests } = this.#options;
    if (!response) return false;
    const { request, status, headers, isSuccessful } = response;
    if (status === 204 && headers?.get("Access-Control-Allow-Methods") && this.#isPreflight(request)) return true;
    if (isSuccessful) return (await isSuccessful()) ? skipSuccessfulRequests : skipFailedRequests;
    // A redirect can mean either outcome, so neither option alone refunds it.
    return status >= 400 ? skipFailedRequests : status >= 200 && status < 300 && skipSuccessfulRequests;
  }

  readonly #logRefundError = (err: unknown): void => {
    const { logger } = this.#options;
    if (logger) invokeListener(() => logger.warn({ err }, "a rate limit refund failed"));
    else reportDiagnostic("refund-failure", `A request was not refunded: ${formatError(err)}`);
  };

  /** Prints one line of JSON, so that a key or a name cannot forge another line. */
  async #printDebugLine({ allowed, remaining, retryAfter }: BackendDecision, key: string): Promise<void> {
    const { name } = this.#config.base;
    const counter = (await this.#backend.read(key))?.counter;
    const history =
      counter && "hits" in counter ? toEntries(counter.hits, counter.start).slice(-MAX_DEBUG_HITS) : counter;
    console.log("[rate-limit] %s", JSON.stringify({ name, key, allowed, remaining, retryAfter, history }));
  }
}

/** Truncates `key`, so that the result is a valid key too. */
function toPreflightKey(key: string): string {
  return `preflight:${key.slice(0, 512).toWellFormed()}`;
}

/** Unlike `URL`, keeps dot segments and a leading `//`, as Express does. */
function getPath(url: string): string {
  return removeQuery(url.replace(/^[a-z][\w+.-]*:\/\/[^/\\?#]*/i, "")) || "/";
}

/** Omits the `cause`, because a storage client's message can contain a key or a password. */
function formatError(error: unknown): string {
  const summary = error instanceof RateLimiterError ? `${error.code}: ${error.message}` : "a callback threw";
  return `${summary} (pass a logger to receive each error with its cause)`;
}
