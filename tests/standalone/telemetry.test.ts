import { metrics, SpanStatusCode, trace } from "@opentelemetry/api";
import {
  AggregationTemporality,
  InMemoryMetricExporter,
  MeterProvider,
  PeriodicExportingMetricReader,
} from "@opentelemetry/sdk-metrics";
import { InMemorySpanExporter, SimpleSpanProcessor, TracerProvider } from "@opentelemetry/sdk-trace";
import { expect, onTestFinished, test, vi } from "vitest";
import { createIpRateLimiter } from "../../src/standalone/index.ts";
import { createFailingAdapter, createJsonAdapter } from "../support/adapters.ts";
import { runSequentially } from "../support/collections.ts";

/** Returns a function that collects what the SDK has recorded. */
function startSdk() {
  const [spans, exporter] = [new InMemorySpanExporter(), new InMemoryMetricExporter(AggregationTemporality.CUMULATIVE)];
  const meterProvider = new MeterProvider({ readers: [new PeriodicExportingMetricReader({ exporter })] });
  trace.setGlobalTracerProvider(new TracerProvider({ spanProcessors: [new SimpleSpanProcessor({ exporter: spans })] }));
  metrics.setGlobalMeterProvider(meterProvider);
  onTestFinished(async () => {
    trace.disable();
    metrics.disable();
    await meterProvider.shutdown();
  });
  return async () => {
    await meterProvider.forceFlush();
    const recorded = exporter
      .getMetrics()
      .flatMap(({ scopeMetrics }) => scopeMetrics.flatMap((scope) => scope.metrics));
    const getPoints = ({ dataPoints }) => dataPoints.map(({ attributes, value }) => [attributes, value.count ?? value]);
    return {
      spans: spans.getFinishedSpans(),
      metrics: Object.fromEntries(recorded.map((metric) => [metric.descriptor.name, getPoints(metric)])),
    };
  };
}

const defaultConfig = { limit: 1, window: "1m" };

test.for([
  ["memory", () => undefined],
  ["an adapter", createJsonAdapter],
])(
  "with %s, an SDK that starts after the first check records a span and metrics for each later check",
  async ([, createStorage]) => {
    // The module remembers that it found an SDK, and the API keeps its registry after `disable`.
    delete globalThis[Symbol.for("opentelemetry.js.api.1")];
    vi.resetModules();
    const { createRateLimiter } = await import("../../src/standalone/index.ts");
    const rules = [{ algorithm: "token-bucket" }];
    const { check } = createRateLimiter({ defaultConfig, rules, keyPrefix: "api", storage: createStorage() });
    await check({ key: "before" });
    const collectTelemetry = startSdk();
    await runSequentially(3, () => check({ key: "user1", tenantId: "acme" }));

    const telemetry = await collectTelemetry();
    const [algorithm, tenant_id, key_prefix] = ["token-bucket", "acme", "api"];
    expect(telemetry.spans.map(({ name, attributes }) => [name, attributes])).toEqual(
      [true, false, false].map((allowed) => ["rate_limiter.check", { algorithm, allowed, tenant_id, key_prefix }]),
    );
    expect(telemetry.metrics).toEqual({
      "rate_limiter.checks_total": [
        [{ algorithm, allowed: true, tenant_id }, 1],
        [{ algorithm, allowed: false, tenant_id }, 2],
      ],
      "rate_limiter.exceeded_total": [[{ key_prefix, tenant_id }, 2]],
      "rate_limiter.check_duration_ms": [[{ algorithm }, 3]],
      "rate_limiter.storage_get_total": [[{}, 3]],
      "rate_limiter.storage_set_total": [[{}, 1]],
    });
  },
);

test("a storage failure in middleware ends the span with the error's code", async () => {
  const collectTelemetry = startSdk();
  const logger = { debug: vi.fn(), warn: vi.fn(), error: vi.fn() };
  const middleware = createIpRateLimiter({ ...defaultConfig, id: "api" }, createFailingAdapter(), { logger });
  await middleware(new Request("http://localhost/"), async () => new Response(), { ip: "192.0.2.1" });
  expect((await collectTelemetry()).spans).toMatchObject([
    { status: { code: SpanStatusCode.ERROR }, attributes: { "error.type": "RATE_STORAGE_ERROR" } },
  ]);
});
