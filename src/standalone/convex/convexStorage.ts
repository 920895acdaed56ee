import { createConfigError, formatType } from "../../core/errors.ts";
import { validateCallbacks, validateInteger, validateKnownFields } from "../../core/validation.ts";
import { MAX_BATCH_ITEMS, parseSecret, validatePath, type Operation } from "../../protocol/endpoint.ts";
import { openBackend, type Backend, type BackendProvider, type LimiterConfig } from "../backend.ts";
import { Batcher } from "../storage/batcher.ts";
import { OUTAGE_FIELDS, OutagePolicy, type OutageOptions } from "../storage/outagePolicy.ts";
import { ConvexBackend, MAX_ITEMS_BYTES, type Connection } from "./convexBackend.ts";
import { RefusalCache } from "./refusalCache.ts";
import { sendBatch, type Endpoint, type ItemResponse } from "./transport.ts";

export type ConvexStorageOptions = OutageOptions & {
  /** The deployment's HTTP actions URL, such as `https://happy-otter-123.convex.site`. */
  url: string | URL | undefined;
  /** One of the secrets passed to `registerRoutes`. */
  secret: string | undefined;
  /** The `path` passed to `registerRoutes`. `"/rate-limiter"` by default. */
  path?: string;
  /** The maximum number of queued calls; one more fails as in an outage. 10,000 by default. */
  maxWaiting?: number;
  /** Replaces the global `fetch`, for example to use an agent or a proxy. */
  fetch?: typeof fetch;
};

const OPTION_FIELDS = ["url", "secret", "path", "maxWaiting", "fetch", ...OUTAGE_FIELDS];

const SETUP_HINT =
  "verify that url is the deployment's .convex.site URL, and that the app passes the installed component to registerRoutes";

/** Shares counters between servers through a Convex deployment, which makes each decision in a transaction. */
export class ConvexStorage implements BackendProvider {
  readonly #connection: Connection;

  /**
   * @param options The deployment's address and secret, and the behaviour during an outage.
   * @throws {RateLimiterError} `RATE_INVALID_CONFIG` if an option is missing or invalid.
   */
  constructor(options: ConvexStorageOptions) {
    validateKnownFields("options", options, OPTION_FIELDS);
    validateCallbacks({ fetch: options.fetch });
    const outagePolicy = new OutagePolicy("ConvexStorage", SETUP_HINT, options);
    const endpoint: Endpoint = {
      url: parseEndpointUrl(options),
      secret: parseSecret(options.secret),
      timeout: outagePolicy.timeout.ms,
      fetch: options.fetch ?? ((...args) => fetch(...args)),
    };
    const maxQueueLength = validateInteger("maxWaiting", options.maxWaiting ?? 10_000, 1, 1e6);
    const batchers = new Map<Operation, Batcher<string, ItemResponse>>();
    const createBatcher = (operation: Operation): Batcher<string, ItemResponse> =>
      new Batcher({
        send: (itemsJson: string[]) => sendBatch(endpoint, operation, itemsJson),
        timeout: outagePolicy.timeout,
        maxQueueLength,
        // Concurrent batches of one server would conflict with each other.
        concurrency: 1,
        maxBatchLength: MAX_BATCH_ITEMS,
        maxBatchBytes: MAX_ITEMS_BYTES,
      });
    this.#connection = {
      getBatcher: (operation) => batchers.getOrInsertComputed(operation, createBatcher),
      refusals: new RefusalCache(),
      outagePolicy,
    };
  }

  [openBackend](config: LimiterConfig): Backend {
    return this.#connection.outagePolicy.wrapBackend(new ConvexBackend(config, this.#connection), config);
  }
}

/** The errors do not show the URL, which may contain credentials. */
function parseEndpointUrl(options: ConvexStorageOptions): URL {
  const url = URL.parse(options.url ?? "");
  if (!url || !/^https?:$/.test(url.protocol) || url.username || url.password) {
    throw createConfigError(
      "url",
      `must be an HTTP(S) URL without credentials, such as "https://happy-otter-123.convex.site"; received ${formatType(options.url)}`,
    );
  }
  if (url.hostname.endsWith(".convex.cloud")) {
    throw createConfigError("url", "must end in .convex.site, which serves HTTP actions; received a .convex.cloud URL");
  }
  url.pathname = url.pathname.replace(/\/$/, "") + validatePath(options.path);
  return url;
}
