// Four server processes and the example backend, on loopback, with a proxy between them that injects faults.
import { once } from "node:events";
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import { execa } from "execa";
import { expect, onTestFinished, test, vi } from "vitest";

const RATE_LIMITER_SECRET = "0123456789abcdef0123456789abcdef";
const LIMIT = 60;

async function startProcess(script, env) {
  const child = execa("node", [script], { env: { ...env, RATE_LIMITER_SECRET } });
  onTestFinished(async () => {
    child.kill("SIGKILL");
    await Promise.allSettled([child]);
  });
  const { value: firstLine } = await child.iterable()[Symbol.asyncIterator]().next();
  return { pid: child.pid, firstLine };
}

const FAULTS = {
  none: async (forward, res) => res.end(await forward()),
  // The backend decides, but only after the server's timeout.
  "late response": (forward, res) => once(res, "close").then(forward),
  "lost response": (forward, res) => forward().then(() => res.destroy()),
  "truncated response": async (forward, res) => res.end((await forward()).slice(0, -9)),
  overloaded: async (_forward, res) => res.writeHead(429).end(),
};

async function startFleet(timeoutMs) {
  const backend = await startProcess("example/serve.ts", { PORT: "0" });
  const fleet = { backend, fault: FAULTS.none };
  const proxy = createServer((req, res) => {
    const url = new URL(req.url, backend.firstLine.replace("Listening on ", ""));
    const createForwarder = (body) => async () =>
      (await fetch(url, { method: "POST", headers: { authorization: req.headers.authorization }, body })).text();
    buffer(req)
      .then((body) => fleet.fault(createForwarder(body), res))
      .catch(() => res.destroy());
  }).listen(0, "127.0.0.1");
  await once(proxy, "listening");
  onTestFinished(() => proxy.close().closeAllConnections());

  const env = { BACKEND: `http://127.0.0.1:${proxy.address().port}`, LIMIT, TIMEOUT: timeoutMs };
  const servers = await Promise.all(
    ["express", "hono", "express", "hono"].map((FRAMEWORK) =>
      startProcess("tests/package/fleet/server.ts", { ...env, FRAMEWORK }),
    ),
  );
  const getStatus = async (key, index) => {
    const response = await fetch(`http://127.0.0.1:${servers[index % 4].firstLine}`, { headers: { key } });
    await response.text();
    return response.status;
  };
  /** Sends `count` concurrent requests, and returns the number of responses with each status. */
  fleet.sendRequests = async (key, count) => {
    const statuses = await Promise.all(Array.from({ length: count }, (_, index) => getStatus(key, index)));
    return Object.fromEntries(
      Object.entries(Object.groupBy(statuses, String)).map(([status, { length }]) => [status, length]),
    );
  };
  return fleet;
}

test("Express and Hono servers on one ConvexStorage endpoint together allow exactly the limit", async () => {
  const fleet = await startFleet(60_000);
  expect(await fleet.sendRequests("user1", 200)).toEqual({ 200: LIMIT, 429: 200 - LIMIT });
});

test("servers respond 503 during each endpoint fault, allow at most the limit, and recover", async () => {
  const fleet = await startFleet(1000);
  let probeCount = 0;
  const waitForRecovery = () =>
    vi.waitFor(async () => expect(await fleet.sendRequests(`probe${probeCount++}`, 4)).toEqual({ 200: 4 }), 60_000);
  const outages = [
    ...Object.entries(FAULTS)
      .slice(1)
      .map(([name, fault]) => [name, () => (fleet.fault = fault), () => (fleet.fault = FAULTS.none)]),
    ["paused", () => process.kill(fleet.backend.pid, "SIGSTOP"), () => process.kill(fleet.backend.pid, "SIGCONT")],
  ];

  for (const [key, startFault, endFault] of outages) {
    await waitForRecovery();
    const countsBefore = await fleet.sendRequests(key, 20);
    startFault();
    expect(await fleet.sendRequests(key, 12), `fault: ${String(key)}`).toEqual({ 503: 12 });
    endFault();
    await waitForRecovery();
    const countsAfter = await fleet.sendRequests(key, 80);
    // A request that got a 503 may have been charged, but only once.
    const failedCount = 12 + (countsBefore[503] ?? 0) + (countsAfter[503] ?? 0);
    const allowedCount = (countsBefore[200] ?? 0) + (countsAfter[200] ?? 0);
    expect(allowedCount, `fault: ${String(key)}`).toSatisfy((count) => count <= LIMIT && count >= LIMIT - failedCount);
  }

  const inFlightRequests = fleet.sendRequests("killed", 200);
  process.kill(fleet.backend.pid, "SIGKILL");
  expect((await inFlightRequests)[200] ?? 0).toBeLessThanOrEqual(LIMIT);
  expect(await fleet.sendRequests("new", 8)).toEqual({ 503: 8 });
});
