// Opens the data that version 0.1.0 wrote (see generateFixture.ts) with today's build.
import * as client from "convex-rate-limiter";
import { createRateLimiter } from "convex-rate-limiter/standalone";
import component from "convex-rate-limiter/test";
import { makeFunctionReference } from "convex/server";
import { jsonToConvex } from "convex/values";
import { describe, expect, test, vi } from "vitest";
import { createJsonAdapter } from "../../support/adapters.ts";
import { advanceTime, useFrozenClock } from "../../support/fakeTimers.ts";
import { DAY_MS, HOUR_MS } from "../../support/time.ts";
import fixture from "./fixture.json" with { type: "json" };
import { ADAPTER_CASES, createDeployment, METERED_LIMITS, STORED_RULES, UPGRADE_TIME } from "./scenario.ts";

useFrozenClock({ now: UPGRADE_TIME, toFake: ["Date", "setTimeout", "clearTimeout"] });

/** Inserts the fixture's documents, which convex-test validates against today's schema, and its scheduled functions. */
async function restoreDeployment() {
  const deployment = createDeployment(client, component);
  const { t } = deployment;
  // convex-test assigns new ids, so references to the fixture's ids are replaced.
  const newIds = new Map();
  const toRestoredValue = (json) =>
    jsonToConvex(JSON.parse(JSON.stringify(json), (_, value) => newIds.get(value) ?? value));

  const documents = Object.entries(fixture.tables)
    .flatMap(([table, tableDocuments]) => tableDocuments.map((document) => ({ table, document })))
    .toSorted((a, b) => a.document._creationTime - b.document._creationTime);
  // The head document of a counter that was reset: its shards and a scheduled function still refer to it.
  const { head: deletedHeadId } = fixture.scheduledFunctions.find(({ name }) => name === "purge:dropShards").args;
  newIds.set(deletedHeadId, "0counters");
  for (const { table, document } of documents) {
    const { _id, _creationTime, ...fields } = document;
    // The purge's cursor is a creation time.
    vi.setSystemTime(_creationTime);
    newIds.set(_id, await t.run((ctx) => ctx.db.insert(table, toRestoredValue(fields))));
  }

  vi.setSystemTime(UPGRADE_TIME);
  for (const { name, args } of fixture.scheduledFunctions) {
    await t.run((ctx) => ctx.scheduler.runAfter(0, makeFunctionReference(name), toRestoredValue(args)));
  }
  return { ...deployment, toRestoredValue };
}

describe("after an upgrade from 0.1.0", () => {
  test("the fixture has documents in each of that version's tables, and sharded counters of each algorithm", () => {
    const tables = Object.keys(fixture.tables).filter((table) => fixture.tables[table].length > 0);
    const shardedLimits = fixture.tables.counters.filter(({ width }) => width > 1).map(({ name }) => name);

    expect(tables).toEqual(["blocks", "counters", "holds", "rules", "shards", "tenants"]);
    expect(shardedLimits).toEqual(["sharded", "shardedSliding", "shardedBucket", "autoSharded"]);
  });

  test.for(METERED_LIMITS)("the %s counter allows exactly its remaining units", async (name) => {
    const { callLimiter } = await restoreDeployment();

    expect(await callLimiter("peek", name, { key: "user" })).toMatchObject({ remaining: 70 });
    expect(await callLimiter("check", name, { key: "user", cost: 70 })).toMatchObject({ allowed: true });
    expect(await callLimiter("check", name, { key: "user" })).toMatchObject({ allowed: false, reason: "limit" });
  });

  test.for(METERED_LIMITS.flatMap((name) => [4, 25].map((cost) => [name, cost])))(
    "an open hold of 10 on the %s counter settles once, at a cost of %d",
    async ([name, cost]) => {
      const { callLimiter, toRestoredValue } = await restoreDeployment();
      const holdId = toRestoredValue(fixture.holdIds[name]);

      expect(await callLimiter("settle", { holdId, cost })).toEqual({ settled: true });
      expect(await callLimiter("settle", { holdId, cost: 0 })).toEqual({ settled: false });
      expect(await callLimiter("peek", name, { key: "user" })).toMatchObject({ remaining: 80 - cost });
    },
  );

  test("a lock lasts until its stored time, and the next lock is longer", async () => {
    const { callLimiter } = await restoreDeployment();
    const { until } = fixture.tables.counters.find(({ name }) => name === "login").lock;
    const checkLogin = () => callLimiter("check", "login", { key: "user" });

    expect(await checkLogin()).toMatchObject({ allowed: false, reason: "lockout", lockedUntil: until });
    vi.setSystemTime(until);
    expect(await checkLogin()).toMatchObject({ allowed: true, lockedUntil: until + HOUR_MS });
  });

  test("a block refuses its key until it expires", async () => {
    const { callLimiter } = await restoreDeployment();

    expect(await callLimiter("check", "fixed", { key: "blocked" })).toMatchObject({ reason: "blocked" });
    advanceTime(HOUR_MS);
    expect(await callLimiter("check", "fixed", { key: "blocked" })).toMatchObject({ allowed: true });
  });

  test("permanent tenant settings and suspensions apply", async () => {
    const { callLimiter } = await restoreDeployment();
    const check = (name, tenantId) => callLimiter("check", name, { key: "user", tenantId });

    expect(await check("fixed", "permanent")).toMatchObject({ limit: 200, remaining: 169 });
    expect(await check("sliding", "permanent")).toMatchObject({ limit: 7 });
    expect(await check("fixed", "suspended")).toMatchObject({ allowed: false, reason: "blocked" });
    expect(await check("fixed", "expired")).toMatchObject({ limit: 100 });
  });

  test.for([
    ["left unchanged", undefined],
    ["merged with a permanent value", [{ name: "bucket", limit: 9 }]],
  ])("temporary tenant settings that are %s apply until their stored expiry", async ([, limits]) => {
    const { callLimiter } = await restoreDeployment();
    const tenantId = "temporary";
    const getLimit = async (name) => (await callLimiter("peek", name, { key: "user", tenantId })).limit;
    const getLimits = async () => [await getLimit("fixed"), await getLimit("sliding"), await getLimit("bucket")];
    if (limits) await callLimiter("setTenant", { tenantId, limits });

    expect(await callLimiter("getTenant", { tenantId })).toMatchObject({ multiplier: 3 });
    expect(await getLimits()).toEqual([300, 500, limits ? 9 : 300]);
    advanceTime(HOUR_MS);
    expect(await getLimits()).toEqual([100, 100, limits ? 9 : 100]);
  });

  test.for(Object.keys(STORED_RULES))("a stored rule with %s keeps its counter and its open hold", async (title) => {
    const { callLimiter, toRestoredValue } = await restoreDeployment();
    const { limit, resetAt, holdId } = toRestoredValue(fixture.ruleResults[title]);
    const request = { key: "user", context: STORED_RULES[title].context };

    expect(await callLimiter("peek", "ruled", request)).toMatchObject({ limit, resetAt, remaining: limit - 3 });
    expect(await callLimiter("settle", { holdId, cost: 1 })).toEqual({ settled: true });
    expect(await callLimiter("check", "ruled", request)).toMatchObject({ allowed: true, remaining: limit - 2 });
  });

  test("getRules and list return the stored rules and counters", async () => {
    const { callLimiter } = await restoreDeployment();
    const { counters } = await callLimiter("list", { keyPrefix: "user" });

    expect(await callLimiter("getRules", { name: "ruled" })).toEqual(
      Object.values(STORED_RULES).map(({ rule }) => rule),
    );
    expect(new Set(counters.map(({ name }) => name))).toEqual(new Set([...METERED_LIMITS, "login", "ruled"]));
  });

  test("a pending erasure, purge and shard deletion finish, and delete nothing else", async () => {
    const { t, callLimiter, readTable } = await restoreDeployment();
    const isObsolete = ({ tenantId, key }) => tenantId === "erased" || key.startsWith("expired");
    const obsoleteCounters = (await readTable("counters")).filter(isObsolete);
    const retainedIds = (await readTable("counters")).filter((counter) => !isObsolete(counter)).map(({ _id }) => _id);
    const listOrphanShards = async () => (await readTable("shards")).filter(({ head }) => !retainedIds.includes(head));
    expect(obsoleteCounters).toHaveLength(8);
    expect(await listOrphanShards()).not.toEqual([]);

    await t.finishAllScheduledFunctions(vi.runAllTimers);

    const jobs = await t.run((ctx) => ctx.db.system.query("_scheduled_functions").collect());
    expect(jobs.slice(0, 3).map(({ name }) => name)).toEqual(["purge:dropShards", "admin:eraseRest", "purge:run"]);
    expect(jobs.filter(({ state }) => state.kind !== "success")).toEqual([]);
    expect((await readTable("counters")).map(({ _id }) => _id)).toEqual(retainedIds);
    expect(await listOrphanShards()).toEqual([]);
    expect((await readTable("tenants")).map(({ tenantId }) => tenantId)).toEqual([
      "permanent",
      "suspended",
      "temporary",
    ]);
    for (const name of METERED_LIMITS) {
      expect(await callLimiter("peek", name, { key: "user" })).toMatchObject({ remaining: 70 });
    }
  });

  test("the purge deletes every stored document that expires", async () => {
    const { t, readTable } = await restoreDeployment();
    await t.finishAllScheduledFunctions(vi.runAllTimers);
    advanceTime(200 * DAY_MS);

    await t.mutation(makeFunctionReference("purge:run"), {});
    await t.finishAllScheduledFunctions(vi.runAllTimers);

    for (const table of ["counters", "shards", "holds", "blocks"]) expect(await readTable(table)).toEqual([]);
    expect((await readTable("tenants")).map(({ tenantId }) => tenantId)).toEqual(["permanent", "suspended"]);
  });

  test("the endpoint accepts a request from a 0.1.0 server, and continues its counter", async () => {
    const { t } = await restoreDeployment();
    const response = await t.fetch(fixture.fleetRequest.path, fixture.fleetRequest.init);

    expect(await response.json()).toMatchObject({ answers: [{ allowed: true, remaining: 94 }] });
  });

  test.for(Object.keys(ADAPTER_CASES))("an adapter's %s state keeps its key and its usage", async (title) => {
    const { options, context } = ADAPTER_CASES[title];
    const storage = createJsonAdapter();
    for (const [key, json] of fixture.adapterEntries) storage.entries.set(key, json);

    const result = await createRateLimiter({ ...options, storage }).check(context);

    expect(result).toMatchObject(title === "lockout" ? { reason: "lockout" } : { allowed: true, remaining: 96 });
    expect(storage.entries.size).toBe(fixture.adapterEntries.length);
  });
});
