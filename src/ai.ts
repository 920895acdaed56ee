export { createMeterMiddleware, type MeteredLimit, type MeterMiddleware } from "./ai/middleware.ts";
export type { MeterOptions, TokenUsage } from "./ai/cost.ts";
