// Runs the samples in docs/guides/integrations.md against the real packages.
import { registerEmail, registerResendStub, sentEmails, stubEmailSender } from "@convex-dev/auth/components/email/test";
import { Workpool } from "@convex-dev/workpool";
import workpoolTest from "@convex-dev/workpool/test";
import { betterAuth } from "better-auth";
import { componentsGeneric } from "convex/server";
import { NextRequest } from "next/server";
import { afterEach, expect, test, vi } from "vitest";
import { createArray, runSequentially } from "../../support/collections.ts";
import { advanceTime, useFrozenClock } from "../../support/fakeTimers.ts";
import { createPageApp } from "../pageApp.ts";

const SECRET = "s".repeat(32);
const RATE_LIMITED = { data: { code: "RATE_LIMITED" } };

// The endpoint is for the Next.js sample.
const app = await createPageApp("docs/guides/integrations.md", {
  "convex/http.ts": `
    import { registerRoutes } from "convex-rate-limiter";
    import { httpRouter } from "convex/server";
    import { components } from "./_generated/api";
    const http = httpRouter();
    registerRoutes(http, components.rateLimiter, { secret: "${SECRET}" });
    export default http;`,
});
const components = componentsGeneric();

useFrozenClock();
afterEach(() => {
  vi.unstubAllGlobals();
  vi.unstubAllEnvs();
  vi.restoreAllMocks();
});

/** Sends a request to the router that the sample at `path` exports, in an action of `t`. */
async function fetchFromRouter(t, path, init) {
  const { default: router } = await app.importModule(path);
  const request = new Request("https://app.example/status", init);
  const [{ _handler: handleRequest }] = router.lookup("/status", request.method);
  let response;
  await t.action(async (ctx) => void (response = await handleRequest(ctx, request)));
  return response;
}

test("Better Auth allows 3 of 10 parallel sign-ins from one address, and more after its window", async () => {
  const { createRateLimitOptions } = await app.importModule("convex/betterAuth.ts");
  const t = app.createBackend();
  const signIn = (address) =>
    t.action(async (ctx) => {
      const auth = betterAuth({
        baseURL: "https://app.example",
        secret: SECRET,
        logger: { disabled: true },
        emailAndPassword: { enabled: true },
        rateLimit: createRateLimitOptions(ctx),
      });
      const headers = { "Content-Type": "application/json", "X-Forwarded-For": address };
      const request = new Request("https://app.example/api/auth/sign-in/email", {
        method: "POST",
        headers,
        body: "{}",
      });
      const response = await auth.handler(request);
      return `${response.status} ${response.headers.get("X-Retry-After")}`;
    });

  const responses = await Promise.all(createArray(10, () => signIn("203.0.113.7")));
  expect(responses.toSorted((a, b) => a.localeCompare(b))).toEqual([
    ...Array(3).fill("400 null"),
    ...Array(7).fill("429 10"),
  ]);
  expect(await signIn("203.0.113.8")).toBe("400 null");
  advanceTime(10_000);
  expect(await signIn("203.0.113.7")).toBe("400 null");
});

test("Convex Auth sends 3 links to one address, and the last still works after a refusal", async () => {
  const t = app.createBackend();
  registerEmail(t);
  registerResendStub(t);
  const challenge = components.authEmail.challenge.custom;
  const emailSender = await stubEmailSender(t);
  const fields = { purpose: "signIn", expectedUserId: null, url: "https://app.example", subject: "Sign in", intro: "" };
  vi.stubGlobal("startChallenge", (ctx, email) => ctx.runMutation(challenge.start, { ...fields, email, emailSender }));
  const sendLink = (email) => t.withRequestMetadata({ ip: "203.0.113.7" }).mutation(app.api.signIn.sendLink, { email });

  const { browserSecret } = (await runSequentially(3, () => sendLink("user@example.com"))).at(-1);
  await expect(sendLink("User@Example.com")).rejects.toMatchObject(RATE_LIMITED);

  const emails = await sentEmails(t);
  expect(emails).toHaveLength(3);
  const emailCode = new URL(/https:\S+/.exec(emails[2].text)[0]).searchParams.get("code");
  const claim = { emailCode, browserSecret, purpose: "signIn", currentUserId: null };
  expect(await t.mutation((ctx) => ctx.runMutation(challenge.complete, claim))).toMatchObject({ success: true });
});

test("customMutation and customAction share one limit of 20 for each user", async () => {
  const t = app.createBackend();
  const { save, search } = app.api.functions;
  const user = t.withIdentity({ subject: "first" });
  await runSequentially(10, () => Promise.all([user.mutation(save), user.action(search)]));

  await expect(user.mutation(save)).rejects.toMatchObject(RATE_LIMITED);
  await expect(user.action(search)).rejects.toMatchObject(RATE_LIMITED);
  await expect(t.mutation(save)).rejects.toThrow("Not signed in");
  expect(await t.withIdentity({ subject: "second" }).mutation(save)).toBe("saved");
});

test("corsRouter does not count preflights, and exposes the headers of a 429", async () => {
  const t = app.createBackend();
  const sendRequest = (method) =>
    fetchFromRouter(t, "convex/cors.ts", { method, headers: { Origin: "https://browser.example" } });
  expect((await sendRequest("OPTIONS")).status).toBe(204);
  const responses = await runSequentially(21, () => sendRequest("GET"));

  expect(responses.findIndex(({ status }) => status === 429)).toBe(20);
  const { headers } = responses[20];
  expect(headers.get("Access-Control-Allow-Origin")).toBe("https://browser.example");
  const exposedNames = headers.get("Access-Control-Expose-Headers").toLowerCase().split(/, */);
  expect(exposedNames).toEqual(
    expect.arrayContaining([...headers.keys()].filter((name) => /retry|ratelimit/.test(name))),
  );
});

test("Hono on Convex sets quota headers, and responds with 429 after 20 requests", async () => {
  const t = app.createBackend();
  const responses = await runSequentially(21, () => fetchFromRouter(t, "convex/hono.ts"));
  expect(responses.findIndex(({ status }) => status === 429)).toBe(20);
  expect(responses[0].headers.get("X-RateLimit-Remaining")).toBe("19");
  expect(responses[20].headers.get("Retry-After")).toBe("60");
});

test("Workpool attempts are at least 500 ms apart, including retries", async () => {
  const t = app.createBackend();
  workpoolTest.register(t);
  vi.spyOn(console, "error").mockImplementation(() => {});
  const attemptTimes = [];
  const failedRecipients = new Set();
  vi.stubGlobal("deliver", async (to) => {
    attemptTimes.push(Date.now());
    if (failedRecipients.has(to)) return;
    failedRecipients.add(to);
    throw new Error("The first attempt fails");
  });
  const pool = new Workpool(components.workpool, { maxParallelism: 10, logLevel: "ERROR" });
  const jobs = createArray(6, (index) => ({ to: `user${index}@example.com` }));
  await t.mutation((ctx) => pool.enqueueActionBatch(ctx, app.api.mail.send, jobs, { retry: true }));

  // The clock moves only between function calls, so an attempt's time is exactly when its delay ended.
  for (let step = 0; step < 5000 && attemptTimes.length < 12; step++) {
    await vi.dynamicImportSettled();
    await t.run(async () => {});
    vi.advanceTimersToNextTimer();
  }
  expect(attemptTimes).toHaveLength(12);
  const intervals = attemptTimes.slice(1).map((time, index) => time - attemptTimes[index]);
  expect(Math.min(...intervals)).toBeGreaterThanOrEqual(500);
});

test("the Next.js proxy responds with 429 after 100 requests from one address", async () => {
  const t = app.createBackend();
  vi.stubEnv("CONVEX_SITE_URL", "https://app.example");
  vi.stubEnv("RATE_LIMITER_SECRET", SECRET);
  vi.stubGlobal("fetch", (url, init) => t.fetch(new URL(url).pathname, init));
  const { proxy } = await app.importModule("proxy.ts");
  const sendRequest = (address) =>
    proxy(new NextRequest("https://app.example/api/items", { headers: { "X-Forwarded-For": address } }));

  const responses = await Promise.all(createArray(101, () => sendRequest("203.0.113.7")));
  expect(responses.findIndex(({ status }) => status === 429)).toBe(100);
  expect((await sendRequest("203.0.113.8")).headers.get("x-middleware-next")).toBe("1");
});
