// Black-box tests of the example at CONVEX_URL, through Convex's public clients and example/convex/sandbox.ts.
import { quotaAt } from "convex-rate-limiter/quota";
import { ConvexClient, ConvexHttpClient } from "convex/browser";
import { expect, onTestFinished, test } from "vitest";
import { api } from "../../example/convex/_generated/api.js";

const HOUR_MS = 3_600_000;

const client = new ConvexHttpClient(process.env.CONVEX_URL);

/** Returns the functions of a new tenant, whose data is erased when the test ends. */
function createSandbox() {
  const token = crypto.randomUUID();
  // Without `skipQueue`, the client sends one mutation at a time.
  const runMutation = (name, args = {}) => client.mutation(api.sandbox[name], { token, ...args }, { skipQueue: true });
  const runQuery = (name, args = {}) => client.query(api.sandbox[name], { token, ...args });
  onTestFinished(() => runMutation("erase"));
  return { token, runMutation, runQuery, getRemaining: async (name) => (await runQuery("peek", { name })).remaining };
}

test("check allows requests up to the limit, then refuses with retryAfter", async () => {
  const { runMutation } = createSandbox();

  for (const remaining of [2, 1, 0]) {
    expect(await runMutation("check", { name: "sandboxSmall" })).toMatchObject({ allowed: true, remaining, limit: 3 });
  }
  const refusal = await runMutation("check", { name: "sandboxSmall" });
  expect(refusal).toMatchObject({ allowed: false, reason: "limit", remaining: 0 });
  expect(refusal.retryAfter).toSatisfy((ms) => ms > 0 && ms <= HOUR_MS);
});

test("enforce throws RATE_LIMITED to the client once the limit is reached", async () => {
  const { runMutation } = createSandbox();

  for (const remaining of [2, 1, 0]) {
    expect(await runMutation("enforce", { name: "sandboxSmall" })).toMatchObject({ allowed: true, remaining });
  }
  await expect(runMutation("enforce", { name: "sandboxSmall" })).rejects.toMatchObject({
    data: { code: "RATE_LIMITED", remaining: 0, retryAfter: expect.any(Number) },
  });
});

test("peek reports the remaining quota and consumes nothing", async () => {
  const { runMutation, runQuery } = createSandbox();
  const name = "sandboxSmall";

  expect(await runQuery("peek", { name })).toMatchObject({ remaining: 3, resetAt: null });
  const { remaining, resetAt } = await runMutation("check", { name });
  expect(remaining).toBe(2);
  expect(await runQuery("peek", { name })).toMatchObject({ remaining: 2, resetAt });
});

test("an HTTP route responds with 429 and Retry-After once the limit is reached", async () => {
  const { token } = createSandbox();
  const url = new URL(`/api/hello?name=sandbox:${token}`, process.env.CONVEX_SITE_URL);

  for (const remaining of ["4", "3", "2", "1", "0"]) {
    const { status, headers } = await fetch(url);
    expect([status, headers.get("X-RateLimit-Remaining")], `GET ${url.origin}${url.pathname}`).toEqual([
      200,
      remaining,
    ]);
  }
  const { status, headers } = await fetch(url);
  // Convex also responds with 429 when it is overloaded, but without the quota headers.
  expect([status, headers.get("X-RateLimit-Remaining")]).toEqual([429, "0"]);
  expect(Number(headers.get("Retry-After"))).toSatisfy((seconds) => seconds >= 1 && seconds <= 60);
});

test("300 requests on one key, 16 at a time, are allowed exactly up to the limit of 200", async () => {
  const { runMutation, getRemaining } = createSandbox();
  const [requestCount, concurrency] = [300, 16];
  const errors = [];
  let [sentCount, allowedCount, allowedDurationMs] = [0, 0, 0];

  const startedAt = performance.now();
  async function sendRequests() {
    while (sentCount++ < requestCount) {
      const result = await runMutation("check", { name: "sandboxLarge" }).catch((error) => void errors.push(error));
      if (!result?.allowed) continue;
      allowedCount++;
      allowedDurationMs = performance.now() - startedAt;
    }
  }
  await Promise.all(Array.from({ length: concurrency }, sendRequests));

  // Refusals write nothing, so they would inflate the rate.
  const rate = Math.round((allowedCount / allowedDurationMs) * 1000);
  console.log(`One key: ${rate} allowed requests a second, ${concurrency} in flight, ${errors.length} failed`);
  expect(allowedCount).toBe(200);
  expect(await getRemaining("sandboxLarge")).toBe(0);
  expect(errors).toEqual([]);
});

test("a failed attempt rolls back its writes and stays charged; a successful one commits and is refunded", async () => {
  const { runMutation, runQuery, getRemaining } = createSandbox();
  const readState = async () => [await runQuery("countWrites"), await getRemaining("sandboxSmall")];

  expect(await runMutation("attempt", { shouldSucceed: false })).toMatchObject({ status: "failed" });
  expect(await readState()).toEqual([0, 2]);

  expect(await runMutation("attempt", { shouldSucceed: true })).toEqual({ status: "ok", value: true });
  expect(await readState()).toEqual([1, 2]);
});

test("a hold consumes its estimate, and settle corrects it once", async () => {
  const { runMutation, getRemaining } = createSandbox();

  const writeId = await runMutation("hold", { name: "sandboxLarge", cost: 150 });
  expect(await getRemaining("sandboxLarge")).toBe(50);

  expect(await runMutation("settle", { writeId, cost: 40 })).toEqual({ settled: true });
  expect(await runMutation("settle", { writeId, cost: 0 })).toEqual({ settled: false });
  expect(await getRemaining("sandboxLarge")).toBe(160);
});

test("onThreshold runs once for each threshold, with the usage that reached it", async () => {
  const { runMutation, runQuery } = createSandbox();

  for (const cost of [79, 1, 10, 10]) await runMutation("check", { name: "sandboxMetered", cost });

  const readAlerts = async () => (await runQuery("listAlerts")).toSorted((a, b) => a.threshold - b.threshold);
  await expect.poll(readAlerts).toMatchObject([
    { threshold: 0.8, used: 80, limit: 100 },
    { threshold: 1, used: 100, limit: 100 },
  ]);
});

test("a subscription to watch receives the usage of another client", async () => {
  const { token, runMutation } = createSandbox();
  const subscriber = new ConvexClient(process.env.CONVEX_URL);
  onTestFinished(() => subscriber.close());
  const serverTime = await client.mutation(api.requests.serverTime, {});
  const remainingValues = [];
  subscriber.onUpdate(api.sandbox.watch, { token }, (snapshot) => {
    remainingValues.push(quotaAt(snapshot, serverTime).remaining);
  });
  await expect.poll(() => remainingValues).toEqual([3]);

  await runMutation("check", { name: "sandboxSmall", cost: 2 });

  await expect.poll(() => remainingValues).toEqual([3, 1]);
});

test("erase deletes the data of its own token, and no other", async () => {
  const sandboxes = [createSandbox(), createSandbox()];
  for (const { runMutation } of sandboxes) await runMutation("hold", { name: "sandboxSmall", cost: 1 });

  await sandboxes[0].runMutation("erase");

  expect(await Promise.all(sandboxes.map(({ getRemaining }) => getRemaining("sandboxSmall")))).toEqual([3, 2]);
  expect(await Promise.all(sandboxes.map(({ runQuery }) => runQuery("countWrites")))).toEqual([0, 1]);
});

test("the sandbox rejects a token that is not a UUID, and the hold of another token", async () => {
  const [owner, other] = [createSandbox(), createSandbox()];
  const writeId = await owner.runMutation("hold", { name: "sandboxSmall", cost: 1 });

  await expect(other.runQuery("peek", { token: "1", name: "sandboxSmall" })).rejects.toMatchObject({
    data: "token must be a lower-case UUID",
  });
  await expect(other.runMutation("settle", { writeId, cost: 0 })).rejects.toMatchObject({
    data: "writeId must be the result of hold for the same token",
  });
  expect(await owner.getRemaining("sandboxSmall")).toBe(2);
});
