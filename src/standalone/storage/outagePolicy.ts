// The `timeout`, `onOutage` and `localShare` options of `ConvexStorage` and `RedisStorage`.
import { MINUTE_MS, parseDuration, type Duration } from "../../core/duration.ts";
import { createConfigError, createValueError, RateLimiterError } from "../../core/errors.ts";
import { validateEnum } from "../../core/validation.ts";
import type { Backend, BackendDecision, CheckRequest, LimiterConfig } from "../backend.ts";
import { isStorageFailure } from "../errorCodes.ts";
import { LocalBackend } from "../localBackend.ts";
import { reportDiagnostic } from "../logging.ts";
import { ExpiringMap } from "./expiringMap.ts";
import { MemoryCounterStore } from "./memoryStorage.ts";
import { OutageError, Timeout } from "./pendingCall.ts";

export type OutageOptions = {
  /** The maximum duration of a call, including its time in the queue. 3 s by default, and at most 10 minutes. */
  timeout?: Duration;
  /**
   * What a check does during an outage: throw `RATE_STORAGE_ERROR` (the default), allow the request, or count it in
   * this process. It applies only after the store's first valid response, so that it cannot hide a wrong address.
   */
  onOutage?: "fail" | "allow" | "local";
  /** With `onOutage: "local"`, the fraction of each limit that this server allows: `1 / 4` for one of four. */
  localShare?: number;
};

export const OUTAGE_FIELDS = ["timeout", "onOutage", "localShare"] satisfies (keyof OutageOptions)[];

const DEFAULT_TIMEOUT_MS = 3000;
const MAX_TIMEOUT_MS = 10 * MINUTE_MS;
const MIN_LOCAL_SHARE = 1e-6;

/** Classifies and reports the failures of one storage, and decides checks during its outages. */
export class OutagePolicy {
  readonly timeout: Timeout;
  /** The storage sets it at its first valid response. Until then a failure is a misconfiguration, not an outage. */
  hasResponded = false;
  readonly #storageName: string;
  readonly #setupHint: string;
  readonly #mode: NonNullable<OutageOptions["onOutage"]>;
  readonly #localShare: number;
  readonly #localCounters = new ExpiringMap();

  /** @param setupHint What to verify if the store has never responded. */
  constructor(storageName: string, setupHint: string, options: OutageOptions) {
    const { timeout = DEFAULT_TIMEOUT_MS, onOutage = "fail", localShare = 1 } = options;
    this.timeout = new Timeout(parseDuration("timeout", timeout));
    if (this.timeout.ms > MAX_TIMEOUT_MS) throw createValueError("timeout", "must be at most 10 minutes", timeout);
    this.#mode = validateEnum("onOutage", onOutage, ["fail", "allow", "local"]);
    if (options.localShare !== undefined && onOutage !== "local") {
      throw createConfigError("localShare", `requires onOutage "local", but onOutage is "${onOutage}"`);
    }
    if (!(typeof localShare === "number" && localShare >= MIN_LOCAL_SHARE && localShare <= 1)) {
      throw createValueError("localShare", `must be a number from ${MIN_LOCAL_SHARE} to 1`, localShare);
    }
    this.#localShare = localShare;
    this.#storageName = storageName;
    this.#setupHint = setupHint;
  }

  /** Returns `remote` with this policy applied. Only checks have a fallback. */
  wrapBackend(remote: Backend, config: LimiterConfig): Backend {
    let local: Backend | undefined;
    const getLocalBackend = (): Backend =>
      (local ??= new LocalBackend(
        { ...config, share: this.#localShare },
        new MemoryCounterStore(this.#localCounters, config.clock),
      ));
    const throwClassifiedError = (error: unknown): never => {
      throw this.#classifyError(error);
    };
    return {
      check: async (request: CheckRequest): Promise<BackendDecision> => {
        try {
          return await remote.check(request);
        } catch (cause) {
          const error = this.#classifyError(cause);
          if (!isStorageFailure(error)) throw error;
          const message = `${this.#storageName} failed: ${(error as Error).message}`;
          if (!(error instanceof OutageError) || this.#mode === "fail") {
            reportDiagnostic("storage-failure", message, config.logger);
            throw error;
          }
          reportDiagnostic("storage-outage", `${message}. Using onOutage "${this.#mode}"`, config.logger);
          // A cost of 0 is always within capacity, but a block that is configured in code still refuses it.
          const decision = await getLocalBackend().check(this.#mode === "allow" ? { ...request, cost: 0 } : request);
          // A cost above this server's share may still be within the limit, which only the store can decide.
          if (decision.reason === "too-large" && this.#localShare < 1) throw error;
          return { ...decision, degraded: true };
        }
      },
      reset: async (target, signal) => {
        await remote.reset(target, signal).catch(throwClassifiedError);
        if (this.#mode === "local") await getLocalBackend().reset(target);
      },
      read: (target, signal) => remote.read(target, signal).catch(throwClassifiedError),
    };
  }

  #classifyError(error: unknown): unknown {
    if (this.hasResponded || !(error instanceof OutageError)) return error;
    const message = `${error.message}. The store has never responded correctly: ${this.#setupHint}`;
    return new RateLimiterError("RATE_STORAGE_ERROR", message, { cause: error.cause });
  }
}
