import { ConvexError, v } from "convex/values";
import { beforeEach, describe, expect, onTestFinished, test, vi } from "vitest";
import { openApp } from "../support/app.ts";
import { advanceTime, useFrozenClock } from "../support/fakeTimers.ts";
import { matchConvexConfigError } from "../support/matchers.ts";
import { MINUTE_MS } from "../support/time.ts";

useFrozenClock();

const limits = { account: { limit: 5, window: "15m", lockout: "1h" }, address: { limit: 8, window: "15m" } };
const createRequests = (account) => [
  { name: "account", key: account },
  { name: "address", key: "203.0.113.7" },
];

let workCount;
beforeEach(() => void (workCount = 0));

const WORK_BY_BEHAVIOR = {
  right: () => "token",
  zero: () => 0,
  false: () => false,
  null: () => null,
  nothing: () => {},
  explained: () => Promise.reject(new ConvexError({ code: "WRONG_PASSWORD" })),
  crash: () => Promise.reject(new Error("hash of hunter2 differs")),
};

function openLogin() {
  const testApp = openApp(limits, {}, (app) => ({
    verify: app.mutation({
      args: { behavior: v.string() },
      async handler(ctx, { behavior }) {
        workCount++;
        await ctx.db.insert("notes", { text: behavior });
        return WORK_BY_BEHAVIOR[behavior]();
      },
    }),
  }));
  const { api, limiter, t } = testApp;
  const attemptLogin = (behavior, account = "user1", functionType = "mutation") =>
    t[functionType]((ctx) => limiter.attempt(ctx, createRequests(account), api.verify, { behavior }));
  return { ...testApp, attemptLogin };
}

describe.for(["mutation", "action"])("attempt in a %s", (functionType) => {
  test.for(["false", "explained"])("runs the work 5 times for 100 failures (%s) at a limit of 5", async (behavior) => {
    const { attemptLogin } = openLogin();
    const statuses = [];
    for (let index = 0; index < 100; index++)
      statuses.push((await attemptLogin(behavior, "user1", functionType)).status);
    expect(workCount).toBe(5);
    expect(statuses.lastIndexOf("failed")).toBe(4);
    expect(await attemptLogin("right", "user1", functionType)).toMatchObject({
      status: "limited",
      result: { name: "account", reason: "lockout" },
    });
  });

  test("rolls back failed work, and returns no message of an unexpected error", async () => {
    const logError = vi.spyOn(console, "error").mockImplementation(() => {});
    onTestFinished(() => logError.mockRestore());
    const { attemptLogin, listNotes } = openLogin();
    const outcomes = [];
    for (const behavior of Object.keys(WORK_BY_BEHAVIOR))
      outcomes.push(await attemptLogin(behavior, behavior, functionType));
    const failed = { status: "failed", error: "Attempt failed" };
    expect(outcomes).toEqual([
      { status: "ok", value: "token" },
      { status: "ok", value: 0 },
      failed,
      failed,
      failed,
      { status: "failed", error: { code: "WRONG_PASSWORD" } },
      failed,
    ]);
    expect(await listNotes()).toEqual(["right", "zero"]);
    expect(logError).toHaveBeenCalledOnce();
  });
});

test("attempt runs the work 5 times for 50 parallel failures at a limit of 5", async () => {
  const { callFromAction } = openLogin();
  await Promise.all(
    Array.from({ length: 50 }, () => callFromAction("attempt", createRequests("user1"), async () => ++workCount < 0)),
  );
  expect(workCount).toBe(5);
});

test("a successful attempt does not refund the earlier failures of its address", async () => {
  const { callFromAction, attemptLogin } = openLogin();
  for (let index = 0; index < 7; index++) {
    await attemptLogin("false", `victim${index}`);
    expect(await attemptLogin("right", "own")).toMatchObject({ status: "ok" });
  }
  expect(await callFromAction("peek", "address", { key: "203.0.113.7" })).toMatchObject({ remaining: 1 });
});

test("a successful attempt that consumes the last unit leaves no lock", async () => {
  const { attemptLogin } = openLogin();
  for (let index = 0; index < 4; index++) await attemptLogin("false");
  for (let index = 0; index < 2; index++) expect(await attemptLogin("right")).toMatchObject({ status: "ok" });
});

test("attempt rejects a callback in a mutation, and an empty batch, before running the work", async () => {
  const { callFromAction, limiter, t } = openLogin();
  const work = () => ++workCount;
  await expect(t.mutation((ctx) => limiter.attempt(ctx, createRequests("user1"), work))).rejects.toEqual(
    matchConvexConfigError(/only in an action/),
  );
  await expect(callFromAction("attempt", [], work)).rejects.toEqual(matchConvexConfigError(/at least one limit/));
  expect(workCount).toBe(0);
  expect(await callFromAction("attempt", createRequests("user1")[0], work)).toEqual({ status: "ok", value: 1 });
});

test("attempt does not lock a key when only the last of five overlapping attempts fails", async () => {
  const { callFromAction } = openLogin();
  const attempts = [];
  for (let index = 0; index < 5; index++) {
    const [started, work] = [Promise.withResolvers(), Promise.withResolvers()];
    const outcome = callFromAction("attempt", createRequests("user1"), () => (started.resolve(), work.promise));
    await started.promise;
    attempts.push({ work, outcome });
  }
  for (const [index, { work, outcome }] of attempts.entries()) {
    work.resolve(index < 4);
    await outcome;
  }
  expect(await callFromAction("peek", "account", { key: "user1" })).toMatchObject({ remaining: 4 });
});

describe("withSlot", () => {
  const jobs = { jobs: { limit: 3, window: "10m", algorithm: "sliding-window" }, fixed: { limit: 3, window: "10m" } };
  const user = { key: "user" };

  test("runs 3 jobs at once at a limit of 3, and frees a slot when the work returns or throws", async () => {
    const { callFromAction } = openApp(jobs);
    const runningJobs = [];
    for (let index = 0; index < 3; index++) {
      const [started, work] = [Promise.withResolvers(), Promise.withResolvers()];
      const done = callFromAction("withSlot", "jobs", user, () => (started.resolve(), work.promise));
      await started.promise;
      runningJobs.push({ ...work, done });
    }
    await expect(callFromAction("withSlot", "jobs", user, () => ++workCount)).rejects.toMatchObject({
      data: { code: "RATE_LIMITED" },
    });
    runningJobs[0].resolve("report");
    expect(await runningJobs[0].done).toBe("report");
    runningJobs[1].reject(new Error("broke"));
    await expect(runningJobs[1].done).rejects.toThrow("broke");
    expect(await callFromAction("peek", "jobs", user)).toMatchObject({ remaining: 2 });
    expect(workCount).toBe(0);
  });

  test("frees abandoned slots after the window, and a late or repeated settle frees no other slot", async () => {
    const { callFromAction } = openApp(jobs);
    const acquireSlot = () => callFromAction("check", "jobs", { ...user, hold: true });
    const abandonedHolds = [await acquireSlot(), await acquireSlot(), await acquireSlot()];
    advanceTime(10 * MINUTE_MS - 1);
    expect(await acquireSlot()).toMatchObject({ allowed: false });
    advanceTime(1);
    const [first] = [await acquireSlot(), await acquireSlot(), await acquireSlot()];
    for (const { holdId } of [...abandonedHolds, first, first]) await callFromAction("settle", { holdId, cost: 0 });
    expect([await acquireSlot(), await acquireSlot()]).toMatchObject([{ allowed: true }, { allowed: false }]);
  });

  test.for([1, Infinity])("frees the slot after %d settle calls fail on write conflicts", async (failureCount) => {
    const { callFromAction, limiter, t } = openApp(jobs);
    let settleCount = 0;
    await t.action((ctx) => {
      const runMutation = async (reference, args) => {
        if (args.holdIds && settleCount++ < failureCount)
          throw new Error("Documents changed while this mutation was being run");
        return ctx.runMutation(reference, args);
      };
      return limiter.withSlot({ ...ctx, runMutation }, "jobs", user, () => null);
    });
    await t.finishAllScheduledFunctions(vi.runAllTimers);
    expect(await callFromAction("peek", "jobs", user)).toMatchObject({ remaining: 3 });
  });

  test("rejects a limit that is not a sliding window", async () => {
    await expect(openApp(jobs).callFromAction("withSlot", "fixed", user, () => 1)).rejects.toEqual(
      matchConvexConfigError(/sliding-window/),
    );
  });
});
