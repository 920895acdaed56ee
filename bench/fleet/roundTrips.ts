// ConvexStorage beside one round trip per check, with the real endpoint and component on convex-test.
import { setImmediate as yieldToEventLoop, setTimeout as sleep } from "node:timers/promises";
import { createRateLimiter } from "../../src/standalone/index.ts";
import { createDeployment, SECRET } from "../../tests/support/deployment.ts";

const LATENCY_MS = 20;
const CONNECTION_COUNT = 8;

type Check = (key: string) => Promise<unknown>;
type Load = { callerCount: number; checkCount: number; keyCount: number };

function createFleet(serverCount: number, limit: number) {
  const deployment = createDeployment();
  const fetch = async (url: URL, init: RequestInit) => (await sleep(LATENCY_MS), deployment.fetch(url, init));
  const batchedChecks = Array.from({ length: serverCount }, (): Check => {
    const storage = deployment.connect({ fetch, timeout: "1m" });
    const { check } = createRateLimiter({ defaultConfig: { limit, window: "1h" }, storage });
    return (key) => check({ key });
  });
  const unbatchedCheck: Check = (key) =>
    fetch(new URL("http://localhost/rate-limiter"), {
      method: "POST",
      headers: { Authorization: `Bearer ${SECRET}` },
      body: JSON.stringify({ operation: "check", items: [{ key, limit, window: "1h" }] }),
    });
  return { batchedChecks, unbatchedCheck, countRoundTrips: () => deployment.batches.length };
}

/** Returns the checks per second. */
async function runLoad(check: Check, { callerCount, checkCount, keyCount }: Load): Promise<number> {
  let sentCount = 0;
  const startedAt = performance.now();
  async function runCaller(): Promise<void> {
    while (sentCount < checkCount) await check(`user:${sentCount++ % keyCount}`);
  }
  await Promise.all(Array.from({ length: callerCount }, runCaller));
  return Math.round((checkCount * 1000) / (performance.now() - startedAt));
}

console.log(`\nRound trips, with ${LATENCY_MS} ms added to each`);

const burstFleet = createFleet(4, 1e6);
const pendingChecks = [];
for (let index = 0; index < 1000; index++) {
  pendingChecks.push(burstFleet.batchedChecks[index % 4]!(`user:${index % 100}`));
  await yieldToEventLoop();
}
await Promise.all(pendingChecks);
console.log(`  1,000 concurrent checks from four servers, one per event loop turn: ${burstFleet.countRoundTrips()}`);

for (const callerCount of [1, 100, 10_000]) {
  const { batchedChecks, countRoundTrips } = createFleet(1, 1);
  await batchedChecks[0]!("user:0");
  await runLoad(batchedChecks[0]!, { callerCount, checkCount: 10_000, keyCount: 1 });
  console.log(`  10,000 checks of an exhausted key, ${callerCount} at a time: ${countRoundTrips() - 1}`);
}

console.log(`\nChecks per second: one round trip each on ${CONNECTION_COUNT} connections, and batched on one`);
for (const keyCount of [10, 100]) {
  const { unbatchedCheck } = createFleet(1, 1e6);
  const unbatchedRate = await runLoad(unbatchedCheck, { callerCount: CONNECTION_COUNT, checkCount: 400, keyCount });
  const { batchedChecks } = createFleet(1, 1e6);
  const batchedRate = await runLoad(batchedChecks[0]!, { callerCount: 1000, checkCount: 10_000, keyCount });
  console.log(`  ${keyCount} keys: ${unbatchedRate} and ${batchedRate}, ${(batchedRate / unbatchedRate).toFixed(1)}x`);
}
