// One document of every kind, as the first release stored it (format 1). Add documents, but never change one: every
// later release must open what an earlier one stored.
import { expect, test, vi } from "vitest";
import { openComponent } from "../support/component.ts";
import { useFrozenClock } from "../support/fakeTimers.ts";
import { HOUR_MS } from "../support/time.ts";

useFrozenClock();

const STORED_AT = 1_800_000_000_000;
const toBytes = (...values) => new Uint8Array(values).buffer;
/** STORED_AT as unsigned LEB128. */
const ENCODED_TIME = [128, 160, 241, 194, 177, 52];

const policy = {
  algorithm: "fixed-window",
  limit: 10,
  capacity: 10,
  window: HOUR_MS,
  stepped: false,
  refillFrom: 0,
  shards: 1,
  shadow: false,
  bypass: false,
  blockedUntil: 0,
};
const createFixedWindow = (used) => ({
  kind: "f3600000",
  limit: 10,
  state: { at: STORED_AT, used, endsAt: STORED_AT + HOUR_MS },
});
const lock = { until: STORED_AT + 2 * HOUR_MS, count: 1 };

const COUNTERS = {
  fixed: createFixedWindow(1),
  calendar: {
    kind: "fmonth europe/paris 86400000",
    limit: 10,
    state: { at: STORED_AT, used: 2, endsAt: 1_801_522_800_000 },
  },
  sliding: {
    kind: "s3600000",
    limit: 10,
    state: { at: STORED_AT + 200, hits: toBytes(...ENCODED_TIME, 1, 200, 1, 2) },
  },
  bucket: {
    kind: "t3600000",
    limit: 10,
    capacity: 20,
    state: { at: STORED_AT, used: 4, part: 0, rate: 10, lows: toBytes(...ENCODED_TIME, 4) },
  },
  stepped: { kind: "t3600000", limit: 10, state: { at: STORED_AT, used: 5, part: 60_000, rate: 1, batch: 10 } },
  locked: { ...createFixedWindow(10), lock },
  ruleWithId: { ...createFixedWindow(6), tenantId: "acme", name: "api", rule: "#pro" },
  ruleWithoutId: { ...createFixedWindow(7), rule: "vY2ljqyJF00Mgt/FT+2SeXPv" },
  spread: { ...createFixedWindow(1), width: 2, shards: "auto", epoch: 2, heat: 600 },
};

async function openStoredData() {
  const component = openComponent();
  const holds = await component.t.run(async ({ db }) => {
    const heads = {};
    for (const [key, fields] of Object.entries(COUNTERS)) heads[key] = await db.insert("counters", { key, ...fields });
    await db.insert("shards", { head: heads.spread, slot: 0, epoch: 2, state: createFixedWindow(3).state });
    await db.insert("shards", { head: heads.spread, slot: 1, epoch: 1, state: createFixedWindow(4).state });
    await db.insert("tenants", {
      tenantId: "acme",
      multiplier: 2,
      limits: [{ name: "api", limit: 50 }],
      expiresAt: STORED_AT + HOUR_MS,
    });
    await db.insert("rules", {
      name: "api",
      rules: [{ id: "pro", limit: 20, conditions: [{ field: "metadata.plan", operator: "in", value: ["pro"] }] }],
    });
    await db.insert("blocks", { tenantId: "acme", name: "api", key: "blocked", expiresAt: STORED_AT + HOUR_MS });
    const insertHold = async (key, cost, policyFields, portion) => ({
      holdId: await db.insert("holds", {
        key,
        cost,
        expiresAt: STORED_AT + HOUR_MS,
        charges: [
          {
            head: heads[key],
            policy: { ...policy, ...policyFields },
            portions: [{ amount: cost, receipt: STORED_AT + HOUR_MS, ...portion }],
          },
        ],
      }),
    });
    return [
      await insertHold("spread", 2, { shards: "auto" }, { shard: { slot: 0, epoch: 2 } }),
      await insertHold("locked", 1, { lockout: [2 * HOUR_MS] }, { lock: { started: lock } }),
      await insertHold("bucket", 4, { algorithm: "token-bucket", capacity: 20 }, { receipt: STORED_AT }),
    ];
  });
  vi.setSystemTime(STORED_AT + 1000);
  return { ...component, holds };
}

const createRequest = (key, options) => ({ key, limit: 10, window: "1h", ...options });
const bucket = createRequest("bucket", { algorithm: "token-bucket", capacity: 20 });
const acme = { tenantId: "acme", name: "api" };

test.for([
  [createRequest("fixed"), 9, STORED_AT + HOUR_MS],
  [
    createRequest("calendar", {
      window: { every: "month", timeZone: "Europe/Paris", anchor: Date.parse("2026-06-02T00:00+02:00") },
    }),
    8,
    1_801_522_800_000,
  ],
  [createRequest("sliding", { algorithm: "sliding-window" }), 7, STORED_AT + 200 + HOUR_MS],
  [bucket, 16, STORED_AT + 0.4 * HOUR_MS],
  [createRequest("stepped", { algorithm: "token-bucket", refill: "interval" }), 5, STORED_AT + HOUR_MS - 60_000],
  [createRequest("locked"), 0, STORED_AT + 2 * HOUR_MS],
  [createRequest("ruleWithId", { ...acme, context: { metadata: { plan: "pro" } } }), 34, STORED_AT + HOUR_MS],
  [
    createRequest("ruleWithoutId", { rules: [{ conditions: [{ field: "key", operator: "neq", value: "x" }] }] }),
    3,
    STORED_AT + HOUR_MS,
  ],
  [createRequest("spread"), 6, STORED_AT + HOUR_MS],
  [createRequest("new", acme), 50, null],
  [createRequest("blocked", acme), 0, STORED_AT + HOUR_MS],
])("peek reads the stored documents of %j, even after a purge", async ([request, remaining, resetAt]) => {
  const { peek, purge } = await openStoredData();
  await purge();
  expect(await peek(request)).toMatchObject({ remaining, resetAt });
});

test("settle refunds stored holds", async () => {
  const { check, holds, settle } = await openStoredData();
  for (const hold of holds) await settle(hold, 0);
  expect([
    await check(createRequest("spread")),
    await check(createRequest("locked")),
    await check(bucket),
  ]).toMatchObject([
    { allowed: true, remaining: 7 },
    { allowed: true, remaining: 0 },
    { allowed: true, remaining: 19 },
  ]);
});
