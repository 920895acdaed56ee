// Builds version 0.1.0 from git history, writes data with it, and saves the data as fixture.json.
// Run after a change to this file or scenario.ts: node tests/package/upgrade/generateFixture.ts && npm run format
import { writeFile } from "node:fs/promises";
import { join } from "node:path";
import { mock } from "node:test";
import { anyApi } from "convex/server";
import { convexToJson } from "convex/values";
import { execa } from "execa";
import { createTempDirectory } from "../../../scripts/tempProject.ts";
import { createJsonAdapter } from "../../support/adapters.ts";
import { HOUR_MS } from "../../support/time.ts";
import { ADAPTER_CASES, createDeployment, METERED_LIMITS, SECRET, STORED_RULES, UPGRADE_TIME } from "./scenario.ts";

const RELEASE_COMMIT = "c37f3bf";
/** A purge or an erasure processes 500 documents a transaction, so this many leave it unfinished. */
const BULK_DOCUMENT_COUNT = 504;

await using release = await createTempDirectory();
await execa("git", ["archive", RELEASE_COMMIT]).pipe("tar", ["-x", "-C", release.path]);
// The `prepare` script builds dist/.
await execa("npm", ["ci", "--prefer-offline", "--no-audit"], { cwd: release.path });
const importEntry = (name) => import(join(release.path, "dist", `${name}.js`));
const { default: component } = await importEntry("test");
const { createRateLimiter, ConvexStorage } = await importEntry("standalone");

// No timer fires, so scheduled functions stay pending.
mock.timers.enable({ apis: ["Date", "setTimeout"], now: UPGRADE_TIME - 2 * HOUR_MS });
const { t, callLimiter, readTable } = createDeployment(await importEntry("index"), component);

async function checkRepeatedly(count, name, getArgs) {
  for (let index = 0; index < count; index++) {
    mock.timers.setTime(Date.now() + 10);
    await callLimiter("check", name, getArgs(index));
  }
}

await checkRepeatedly(BULK_DOCUMENT_COUNT, "fixed", (index) => ({ key: `expired${index}` }));
await callLimiter("setTenant", { tenantId: "expired", multiplier: 5, expiresAt: Date.now() + 1000 });
mock.timers.setTime(UPGRADE_TIME - 20_000);
await checkRepeatedly(BULK_DOCUMENT_COUNT, "fixed", (index) => ({ key: `user${index}`, tenantId: "erased" }));

const holdIds = {};
for (const name of METERED_LIMITS) {
  await checkRepeatedly(20, name, () => ({ key: "user" }));
  holdIds[name] = (await callLimiter("check", name, { key: "user", cost: 10, hold: true })).holdId;
}
await checkRepeatedly(2, "login", () => ({ key: "user" }));
await callLimiter("block", { name: "fixed", key: "blocked", duration: "1h" });

await callLimiter("setTenant", { tenantId: "permanent", multiplier: 2, limits: [{ name: "sliding", limit: 7 }] });
await callLimiter("setTenant", { tenantId: "suspended", multiplier: 0 });
await callLimiter("setTenant", {
  tenantId: "temporary",
  multiplier: 3,
  limits: [{ name: "sliding", limit: 500 }],
  expiresAt: UPGRADE_TIME + HOUR_MS,
});
await callLimiter("check", "fixed", { key: "user", tenantId: "permanent", cost: 30 });

await callLimiter("setRules", { name: "ruled", rules: Object.values(STORED_RULES).map(({ rule }) => rule) });
const ruleResults = {};
for (const [title, { context }] of Object.entries(STORED_RULES)) {
  ruleResults[title] = await callLimiter("check", "ruled", { key: "user", context, cost: 3, hold: true });
}

let fleetRequest;
function recordRequest(url, { method, headers, body }) {
  fleetRequest = { path: url.pathname, init: { method, headers, body } };
  return t.fetch(fleetRequest.path, fleetRequest.init);
}
await createRateLimiter({
  defaultConfig: { limit: 100, window: "1h" },
  storage: new ConvexStorage({ url: "http://localhost", secret: SECRET, fetch: recordRequest }),
}).check({ key: "fleet" }, { cost: 3 });

const storage = createJsonAdapter();
for (const { options, context } of Object.values(ADAPTER_CASES)) {
  const limiter = createRateLimiter({ ...options, storage });
  for (const cost of [1, 2]) await limiter.check(context, { cost });
}

// Each of these leaves a scheduled function.
await checkRepeatedly(4, "sharded", () => ({ key: "reset" }));
await callLimiter("reset", "sharded", { key: "reset" });
await callLimiter("erase", { tenantId: "erased" });
await t.mutation(anyApi.purge.run, {});

const tables = {};
for (const table of Object.keys(component.schema.tables)) tables[table] = await readTable(table);
const jobs = await t.run((ctx) => ctx.db.system.query("_scheduled_functions").collect());
const scheduledFunctions = jobs.map(({ name, args: [args] }) => ({ name, args }));

const fixture = {
  tables,
  scheduledFunctions,
  holdIds,
  ruleResults,
  fleetRequest,
  adapterEntries: [...storage.entries],
};
await writeFile(join(import.meta.dirname, "fixture.json"), JSON.stringify(convexToJson(fixture)));
