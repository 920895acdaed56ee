// convex-test scans a whole table for each lookup, so the large tables are on the simulator.
import { expect, test } from "vitest";
import { Backend } from "../support/simulator/backend.ts";
import { DAY_MS } from "../support/time.ts";

const schedulePurge = (backend) => backend.schedule({ at: backend.now, path: "purge:run", args: {} });

async function createCounters(backend, count, createLimit) {
  for (let start = 0; start < count; start += 50) {
    await backend.call("rateLimits:checkRateLimits", {
      limits: Array.from({ length: 50 }, (_, i) => createLimit(start + i)),
    });
  }
}

test("the purge deletes 40,000 idle keys while a hot one is being written", { timeout: 120_000 }, async () => {
  const backend = new Backend({ snapshotLag: 200 });
  const hot = { key: "hot", limit: 1e6, window: "30d", shards: 1 };
  await backend.call("rateLimits:checkRateLimit", hot);
  await createCounters(backend, 40_000, (i) => ({ key: `ip:${i}`, limit: 5, window: "1m" }));
  backend.now += 9 * DAY_MS;
  let [allowedCount, documentCountDuringLoad] = [1, Infinity];
  for (let i = 0; i < 1500; i++) {
    backend.submit(backend.now + i * 40, "rateLimits:checkRateLimit", hot, ({ value }) => {
      allowedCount += value.allowed;
      documentCountDuringLoad = backend.store.docs.size;
    });
  }
  schedulePurge(backend);
  await backend.drain();
  expect(documentCountDuringLoad).toBe(1);
  expect((await backend.call("rateLimits:peek", hot)).value.remaining).toBe(1e6 - allowedCount);
});

test("the purge keeps a key that was written after its snapshot", async () => {
  const backend = new Backend();
  const limit = { key: "key", limit: 1, window: "1m" };
  await backend.call("rateLimits:checkRateLimit", limit);
  backend.now += DAY_MS;
  backend.freezeSnapshots();
  await backend.call("rateLimits:checkRateLimit", limit);
  schedulePurge(backend);
  await backend.drain();
  expect((await backend.call("rateLimits:checkRateLimit", limit)).value).toMatchObject({ allowed: false });
});

test(
  "erase deletes a tenant's 40,000 documents, shards and holds included, and none of another tenant",
  { timeout: 120_000 },
  async () => {
    const backend = new Backend();
    // Each key is in two consecutive batches, so that it gets a head, a shard and two holds.
    const createLimit = (tenantId) => (i) => ({
      tenantId,
      key: `user:${Math.floor(i / 100)}:${i % 50}`,
      limit: 100,
      window: "1h",
      shards: 4,
      hold: true,
    });
    await createCounters(backend, 100, createLimit("acme2"));
    const otherDocuments = [...backend.store.docs.values()];
    await createCounters(backend, 20_000, createLimit("acme"));
    expect(backend.store.docs.size).toBe(40_000 + otherDocuments.length);

    expect((await backend.call("admin:erase", { tenantId: "acme" })).value).toEqual({ done: false });
    await backend.drain();
    expect([...backend.store.docs.values()]).toEqual(otherDocuments);
  },
);

test("erase deletes 5,000 holds of one key", { timeout: 60_000 }, async () => {
  const backend = new Backend();
  await createCounters(backend, 5000, () => ({ key: "key", limit: 1e6, window: "1h", hold: true }));
  await backend.call("admin:erase", { key: "key" });
  await backend.drain();
  expect(backend.store.docs.size).toBe(0);
});

test("a name and a tenant add three reads, and a pattern adds a nested call only if its field is present", async () => {
  const backend = new Backend();
  const limit = { key: "key", limit: 100, window: "1m", name: "api", tenantId: "acme" };
  const getUsage = async (overrides) =>
    (await backend.call("rateLimits:checkRateLimit", { ...limit, ...overrides })).usage;
  const rules = [{ conditions: [{ field: "path", operator: "matches", value: "^/a" }] }];
  expect(await getUsage({})).toMatchObject({ calls: 1, ranges: 4 });
  expect(await getUsage({ tenantId: undefined })).toMatchObject({ calls: 1, ranges: 3 });
  expect(await getUsage({ rules })).toMatchObject({ calls: 1 });
  expect(await getUsage({ rules, context: { path: "/b" } })).toMatchObject({ calls: 2 });
});
