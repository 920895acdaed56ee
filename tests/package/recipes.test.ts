// Runs the samples of the README and the Convex guides, from the pages' own text.
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { afterEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { countAllowed, runSequentially, sum } from "../support/collections.ts";
import { advanceTime, useFrozenClock } from "../support/fakeTimers.ts";
import { DAY_MS, HOUR_MS } from "../support/time.ts";
import { createPageApp } from "./pageApp.ts";
import { extractSampleFiles } from "./samples.ts";

const readme = await createPageApp("README.md");
const gettingStarted = await createPageApp("docs/getting-started.md");
const login = await createPageApp("docs/guides/login-protection.md");
const quotas = await createPageApp("docs/guides/quotas.md");
const tenants = await createPageApp("docs/guides/tenants-and-rules.md");
const testing = await createPageApp("docs/guides/testing.md");
const billing = await createPageApp("docs/guides/billing.md", {
  "convex/http.ts": `
    import { httpRouter } from "convex/server";
    import { webhook } from "./billing";
    const http = httpRouter();
    http.route({ path: "/billing", method: "POST", handler: webhook });
    export default http;`,
});
const { api } = readme;

useFrozenClock();
afterEach(() => void vi.unstubAllGlobals());

/** Implements a function that a page declares. */
function stubFunction(name, implementation) {
  vi.stubGlobal(name, vi.fn(implementation));
  return globalThis[name];
}

const rateLimited = { data: { code: "RATE_LIMITED" } };

test("the README's mutation allows 20 messages an hour", async () => {
  const t = readme.createBackend().withIdentity({ subject: "user" });
  const sendMessage = () => t.mutation(api.chat.send, { text: "hello" });
  await runSequentially(20, sendMessage);
  await expect(sendMessage()).rejects.toMatchObject(rateLimited);
});

test("the README's Express app responds with 429 after 100 requests", async () => {
  vi.useRealTimers();
  const server = (await readme.importModule("server.ts")).app.listen(0, "127.0.0.1");
  onTestFinished(() => server.close().closeAllConnections());
  await once(server, "listening");
  const responses = await runSequentially(101, () => fetch(`http://127.0.0.1:${server.address().port}/`));
  expect(responses.findIndex(({ status }) => status === 429)).toBe(100);
});

test("the getting started page starts 3 exports, and then reports the wait", async () => {
  const t = gettingStarted.createBackend();
  const messages = await runSequentially(4, () => t.mutation(api.exports.start, { userId: "user" }));
  expect(messages).toEqual(["Started", "Started", "Started", expect.stringMatching(/^Try again in \d+ ms$/)]);
  expect(await t.query(api.exports.getQuota, { userId: "user" })).toMatchObject({ remaining: 0 });
});

describe("the login guide", () => {
  const stubSessions = () =>
    stubFunction("startSession", async (_ctx, _email, password) => (password === "right" ? "token" : null));

  test.for(["203.0.113.7", null, "unknown, 1"])(
    "from the address %j verifies 5 of 100 guesses at any spelling of an email",
    async (ip) => {
      const startSession = stubSessions();
      const t = login.createBackend().withRequestMetadata({ ip });
      const signIn = (email, password) => t.mutation(api.login.signIn, { email, password });
      expect(await signIn("user@example.com", "right")).toEqual({ status: "ok", value: "token" });
      const spellings = ["user@example.com", " User@Example.com ", "ｕser@example.com"];
      await runSequentially(100, (index) => signIn(spellings[index % 3], `guess ${index}`));
      expect(startSession).toHaveBeenCalledTimes(1 + 5);
    },
  );

  test("verifies 20 guesses from one IPv6 network across accounts", async () => {
    const startSession = stubSessions();
    const t = login.createBackend();
    await runSequentially(30, (index) =>
      t
        .withRequestMetadata({ ip: `2001:db8::${index}` })
        .mutation(api.login.signIn, { email: `${index}@example.com`, password: "guess" }),
    );
    expect(startSession).toHaveBeenCalledTimes(20);
  });
});

describe("the billing guide", async () => {
  const { limiter, chargeTokens, raiseForOneDay } = await billing.importModule("convex/billing.ts");

  function openProduct() {
    stubFunction("verifyEvent", (request) => request.json());
    const t = billing.createBackend();
    return {
      sendEvent: (event) =>
        t.fetch("/billing", { method: "POST", body: JSON.stringify({ tenantId: "acme", ...event }) }),
      charge: (cost, userId = "user1") => t.action((ctx) => chargeTokens(ctx, "acme", userId, cost)),
      raise: (limit) => t.action((ctx) => raiseForOneDay(ctx, "acme", limit)),
      peek: (tenantId = "acme") => t.query((ctx) => limiter.peek(ctx, "tokens", { tenantId, key: "org" })),
    };
  }

  test("has fewer than 25 lines of code", () => {
    const files = Object.values(extractSampleFiles(readFileSync("docs/guides/billing.md", "utf8")));
    expect(files.join("\n").match(/^\s*[^\s/]/gm).length).toBeLessThan(25);
  });

  test("keeps the usage through an upgrade and a downgrade, until the customer's own billing day", async () => {
    const { charge, peek, sendEvent } = openProduct();
    await charge(10_000);
    await expect(charge(1)).rejects.toMatchObject(rateLimited);
    await sendEvent({ plan: "team", billingAnchor: Date.parse("2026-03-20T12:00Z") });
    await charge(600_000);
    const resetAt = Date.parse("2027-01-20T12:00Z");
    expect(await peek()).toMatchObject({ limit: 5e6, remaining: 4_390_000, resetAt });
    await sendEvent({ plan: "pro" });
    await expect(charge(1, "user2")).rejects.toMatchObject({ data: { name: "tokens", limit: 500_000, resetAt } });
    vi.setSystemTime(resetAt);
    expect([await peek(), await peek("other")]).toMatchObject([{ remaining: 500_000 }, { remaining: 10_000 }]);
  });

  test("limits each seat within the organization's budget", async () => {
    const { charge, peek, sendEvent } = openProduct();
    await sendEvent({ plan: "pro" });
    await charge(200_000);
    await expect(charge(1)).rejects.toMatchObject({ data: { name: "seat" } });
    await charge(1, "user2");
    expect(await peek()).toMatchObject({ remaining: 299_999 });
  });

  test("grants a top-up once when it is delivered twice", async () => {
    const { charge, peek, sendEvent } = openProduct();
    await runSequentially(2, () => sendEvent({ id: "event1", amount: 5000 }));
    await charge(12_000);
    expect(await peek()).toMatchObject({ remaining: 3000, credits: 3000 });
  });

  test("ends a day's raise at the plan's limit", async () => {
    const { peek, raise, sendEvent } = openProduct();
    await sendEvent({ plan: "pro" });
    await raise(2e6);
    expect(await peek()).toMatchObject({ limit: 2e6 });
    advanceTime(DAY_MS + 1000);
    expect(await peek()).toMatchObject({ limit: 500_000 });
  });
});

describe("the quota guide", () => {
  test("meters true tokens, sends one email at 80%, and charts 30 days", async () => {
    stubFunction("complete", async () => ({ text: "reply", tokens: 4000 }));
    const sendEmail = stubFunction("sendEmail", async () => {});
    const t = quotas.createBackend();
    const ask = () => t.action(api.billing.ask, { orgId: "acme", prompt: "question" });
    await runSequentially(19, ask);
    await t.finishAllScheduledFunctions(vi.runAllTimers);
    expect(sendEmail).not.toHaveBeenCalled();
    advanceTime(DAY_MS);
    await runSequentially(5, ask);
    await expect(ask()).rejects.toMatchObject({ data: { code: "RATE_LIMITED", remaining: 4000 } });
    await t.finishAllScheduledFunctions(vi.runAllTimers);
    expect(sendEmail).toHaveBeenCalledExactlyOnceWith("acme", "You have used 80000 of 100000 tokens.");

    const usage = (await t.query(api.billing.getChart, { orgId: "acme", to: Date.UTC(2027, 0, 6) })).map(
      ({ used }) => used,
    );
    expect([usage.length, usage.slice(-2), sum(usage)]).toEqual([30, [76_000, 20_000], 96_000]);
  });

  test("runs 3 jobs at once", async () => {
    const completion = Promise.withResolvers();
    const render = stubFunction("render", () => completion.promise);
    const t = quotas.createBackend();
    const startJob = () => t.action(api.jobs.renderVideo, { userId: "user" });
    const runningJobs = [startJob(), startJob(), startJob()];
    await vi.waitUntil(() => render.mock.calls.length === 3, { timeout: 30_000 });
    await expect(startJob()).rejects.toMatchObject(rateLimited);
    completion.resolve("done");
    expect([...(await Promise.all(runningJobs)), await startJob()]).toEqual(["done", "done", "done", "done"]);
  });

  test("schedules mail half a second apart, up to 30 seconds ahead", async () => {
    const deliver = stubFunction("deliver", async () => {});
    const t = quotas.createBackend();
    const enqueue = () => t.mutation(api.jobs.enqueue, { to: "user@example.com" });
    await runSequentially(61, enqueue);
    await expect(enqueue()).rejects.toMatchObject(rateLimited);
    const jobs = await t.run((ctx) => ctx.db.system.query("_scheduled_functions").collect());
    expect(jobs.map(({ scheduledTime }) => Math.round(scheduledTime - Date.now()))).toEqual(
      jobs.map((_, index) => 500 * index),
    );
    await t.finishAllScheduledFunctions(vi.runAllTimers);
    expect(deliver).toHaveBeenCalledTimes(61);
  });
});

describe("the tenants and rules guide", async () => {
  const page = await tenants.importModule("convex/limits.ts");

  function openPage() {
    const t = tenants.createBackend();
    const callPage = (name, ...args) => t.mutation((ctx) => page[name](ctx, ...args));
    return { callPage, checkPath: (path = "/") => callPage("checkRequest", "acme", "user", path) };
  }

  test.for([
    ["/", { limit: 100 }],
    ["/export", { limit: 5 }],
    ["/health", { bypassed: true }],
  ])("gives a request to %s the result %j", async ([path, expected]) => {
    expect(await openPage().checkPath(path)).toMatchObject(expected);
  });

  test("runs a rule in shadow, and keeps its count when it is enforced", async () => {
    const { callPage, checkPath } = openPage();
    await callPage("limitSearch", true);
    const results = await runSequentially(3, () => checkPath("/search"));
    expect([countAllowed(results), results.map(({ wouldRefuse }) => wouldRefuse)]).toEqual([
      3,
      [undefined, undefined, true],
    ]);
    await callPage("limitSearch", false);
    expect(await checkPath("/search")).toMatchObject({ allowed: false, limit: 2 });
  });

  test("raises a tenant for a week", async () => {
    const { callPage, checkPath } = openPage();
    await callPage("raiseForOneWeek", "acme");
    expect(await callPage("explainLimit", "acme", "user")).toMatchObject({ limit: 1000, source: "tenant" });
    advanceTime(7 * DAY_MS + 1000);
    expect(await checkPath()).toMatchObject({ limit: 100 });
  });

  test("blocks a key for an hour, and a raise does not end a suspension", async () => {
    const { callPage, checkPath } = openPage();
    await callPage("blockKey", "acme", "user");
    expect(await checkPath("/health")).toMatchObject({ reason: "blocked" });
    advanceTime(HOUR_MS + 1000);
    expect(await checkPath()).toMatchObject({ allowed: true });
    await callPage("suspendTenant", "acme");
    await callPage("raiseForOneWeek", "acme");
    expect(await checkPath()).toMatchObject({ reason: "blocked" });
    expect((await callPage("listThrottled")).entries).toEqual([{ tenantId: "acme", reason: "suspended" }]);
  });
});

// That sample is a test file, so importing it adds its test to this file.
await testing.importModule("convex/limits.test.ts");
