import { metrics, SpanStatusCode, trace, type Counter, type Histogram, type Meter } from "@opentelemetry/api";
import { RateLimiterError } from "../core/errors.ts";
import type { Backend, BackendDecision, CheckRequest, LimiterConfig } from "./backend.ts";

const SCOPE = "convex-rate-limiter";

type Instruments = Record<"checks" | "exceeded" | "get" | "set", Counter> & { duration: Histogram };

const instrumentsByMeter = new WeakMap<Meter, Instruments>();

/** The global property in which every copy of the API stores what an SDK registers. */
const SDK_REGISTRY = Symbol.for("opentelemetry.js.api.1");

let isSdkRegistered = false;

/** Returns whether an SDK has been registered. Without one, a check reads no timer and builds no attributes. */
export function detectSdk(): boolean {
  return (isSdkRegistered ||= (globalThis as Record<symbol, unknown>)[SDK_REGISTRY] !== undefined);
}

/** Called for each use, because a meter that is obtained before the SDK starts never records. */
function getInstruments(): Instruments {
  return instrumentsByMeter.getOrInsertComputed(metrics.getMeter(SCOPE), createInstruments);
}

function createInstruments(meter: Meter): Instruments {
  const createCounter = (name: string, description: string): Counter =>
    meter.createCounter(`rate_limiter.${name}`, { description });
  return {
    checks: createCounter("checks_total", "Requests decided"),
    exceeded: createCounter("exceeded_total", "Requests refused"),
    get: createCounter("storage_get_total", "Counters read"),
    set: createCounter("storage_set_total", "Counters written"),
    duration: meter.createHistogram("rate_limiter.check_duration_ms", { description: "Time to decide", unit: "ms" }),
  };
}

export function recordStorageOperation(operation: "get" | "set"): void {
  if (isSdkRegistered) getInstruments()[operation].add(1);
}

/** Calls `backend.check` inside a span, and records the metrics. */
export function checkInSpan(
  backend: Backend,
  { base }: LimiterConfig,
  request: CheckRequest,
): Promise<BackendDecision> {
  const { checks, duration, exceeded } = getInstruments();
  const tenant = request.context.tenantId === undefined ? {} : { tenant_id: request.context.tenantId };
  const attributes = { key_prefix: base.name ?? "", ...tenant };
  const startTime = performance.now();
  return trace.getTracer(SCOPE).startActiveSpan("rate_limiter.check", { attributes }, async (span) => {
    try {
      const decision = await backend.check(request);
      const { allowed, policy: { algorithm } = base } = decision;
      span.setAttributes({ algorithm, allowed });
      checks.add(1, { algorithm, allowed, ...tenant });
      duration.record(performance.now() - startTime, { algorithm });
      if (!allowed) exceeded.add(1, attributes);
      return decision;
    } catch (error) {
      span.setAttribute("error.type", error instanceof RateLimiterError ? error.code : "_OTHER");
      span.setStatus({ code: SpanStatusCode.ERROR });
      throw error;
    } finally {
      span.end();
    }
  });
}
