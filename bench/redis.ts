// RedisStorage beside rate-limiter-flexible's RateLimiterRedis, on a private redis-server.
// Options: --client node-redis|ioredis, and --unix for a Unix socket in place of loopback TCP.
import { once } from "node:events";
import { createServer, type AddressInfo } from "node:net";
import { parseArgs } from "node:util";
import { RateLimiterRedis } from "rate-limiter-flexible";
import { ALGORITHM_NAMES, type AlgorithmName } from "../src/core/limit.ts";
import { createRateLimiter, RedisStorage } from "../src/standalone/index.ts";
import { sum } from "../tests/support/collections.ts";
import {
  getNetworkBytes,
  REDIS_CLIENTS,
  serveMessages,
  startRedisServer,
  startWorkers,
} from "../tests/support/redis.ts";

const PEER = "RateLimiterRedis";
const HOST = "127.0.0.1";
const ROUND_COUNT = 7;
const ROUND_MS = 300;
const LIMIT = 1e9;
const WINDOW_SECONDS = 60;

const WORKLOADS = [
  { processCount: 1, callerCount: 64, keyCount: 1 },
  { processCount: 1, callerCount: 64, keyCount: 5000 },
  { processCount: 1, callerCount: 1, keyCount: 1 },
  { processCount: 4, callerCount: 64, keyCount: 1 },
  { processCount: 4, callerCount: 1, keyCount: 1 },
  { processCount: 4, callerCount: 64, keyCount: 5000 },
];

type ClientName = keyof typeof REDIS_CLIENTS;
type Subject = typeof PEER | AlgorithmName;
type Round = { subject: Subject; callerCount: number; keyCount: number };

/** Runs each round that the parent process sends, and replies with its check count and duration. */
async function runWorker(clientName: ClientName, address: object): Promise<void> {
  const { client, sendCommand } = await REDIS_CLIENTS[clientName](address);
  const useRedisPackage = clientName === "node-redis";
  const peer = new RateLimiterRedis({ storeClient: client, useRedisPackage, points: LIMIT, duration: WINDOW_SECONDS });
  const storage = new RedisStorage({ sendCommand });

  function createCheck(subject: Subject): (key: string) => Promise<unknown> {
    if (subject === PEER) return (key) => peer.consume(key);
    const defaultConfig = { algorithm: subject, limit: LIMIT, window: WINDOW_SECONDS * 1000 };
    const { check } = createRateLimiter({ defaultConfig, storage });
    return (key) => check({ key });
  }

  serveMessages(async ({ subject, callerCount, keyCount }: Round) => {
    const check = createCheck(subject);
    const startedAt = performance.now();
    let checkCount = 0;
    async function runCaller(): Promise<void> {
      for (; performance.now() - startedAt < ROUND_MS; checkCount++) {
        await check(`user:${Math.floor(Math.random() * keyCount)}`);
      }
    }
    await Promise.all(Array.from({ length: callerCount }, runCaller));
    return { checkCount, elapsedMs: performance.now() - startedAt };
  });
}

const getMedian = (values: number[]): number => values.toSorted((a, b) => a - b)[values.length >> 1]!;

async function findFreePort(): Promise<number> {
  await using listener = createServer().listen(0, HOST);
  await once(listener, "listening");
  return (listener.address() as AddressInfo).port;
}

async function runBenchmark(clientName: ClientName, isUnixSocket: boolean): Promise<void> {
  const port = isUnixSocket ? 0 : await findFreePort();
  const server = await startRedisServer("--bind", HOST, "--port", String(port));
  const address = isUnixSocket ? server.address : { host: HOST, port };
  const workerArgs = ["--client", clientName, "--worker", JSON.stringify(address)];
  const { sendCommand, close } = await REDIS_CLIENTS[clientName](address);
  const [rateRows, byteRows]: Record<string, Record<string, string | number>>[] = [{}, {}];
  try {
    for (const { processCount, ...load } of WORKLOADS) {
      await sendCommand(["FLUSHALL"]);
      const workers = await startWorkers(new URL(import.meta.url), processCount, workerArgs);
      const samples = [];
      // Subjects alternate, so that a busy machine slows all of them alike.
      for (let round = 0; round < ROUND_COUNT; round++) {
        for (const subject of [PEER, ...ALGORITHM_NAMES]) {
          const bytesBefore = await getNetworkBytes(sendCommand);
          const replies = await workers.run({ subject, ...load });
          const checkCount = sum(replies.map((reply) => reply.checkCount));
          const rate = (1000 * checkCount) / Math.max(...replies.map((reply) => reply.elapsedMs));
          samples.push({ subject, rate, bytes: ((await getNetworkBytes(sendCommand)) - bytesBefore) / checkCount });
        }
      }
      workers.close();

      const label = `${processCount} x ${load.callerCount} callers, ${load.keyCount} keys`;
      const samplesBySubject = Map.groupBy(samples, ({ subject }) => subject);
      const peerRates = samplesBySubject.get(PEER)!.map(({ rate }) => rate);
      for (const [subject, rounds] of samplesBySubject) {
        const ratio = getMedian(rounds.map(({ rate }, round) => rate / peerRates[round]!));
        const medianRate = Math.round(getMedian(rounds.map(({ rate }) => rate)));
        (rateRows![label] ??= {})[subject] = `${medianRate} (${ratio.toFixed(2)}x)`;
        (byteRows![label] ??= {})[subject] = Math.round(getMedian(rounds.map(({ bytes }) => bytes)));
      }
    }
  } finally {
    close();
    await server.close();
  }
  console.log(`\nChecks per second with ${clientName}, over ${isUnixSocket ? "a Unix socket" : "loopback TCP"}`);
  console.table(rateRows);
  console.log("Bytes per check, in both directions");
  console.table(byteRows);
}

const { values } = parseArgs({
  options: { client: { type: "string" }, unix: { type: "boolean", default: false }, worker: { type: "string" } },
});
for (const clientName of (values.client ? [values.client] : Object.keys(REDIS_CLIENTS)) as ClientName[]) {
  if (values.worker) await runWorker(clientName, JSON.parse(values.worker));
  else await runBenchmark(clientName, values.unix);
}
