import { createConfigError, formatType, RateLimiterError } from "../../core/errors.ts";
import { validateKnownFields, validateName } from "../../core/validation.ts";
import { openBackend, type Backend, type BackendProvider, type LimiterConfig } from "../backend.ts";
import { LocalBackend } from "../localBackend.ts";
import { AdapterStore, MAX_QUEUE_LENGTH, type AtomicStorage, type StateChange } from "./adapterStore.ts";
import { Batcher } from "./batcher.ts";
import { BoundedCache } from "./boundedCache.ts";
import { OUTAGE_FIELDS, OutagePolicy, type OutageOptions } from "./outagePolicy.ts";
import { OutageError } from "./pendingCall.ts";
import { ABSENT, decodeValue, encodeValue, SCRIPT, type RedisState, type VersionedState } from "./redisScript.ts";

type SendCommand = (args: [command: string, ...args: string[]]) => Promise<unknown>;

export type RedisStorageOptions = OutageOptions & {
  /**
   * Sends one command and resolves to its reply. For node-redis: `(args) => client.sendCommand(args)`.
   * For ioredis: `(args) => client.call(...args)`.
   */
  sendCommand: SendCommand;
  /** The start of every Redis key. `"rate-limiter:"` by default. On Redis Cluster it must contain a hash tag. */
  prefix?: string;
};

const OPTION_FIELDS = ["sendCommand", "prefix", ...OUTAGE_FIELDS];

const SETUP_HINT = "verify the Redis client's address, that it is connected, and that sendCommand returns its reply";

/** Shares counters between servers through Redis 6 or later, or Valkey. It is exact for every algorithm. */
export class RedisStorage implements BackendProvider {
  readonly #outagePolicy: OutagePolicy;
  readonly #adapter: RedisAdapter;

  /**
   * @param options How to send a command, the key prefix, and the behaviour during an outage.
   * @throws {RateLimiterError} `RATE_INVALID_CONFIG` if an option is missing or invalid.
   */
  constructor(options: RedisStorageOptions) {
    validateKnownFields("options", options, OPTION_FIELDS);
    const { sendCommand, prefix = "rate-limiter:" } = options;
    if (typeof sendCommand !== "function") {
      throw createConfigError(
        "sendCommand",
        `must be a function, such as (args) => client.sendCommand(args); received ${formatType(sendCommand)}`,
      );
    }
    this.#outagePolicy = new OutagePolicy("RedisStorage", SETUP_HINT, options);
    this.#adapter = new RedisAdapter(sendCommand, validateName("prefix", prefix), this.#outagePolicy);
  }

  [openBackend](config: LimiterConfig): Backend {
    const store = new AdapterStore(this.#adapter, config.clock, this.#outagePolicy.timeout);
    return this.#outagePolicy.wrapBackend(new LocalBackend(config, store), config);
  }
}

/** One key's arguments to `SCRIPT`. */
type KeyCommand = { key: string; action: string; expectedVersion: string; newValue: string };

/** `source` is absent for a cached state, which may be stale. A loaded one was current, with or without the lease. */
type KnownState = VersionedState & { source?: "read" | "lease" };

type CacheEntry = VersionedState & {
  expiresAt: number;
  /** The value is large and another server wrote it last time, so a write without a lease would probably conflict. */
  shouldLeaseFirst: boolean;
};

/** Matches no version, so that the script returns the current value. */
const UNKNOWN_VERSION = " ";
const [DONE_REPLY, LEASED_REPLY] = ["1", "0"];

/** Several small batches in flight let Redis and this process work in parallel. */
const BATCH_OPTIONS = { concurrency: 8, maxBatchLength: 32, maxBatchBytes: 2 ** 20, maxQueueLength: MAX_QUEUE_LENGTH };
/** Commands rotate through this many sequence keys, so that a connection pool may reorder those in flight. */
const SEQUENCE_KEY_COUNT = 64;
const MAX_CACHE_SIZE = 2 ** 25;
const LARGE_VALUE_LENGTH = 512;
/** A longer key is hashed. It contains a rule's conditions, which have no fixed bound. */
const MAX_KEY_LENGTH = 256;
/** Keeps a key after its counter expires, for a server whose clock is behind the writer's. */
const CLOCK_SKEW_MARGIN_MS = 5000;
const LEASE_POLL_INTERVAL_MS = 1;

/** Optimistic concurrency over `SCRIPT`. It decides on a key's last known state, which saves the read. */
class RedisAdapter implements AtomicStorage {
  readonly #sendCommand: SendCommand;
  readonly #prefix: string;
  readonly #outagePolicy: OutagePolicy;
  readonly #batcher: Batcher<KeyCommand, unknown>;
  readonly #cache = new BoundedCache<CacheEntry>(MAX_CACHE_SIZE);
  readonly #clientId = crypto.getRandomValues(new Uint8Array(9)).toBase64({ alphabet: "base64url" });
  #scriptSha: string | undefined;
  #commandCount = 0;
  #versionCount = 0;
  /** After a failure an update reads first, so that a client's offline queue cannot commit it after its timeout. */
  #hasFailed = false;

  constructor(sendCommand: SendCommand, prefix: string, outagePolicy: OutagePolicy) {
    this.#sendCommand = sendCommand;
    this.#prefix = prefix;
    this.#outagePolicy = outagePolicy;
    const send = (commands: KeyCommand[]): Promise<unknown[]> => this.#sendBatch(commands);
    this.#batcher = new Batcher({ ...BATCH_OPTIONS, send, timeout: outagePolicy.timeout });
  }

  async get(storageKey: string): Promise<unknown> {
    return (await this.#loadState(await shortenKey(storageKey), "verify", performance.now())).state;
  }

  async delete(storageKey: string): Promise<void> {
    await this.#enqueueCommand(await shortenKey(storageKey), "delete", UNKNOWN_VERSION);
  }

  async update(storageKey: string, change: StateChange): Promise<void> {
    const key = await shortenKey(storageKey);
    const startedAt = performance.now();
    const entry = this.#cache.get(key);
    const cached = entry && startedAt < entry.expiresAt ? entry : undefined;
    try {
      let current: KnownState = cached ?? ABSENT;
      if (this.#hasFailed) current = await this.#loadState(key, "verify", startedAt);
      else if (cached?.shouldLeaseFirst) current = await this.#loadState(key, "lease", startedAt);

      for (;;) {
        const write = change(current.state);
        if (!write && current.source === "read") return this.#cacheState(key, current.version, current.state);

        // With nothing to write, the decision still needs its cached state verified, or its lease released.
        const state = write?.state ?? (current.source === "lease" ? current.state : null);
        const ttl = write ? write.ttl + CLOCK_SKEW_MARGIN_MS : Infinity;
        const action = write ? String(ttl) : state ? "release" : "verify";
        const version = state ? this.#clientId + (this.#versionCount++).toString(36) : "";
        const newValue = state ? encodeValue(version, state) : "";
        const reply = await this.#enqueueCommand(key, action, current.version, newValue);

        if (reply === DONE_REPLY) {
          const isShared = write !== undefined && current.state?.state.at !== cached?.state?.state.at;
          const shouldLeaseFirst = isShared && newValue.length > LARGE_VALUE_LENGTH;
          if (state) this.#cacheState(key, version, state, startedAt + ttl, shouldLeaseFirst);
          return;
        }
        current =
          reply === LEASED_REPLY
            ? await this.#loadState(key, write ? "lease" : "verify", startedAt)
            : parseConflictReply(reply, action);
      }
    } catch (error) {
      this.#hasFailed ||= error instanceof OutageError;
      throw error;
    }
  }

  /** Polls while another client has the lease. */
  async #loadState(key: string, action: "verify" | "lease", startedAt: number): Promise<KnownState> {
    const timeoutMs = this.#outagePolicy.timeout.ms;
    while (performance.now() - startedAt < timeoutMs) {
      const reply = await this.#enqueueCommand(key, action, UNKNOWN_VERSION);
      if (reply !== LEASED_REPLY) return parseConflictReply(reply, action);
      await new Promise((resolve) => setTimeout(resolve, LEASE_POLL_INTERVAL_MS));
    }
    throw new OutageError(`other servers held the key's lease for longer than timeout (${timeoutMs} ms)`);
  }

  #cacheState(
    key: string,
    version: string,
    stored: RedisState | null,
    expiresAt = Infinity,
    shouldLeaseFirst = false,
  ): void {
    // Drops the other fields of a written state. Its `key` may be a substring that retains a whole header.
    const state = stored && { algorithm: stored.algorithm, state: stored.state, generation: stored.generation };
    this.#cache.set(key, { version, state, expiresAt, shouldLeaseFirst }, estimateSize(state));
  }

  #enqueueCommand(key: string, action: string, expectedVersion: string, newValue = ""): Promise<string> {
    const item = { key: this.#prefix + key, action, expectedVersion, newValue };
    // A client may be configured to return integers as strings, and strings as buffers.
    return this.#batcher.enqueue({ item, byteLength: newValue.length, parseResponse: String });
  }

  async #sendBatch(commands: KeyCommand[]): Promise<unknown[]> {
    let replies: unknown;
    try {
      this.#scriptSha ??= await computeHexDigest("SHA-1", SCRIPT);
      replies = await this.#runScript("EVALSHA", this.#scriptSha, commands).catch((error: unknown) => {
        if (!getErrorMessage(error).startsWith("NOSCRIPT")) throw error;
        return this.#runScript("EVAL", SCRIPT, commands);
      });
    } catch (error) {
      throw toStorageError(error);
    }
    if (!Array.isArray(replies) || replies.length !== commands.length) {
      throw new OutageError(`sendCommand must resolve to the script's reply; received ${formatType(replies)}`);
    }
    this.#outagePolicy.hasResponded = true;
    this.#hasFailed = false;
    return replies;
  }

  async #runScript(command: "EVAL" | "EVALSHA", script: string, commands: KeyCommand[]): Promise<unknown> {
    const sequence = ++this.#commandCount;
    const sequenceKey = `${this.#prefix}client:${this.#clientId}:${sequence % SEQUENCE_KEY_COUNT}`;
    const args: Parameters<SendCommand>[0] = [command, script, String(commands.length + 1), sequenceKey];
    for (const { key } of commands) args.push(key);
    args.push(String(sequence), String(this.#outagePolicy.timeout.ms));
    for (const { action, expectedVersion, newValue } of commands) args.push(action, expectedVersion, newValue);
    return this.#sendCommand(args);
  }
}

function parseConflictReply(reply: string, action: string): KnownState {
  const { version, state } = decodeValue(reply.slice(1));
  return { version, state, source: state && action !== "verify" ? "lease" : "read" };
}

/** Returns the approximate bytes of `stored` in memory. */
function estimateSize(stored: RedisState | null): number {
  const { hits = [], lows = [] } = (stored?.state ?? {}) as { hits?: number[]; lows?: number[] };
  return 256 + 8 * (hits.length + lows.length);
}

function shortenKey(storageKey: string): string | Promise<string> {
  return storageKey.length > MAX_KEY_LENGTH ? computeHexDigest("SHA-256", storageKey) : storageKey;
}

async function computeHexDigest(algorithm: "SHA-1" | "SHA-256", text: string): Promise<string> {
  return new Uint8Array(await crypto.subtle.digest(algorithm, new TextEncoder().encode(text))).toHex();
}

/** The errors that persist until the configuration changes, so that `onOutage` must not hide them. */
const HINT_BY_ERROR_PATTERN: [RegExp, string][] = [
  [/^(NOAUTH|WRONGPASS)/, "verify the Redis client's username and password"],
  [/^NOPERM|can't (run|access)/, "allow this user EVAL, EVALSHA, MGET, SET, DEL and TIME on the keys with the prefix"],
  [/^(CROSSSLOT|MOVED)/, 'on Redis Cluster, use a cluster client and a prefix with a hash tag, such as "{limits}:"'],
  [/^ERR unknown command/, "the server must support EVAL and EVALSHA"],
];

/** Keeps only the message of `error`, without quoted text. ioredis attaches the arguments, which contain keys. */
function toStorageError(error: unknown): RateLimiterError {
  if (error instanceof RateLimiterError) return error;
  const errorMessage = getErrorMessage(error);
  const message = `the Redis command failed: ${errorMessage.replace(/ ['`].*/s, "")}`;
  const [, hint] = HINT_BY_ERROR_PATTERN.find(([pattern]) => pattern.test(errorMessage)) ?? [];
  return hint ? new RateLimiterError("RATE_STORAGE_ERROR", `${message}; ${hint}`) : new OutageError(message);
}

function getErrorMessage(error: unknown): string {
  return error instanceof Error ? error.message || error.constructor.name : String(error);
}
