// Middleware with default options beside its peers, without sockets.
import { IncomingMessage, ServerResponse } from "node:http";
import type { Socket } from "node:net";
import express, {
  type Request as ExpressRequest,
  type RequestHandler,
  type Response as ExpressResponse,
} from "express";
import { rateLimit as createExpressPeer } from "express-rate-limit";
import { Hono, type Context, type MiddlewareHandler } from "hono";
import { rateLimiter as createHonoPeer } from "hono-rate-limiter";
import { do_not_optimize as doNotOptimize } from "mitata";
import rateLimit from "../../src/express.ts";
import { createHonoAdapter, createIpRateLimiter } from "../../src/hono.ts";
import { MINUTE_MS } from "../../tests/support/time.ts";

const LIMIT = 1e9;
const REQUESTS_PER_ROUND = 50;
/** Enough for every client to have a counter. */
const WARMUP_ROUNDS = 1500;
const MEASURED_ROUNDS = 4000;

/** `isFresh` builds the address for each request, as a new connection does. */
type Workload = { title: string; clientCount: number; isFresh?: boolean };

const WORKLOADS: Workload[] = [
  { title: "1 client", clientCount: 1 },
  { title: "60,000 clients", clientCount: 60_000 },
  { title: "60,000 clients, fresh strings", clientCount: 60_000, isFresh: true },
];

type RunRound = () => Promise<void>;

/** Returns a function that cycles through addresses in an order that the processor cannot prefetch. */
function createAddressSource({ clientCount, isFresh }: Workload): () => string {
  const formatAddress = (index: number): string => ["::ffff:10.0", index >> 8, index & 255].join(".");
  const addresses = Array.from({ length: clientCount }, (_, index) => formatAddress(index));
  let index = 0;
  return () => {
    index = (index + 7919) % clientCount;
    return isFresh ? formatAddress(index) : addresses[index]!;
  };
}

/** Reuses one of Express's requests and responses, so that their construction is not measured. */
function createExpressRound(workload: Workload, middleware: RequestHandler): RunRound {
  const app = express();
  const getNextAddress = createAddressSource(workload);
  const socket = { remoteAddress: "" };
  const req: ExpressRequest = Object.setPrototypeOf(new IncomingMessage(socket as Socket), app.request);
  const res: ExpressResponse = Object.setPrototypeOf(new ServerResponse(req), app.response);
  return async () => {
    for (let index = 0; index < REQUESTS_PER_ROUND; index++) {
      socket.remoteAddress = getNextAddress();
      // A limiter would read the previous request's header as that of a stacked limiter.
      res.removeHeader("X-RateLimit-Remaining");
      const completion: unknown = middleware(req, res, doNotOptimize);
      if (completion) await (completion as Promise<void>);
    }
  };
}

function createHonoRound(workload: Workload, middleware: MiddlewareHandler): RunRound {
  const app = new Hono().use(middleware).get("/", (c) => c.json({ ok: true }));
  const getNextAddress = createAddressSource(workload);
  const request = new Request("http://localhost/");
  return async () => {
    for (let index = 0; index < REQUESTS_PER_ROUND; index++) {
      doNotOptimize(await app.fetch(request, { incoming: { socket: { remoteAddress: getNextAddress() } } }));
    }
  };
}

const expressBaseline: RequestHandler = (req, res, next) => {
  doNotOptimize(req.ip);
  res.setHeader("X-RateLimit-Limit", "1").setHeader("X-RateLimit-Remaining", "1").setHeader("X-RateLimit-Reset", "1");
  next();
};

const honoBaseline: MiddlewareHandler = async (c, next) => {
  await next();
  for (const name of ["X-RateLimit-Limit", "X-RateLimit-Remaining", "X-RateLimit-Reset"]) c.res.headers.set(name, "1");
};

/**
 * Returns each subject's ns per request in its median round. The Hono figure is a small difference between large times,
 * so the subjects alternate in rounds of under 1 ms: they run under the same load, and few rounds are preempted.
 */
async function measureInterleaved(...subjects: RunRound[]): Promise<number[]> {
  const samples = subjects.map((): number[] => []);
  for (let round = 0; round < WARMUP_ROUNDS + MEASURED_ROUNDS; round++) {
    for (const [index, runRound] of subjects.entries()) {
      const startTime = performance.now();
      await runRound();
      if (round >= WARMUP_ROUNDS) samples[index]!.push(((performance.now() - startTime) * 1e6) / REQUESTS_PER_ROUND);
    }
  }
  return samples.map((times) => times.toSorted((a, b) => a - b)[MEASURED_ROUNDS / 2]!);
}

function createRow(baseline: number, peer: number, local: number): Record<string, number> {
  return {
    "baseline ns": Math.round(baseline),
    "peer ns": Math.round(peer),
    "convex-rate-limiter ns": Math.round(local),
    speedup: Number((peer / local).toFixed(2)),
  };
}

const rows: Record<string, Record<string, number>> = {};
for (const workload of WORKLOADS) {
  const [expressBaselineNs = NaN, expressPeerNs = NaN, expressLocalNs = NaN] = await measureInterleaved(
    createExpressRound(workload, expressBaseline),
    createExpressRound(workload, createExpressPeer({ limit: LIMIT, windowMs: MINUTE_MS })),
    createExpressRound(workload, rateLimit()({ limit: LIMIT, ms: MINUTE_MS })),
  );
  rows[`Express, ${workload.title}`] = createRow(expressBaselineNs, expressPeerNs, expressLocalNs);

  const keyGenerator = (c: Context): string => c.env.incoming.socket.remoteAddress;
  const [baselineNs = NaN, peerNs = NaN, localNs = NaN] = await measureInterleaved(
    createHonoRound(workload, honoBaseline),
    createHonoRound(workload, createHonoPeer({ limit: LIMIT, windowMs: MINUTE_MS, keyGenerator })),
    createHonoRound(workload, createHonoAdapter(createIpRateLimiter({ limit: LIMIT, window: MINUTE_MS }))),
  );
  rows[`Hono above baseline, ${workload.title}`] = createRow(baselineNs, peerNs - baselineNs, localNs - baselineNs);
}
console.table(rows);
