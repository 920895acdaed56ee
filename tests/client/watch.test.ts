import { defineTestApp } from "convex-test";
import { defineSchema } from "convex/server";
import { ConvexError, v } from "convex/values";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { RateLimiter } from "../../src/index.ts";
import { quotaAt } from "../../src/quota.ts";
import { testComponent } from "../support/testComponent.ts";

const START_TIME = Date.UTC(2027, 0, 31, 12);
const user1 = { key: "user1", tenantId: "acme" };

beforeEach(() => void vi.useFakeTimers({ now: START_TIME, toFake: ["Date"] }));
afterEach(() => void vi.useRealTimers());

/** Runs an app that watches one limit, for `user1` unless `options` is given. */
function openWatch(config, options = user1) {
  const app = defineTestApp({ schema: defineSchema({}), components: { rateLimiter: testComponent } });
  const limiter = new RateLimiter(
    app.components.rateLimiter,
    { chat: config, other: { limit: 99, window: "1h" } },
    { plans: { pro: { chat: { limit: 7 } } } },
  );
  const { api, createTest } = app.defineModules({ chat: limiter.watch("chat", options) });
  const t = createTest({ transactionLimits: true });
  const callFromMutation = (method, ...args) => t.mutation((ctx) => limiter[method](ctx, ...args));
  const consume = (cost = 1, request = user1) => callFromMutation("check", "chat", { ...request, cost });
  return { t, api, callFromMutation, consume, readSnapshot: (args = {}) => t.query(api.chat.query, args) };
}

const getSubject = async (ctx) => (await ctx.auth.getUserIdentity())?.subject ?? null;

describe("quotaAt with a snapshot from watch", () => {
  const bucket = { algorithm: "token-bucket", limit: 7, window: "1m" };
  const setTemporary = (settings) => (callFromMutation) =>
    callFromMutation("setTenant", { tenantId: "acme", expiresAt: START_TIME + 9000, ...settings });

  describe.for([
    ["a fixed window", { limit: 7, window: "1m" }],
    ["a sliding window", { algorithm: "sliding-window", limit: 7, window: "1m" }],
    ["a bucket", { ...bucket, capacity: 4 }],
    ["a bucket with interval refill", { ...bucket, capacity: 8, refill: "interval" }],
    ["a bucket with maxWait", { ...bucket, maxWait: "10s" }],
    ["a lock that outlasts its window", { limit: 7, window: "10s", lockout: "1m" }],
    ["a calendar month", { limit: 7, window: { every: "month", timeZone: "Asia/Kolkata" } }],
    ["a sharded fixed window", { limit: 7, window: "1m", shards: 4 }],
    ["a sharded sliding window", { algorithm: "sliding-window", limit: 7, window: "1m", shards: 4 }],
    ["a rule", { limit: 99, window: "1h", rules: [{ id: "all", limit: 7, window: "30s" }] }],
    ["a higher limit that expires", { limit: 3, window: "1m" }, setTemporary({ multiplier: 2 })],
    ["a lower limit that expires", { limit: 20, window: "1m" }, setTemporary({ limits: [{ name: "chat", limit: 4 }] })],
    ["a suspension that expires", { limit: 7, window: "1m" }, setTemporary({ multiplier: 0 })],
    [
      "credits",
      { limit: 5, window: "1m", credits: true },
      (callFromMutation) => callFromMutation("grantCredits", "chat", { ...user1, amount: 4, idempotencyKey: "order" }),
    ],
    ["a temporary plan", { limit: 4, window: "1m" }, setTemporary({ plan: "pro" })],
    [
      "a block",
      { limit: 7, window: "1m" },
      (callFromMutation) => callFromMutation("block", { ...user1, name: "chat", duration: "20s" }),
    ],
  ])("of %s", ([, config, arrange]) => {
    async function openExhaustedWatch() {
      const app = openWatch(config);
      await arrange?.(app.callFromMutation);
      for (let second = 1; second <= 8; second++) {
        vi.setSystemTime(START_TIME + second * 1000);
        await app.consume();
      }
      return { ...app, snapshot: await app.readSnapshot() };
    }

    test("equals peek at later times, and the snapshot does not change", async () => {
      const { callFromMutation, readSnapshot, snapshot } = await openExhaustedWatch();

      for (const time of [
        Date.now(),
        START_TIME + 9000,
        START_TIME + 30_000,
        START_TIME + 62_000,
        START_TIME + 86_400_000,
      ]) {
        vi.setSystemTime(time);
        expect(quotaAt(snapshot, time)).toMatchObject(await callFromMutation("peek", "chat", user1));
        expect(await readSnapshot()).toEqual(snapshot);
      }
    });

    test.for([1, 3, 5, 8, 50])("equals previewCheck and check for a cost of %d", async (cost) => {
      const { callFromMutation, consume, snapshot } = await openExhaustedWatch();
      const pickDecision = ({ allowed, reason, retryAfter }) => ({ allowed, reason, retryAfter });
      const expected = pickDecision(quotaAt(snapshot, Date.now(), cost));
      expect(pickDecision(await callFromMutation("previewCheck", "chat", { ...user1, cost }))).toEqual(expected);
      expect(pickDecision(await consume(cost))).toEqual(expected);
    });

    test("returns the retryAfter at which check first allows the request", async () => {
      const { consume, snapshot } = await openExhaustedWatch();
      const retryTime = Date.now() + quotaAt(snapshot, Date.now(), 3).retryAfter;

      vi.setSystemTime(retryTime - 1);
      expect(await consume(3)).toMatchObject({ allowed: false, reason: quotaAt(snapshot, retryTime - 1, 3).reason });
      vi.setSystemTime(retryTime);
      expect(await consume(3)).toMatchObject({ allowed: true });
    });
  });

  test("of a sharded bucket equals peek at later times", async () => {
    const { callFromMutation, consume, readSnapshot } = openWatch({ ...bucket, limit: 600, shards: 4 });
    for (let step = 0; step < 20; step++) {
      vi.setSystemTime(START_TIME + step * 101);
      await consume(25);
    }
    const snapshot = await readSnapshot();

    for (const time of [START_TIME + 2000, START_TIME + 20_000, START_TIME + 60_000]) {
      vi.setSystemTime(time);
      expect(quotaAt(snapshot, time)).toMatchObject(await callFromMutation("peek", "chat", user1));
    }
  });
});

test("watch merges the logs of all shards into one bounded log that frees no capacity early", async () => {
  const { consume, readSnapshot } = openWatch({ algorithm: "sliding-window", limit: 1000, window: "1m", shards: 4 });
  for (let hit = 0; hit < 200; hit++) {
    vi.setSystemTime(START_TIME + hit * 51);
    await consume();
  }
  const snapshot = await readSnapshot();

  expect(snapshot[0].counter.hits.length).toBeLessThanOrEqual(256);
  expect(quotaAt(snapshot, START_TIME + 59_999).remaining).toBe(800);
  expect(quotaAt(snapshot, START_TIME + 60_600).remaining).toBeGreaterThan(800);
});

test.for([{ shadow: true }, { rules: [{ bypass: true }] }])(
  "quotaAt allows any cost for a limit with %j",
  async (option) => {
    const { consume, readSnapshot } = openWatch({ limit: 1, window: "1m", ...option });
    await consume();

    expect(quotaAt(await readSnapshot(), START_TIME, 5)).toMatchObject({ allowed: true, remaining: 1 });
  },
);

describe("the query from watch", () => {
  const config = { limit: 5, window: "1m" };

  test("returns the quota of the signed-in user", async () => {
    const { t, api, consume } = openWatch(config, { key: getSubject });
    await consume(2, { key: "user1" });
    const getRemaining = async (subject) =>
      quotaAt(await t.withIdentity({ subject }).query(api.chat.query, {}), START_TIME).remaining;

    expect([await getRemaining("user1"), await getRemaining("user2")]).toEqual([3, 5]);
  });

  test("returns null for a null key, without computing the tenant", async () => {
    const tenantId = vi.fn<() => string>();

    expect(await openWatch(config, { key: getSubject, tenantId }).readSnapshot()).toBeNull();
    expect(tenantId).not.toHaveBeenCalled();
  });

  test("runs load once, passes its result to each option, and returns null if it does", async () => {
    const load = vi.fn(async (ctx) => ((await getSubject(ctx)) === null ? null : user1));
    const options = { load, key: (_ctx, _args, user) => user.key, tenantId: (_ctx, _args, user) => user.tenantId };
    const { t, api, consume, readSnapshot } = openWatch(config, options);
    await consume(2);

    expect(quotaAt(await t.withIdentity({ subject: "user1" }).query(api.chat.query, {}), START_TIME).remaining).toBe(3);
    expect(load).toHaveBeenCalledOnce();
    expect(await readSnapshot()).toBeNull();
  });

  test.for([undefined, ""])("throws for the key %j", async (key) => {
    await expect(openWatch(config, { key: () => key }).readSnapshot()).rejects.toMatchObject({
      data: { code: "RATE_KEY_MISSING" },
    });
  });

  test.for(["name", "key", "tenantId", "context", "limit"])("rejects the undeclared argument %s", async (field) => {
    await expect(openWatch(config).readSnapshot({ [field]: "other" })).rejects.toThrow(`Unexpected field \`${field}\``);
  });

  test("passes declared arguments only to the option functions", async () => {
    const { consume, readSnapshot } = openWatch(config, {
      args: { room: v.string(), key: v.optional(v.string()) },
      key: (_ctx, { room }) => {
        if (room === "private") throw new ConvexError("Not a member");
        return `room:${room}`;
      },
    });
    await consume(4, { key: "room:lobby" });

    expect(quotaAt(await readSnapshot({ room: "lobby", key: "room:hall" }), START_TIME).remaining).toBe(1);
    await expect(readSnapshot({ room: "private" })).rejects.toThrow("Not a member");
  });

  test("returns no key, tenant, name or rule", async () => {
    const request = { ...user1, context: { metadata: { plan: "pro" } } };
    const conditions = [{ field: "metadata.plan", operator: "eq", value: "pro" }];
    const { callFromMutation, consume, readSnapshot } = openWatch(
      { ...config, rules: [{ id: "pro", conditions, limit: 50 }] },
      request,
    );
    await callFromMutation("setTenant", { tenantId: "acme", multiplier: 2, limits: [{ name: "other", limit: 7 }] });
    await consume(1, request);

    expect(await readSnapshot()).toEqual([
      {
        from: 0,
        algorithm: "fixed-window",
        limit: 100,
        capacity: 100,
        window: 60_000,
        blockedUntil: 0,
        counter: { at: START_TIME, used: 1, endsAt: START_TIME + 60_000 },
      },
    ]);
  });

  test("comes with a mutation that returns the server's time", async () => {
    const { t, api } = openWatch(config);

    expect(await t.mutation(api.chat.serverTime, {})).toBe(START_TIME);
  });
});
