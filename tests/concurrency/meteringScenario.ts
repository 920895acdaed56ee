// Runs a seeded mix of metering operations on the simulator, and replays their outcomes in serial order against the
// reference model.
import { isDeepStrictEqual } from "node:util";
import { createArray, sum } from "../support/collections.ts";
import { createMeteringReference } from "../support/meteringReference.ts";
import { createSimulatedApp } from "../support/simulatedApp.ts";
import { EPOCH } from "../support/simulator/backend.ts";
import { createSeededRandom } from "../support/simulator/random.ts";
import { DAY_MS, HOUR_MS, MINUTE_MS } from "../support/time.ts";

export const OWNER = { tenantId: "acme", key: "organization" };
const OPERATION_COUNT = 400;

/** Returns the sum of the history of `owner` under the limit `tokens`. */
export async function getHistoryTotal({ backend, call }, owner = OWNER) {
  const range = { from: EPOCH - DAY_MS, to: Math.ceil(backend.now) + DAY_MS, interval: "day" };
  const { value } = await call("getUsageHistory", "tokens", { ...owner, ...range });
  return sum(value.map(({ used }) => used));
}

/** Runs about a third of the component's scheduled functions twice, at overlapping times. */
export function duplicateScheduledFunctions(backend, random) {
  const schedule = backend.schedule.bind(backend);
  backend.schedule = (job) => {
    schedule(job);
    if (!job.isHandle && random() < 0.3) schedule({ ...job, at: job.at + random() * 30 });
  };
}

async function runOperations(seed, { isSequential = false, injectFault = (_backend) => {} }) {
  const random = createSeededRandom(seed);
  const pickRandom = (...choices) => choices[Math.floor(random() * choices.length)];
  const randomInteger = (max) => Math.floor(random() * (max + 1));
  const [limit, window, meanIntervalMs, maxCost] = [
    pickRandom(30, 150, 600),
    pickRandom(1500, 0, 0),
    pickRandom(3, 10, 40),
    pickRandom(2, 25),
  ];
  const planLimits = { free: limit, small: limit / 3, pro: limit * 2 };
  const tokens = {
    limit,
    window: window || { every: "hour", anchor: "tenant" },
    shards: pickRandom("auto", "auto", 1, 8),
    credits: true,
    history: "90d",
  };
  const app = createSimulatedApp(
    { tokens, requests: { limit: 1e6, window: "1h" } },
    { plans: Object.fromEntries(Object.entries(planLimits).map(([plan, limit]) => [plan, { tokens: { limit } }])) },
    { seed, baseMs: pickRandom(10, 40), snapshotLag: pickRandom(0, isSequential ? 0 : 30) },
  );
  const { backend } = app;
  duplicateScheduledFunctions(backend, random);
  injectFault(backend);

  const [records, openHoldIds] = [[], []];
  let logPosition = 0;
  /** Returns the overage that has returned to the balance since the last call, or undefined if that is unknown. */
  function takeReturnedOverage() {
    const changes = backend.store.log.slice(logPosition, (logPosition = backend.store.log.length));
    const overageChanges = changes.filter(({ table }) => table === "overages");
    // An excess cost can replace the document that a refund in the same transaction has updated.
    if (overageChanges.some(({ before }) => !before) && overageChanges.some(({ after }) => !after)) return undefined;
    const updates = overageChanges.filter(({ before, after }) => before && after);
    return sum(updates.map(({ before, after }) => after.returned - before.returned));
  }
  const submit = (method, ...args) =>
    app.submit(method, args, (outcome) => {
      if (outcome.conflicted) return;
      records.push({ method, args: args.at(-1), returnedOverage: takeReturnedOverage(), ...outcome });
      for (const { holdId } of outcome.value?.results ?? [outcome.value ?? {}]) if (holdId) openHoldIds.push(holdId);
    });
  function createRequest() {
    const hold = random() < 0.3;
    // A large estimate exhausts the quota, so that other requests consume credits until it is settled.
    return { ...OWNER, name: "tokens", hold, cost: 1 + randomInteger(hold ? pickRandom(maxCost, limit / 2) : maxCost) };
  }
  // Some holds stay open across window ends, and some are settled twice.
  const takeHoldId = () =>
    openHoldIds.splice(randomInteger(openHoldIds.length), pickRandom(1, 1, 1, 0))[0] ?? openHoldIds[0];
  const takeHoldIds = (count) => [...new Set(createArray(count, takeHoldId))].filter(Boolean);
  const createTrueCost = () => pickRandom(0, randomInteger(maxCost), randomInteger(2 * maxCost));
  const createGrant = (amount) => ({ ...OWNER, amount, idempotencyKey: `grant${randomInteger(30)}` });
  const createUsage = () => ({ ...OWNER, cost: randomInteger(maxCost), idempotencyKey: `use${randomInteger(30)}` });
  // The next boundary of this anchor is either imminent or almost an hour away.
  const createAnchor = () => Math.floor(backend.now) + pickRandom(700, -700) - 5 * HOUR_MS;

  const operations = [
    [200, () => submit("check", "tokens", createRequest())],
    [15, () => submit("checkAll", [createRequest(), createRequest()])],
    [15, () => submit("checkAll", [createRequest(), { ...OWNER, name: "requests" }])],
    [50, () => submit("settle", { holdId: takeHoldId() ?? "unknown", cost: createTrueCost() })],
    [8, () => submit("settleAll", { holdIds: takeHoldIds(3), cost: createTrueCost() })],
    [15, () => submit("recordUsage", "tokens", createUsage())],
    [12, () => submit("peek", "tokens", OWNER)],
    [10, () => submit("grantCredits", "tokens", createGrant(1 + randomInteger(2 * limit + 20 * maxCost)))],
    [2, () => submit("grantCredits", "tokens", createGrant(-1 - randomInteger(2 * limit + 20 * maxCost)))],
    [3, () => submit("setTenant", { tenantId: OWNER.tenantId, plan: pickRandom(...Object.keys(planLimits)) })],
    [2, () => submit("setTenant", { tenantId: OWNER.tenantId, billingAnchor: createAnchor() })],
    [1, () => submit("reset", "tokens", OWNER)],
    [1, () => random() < 0.3 && submit("erase", OWNER)],
    [2, app.schedulePurge],
  ].flatMap(([weight, operation]) => createArray(weight, () => operation));

  for (let index = 0, time = EPOCH; index < OPERATION_COUNT; index++) {
    const pauseMs = random() < 0.015 ? pickRandom(15_000, 15_000, 15_000, 40 * MINUTE_MS, 2 * DAY_MS) : 0;
    // By then the calls before the pause have finished retrying, and the list's lag of 10 s has passed.
    if (pauseMs > 0) backend.enqueue(time + 14_000, () => submit("listThrottled", {}));
    time += pauseMs + (isSequential ? 300 : -Math.log(1 - random()) * meanIntervalMs);
    backend.enqueue(time, pickRandom(...operations));
  }
  await backend.drain();
  // Every hold and window expires, and the purge deletes what it may.
  backend.now += 3 * DAY_MS;
  app.schedulePurge();
  await backend.drain();
  submit("peek", "tokens", OWNER);
  await backend.drain();

  return {
    reference: createMeteringReference({ limit, window, isSequential }),
    planLimits,
    records: records.toSorted((a, b) => a.position - b.position || a.startedAt - b.startedAt),
    historyTotal: await getHistoryTotal(app),
  };
}

/**
 * Returns each difference from the reference model, and how often each case of interest occurred. In the model,
 * granted = consumed + balance by construction, so a result with any other balance is a violation.
 */
export async function runMeteringScenario(seed, options = {}) {
  const { reference, planLimits, records, historyTotal } = await runOperations(seed, options);
  const violations = [];
  const counts = {
    fromQuota: 0,
    fromCredits: 0,
    fromBoth: 0,
    refused: 0,
    settled: 0,
    returnedOverage: 0,
    retried: 0,
    throttled: 0,
    approximate: 0,
  };

  function verifyEqual(subject, actual, expected) {
    if (isDeepStrictEqual(actual, expected)) return;
    violations.push(`seed ${seed}: ${subject} is ${JSON.stringify(actual)}; expected ${JSON.stringify(expected)}`);
  }

  function verifyStatus(method, { limit, remaining, credits, approximate }, now) {
    if (approximate) counts.approximate++;
    else verifyEqual(`the balance after ${method}`, { limit, remaining, credits }, reference.getStatus(now));
  }

  function replayBatch(requests, results, allowed, now) {
    const items = requests.flatMap((request, index) => (request.name === "tokens" ? [[request, results[index]]] : []));
    const totalCost = sum(items.map(([{ cost }]) => cost));
    verifyEqual(`allowed for a cost of ${totalCost}`, allowed, totalCost <= reference.getStatus(now).remaining);
    if (!allowed) counts.refused++;
    for (const [{ cost }, { holdId }] of allowed ? items : []) {
      const creditCost = reference.recordCheck(now, cost, holdId);
      counts[creditCost === 0 ? "fromQuota" : creditCost === cost ? "fromCredits" : "fromBoth"]++;
    }
  }

  function replaySettle(holdIds, cost, results, now, returnedOverage) {
    const wereSettled = results.map(({ settled }) => settled);
    const expected = reference.settle(now, holdIds, cost, returnedOverage ?? Infinity);
    verifyEqual(
      "a settle's result",
      { wereOpen: wereSettled, returnedOverage: returnedOverage ?? expected.returnedOverage },
      expected,
    );
    if (returnedOverage > 0) counts.returnedOverage++;
    counts.settled += sum(wereSettled);
  }

  // Under concurrent load a mutation reports a balance without the calls in flight, so only `peek` must be exact.
  const replayByMethod = {
    check(request, result, now) {
      replayBatch([request], [result], result.allowed, now);
      if (options.isSequential) verifyStatus("check", result, now);
      else if (result.approximate) counts.approximate++;
    },
    checkAll: (requests, { results, allowed }, now) => replayBatch(requests, results, allowed, now),
    settle: ({ holdId, cost }, result, ...rest) => replaySettle([holdId], cost, [result], ...rest),
    settleAll: ({ holdIds, cost }, { results }, ...rest) => replaySettle(holdIds, cost, results, ...rest),
    recordUsage({ cost, idempotencyKey }, status, now) {
      reference.recordUsage(now, cost, idempotencyKey);
      if (options.isSequential) verifyStatus("recordUsage", status, now);
    },
    peek: (_owner, status, now) => verifyStatus("peek", status, now),
    grantCredits({ amount, idempotencyKey }, { credits }, now) {
      reference.grantCredits(amount, idempotencyKey);
      if (options.isSequential)
        verifyEqual("the balance after grantCredits", credits, reference.getStatus(now).credits);
    },
    setTenant({ plan, billingAnchor }, _result, now) {
      if (plan) reference.setLimit(planLimits[plan]);
      else reference.setAnchor(now, billingAnchor);
    },
    listThrottled(_args, { entries }, now) {
      const isThrottled = reference.getStatus(now).remaining === 0;
      verifyEqual("the number of throttled keys", entries.length, Number(isThrottled));
      if (isThrottled) counts.throttled++;
    },
    reset: () => reference.reset(),
    erase: () => reference.erase(),
  };
  for (const { method, args, value, startedAt, attempts, returnedOverage } of records) {
    replayByMethod[method](args, value, startedAt, returnedOverage);
    if (attempts > 1) counts.retried++;
  }
  verifyEqual("the history total", historyTotal, reference.getTotalUsage());
  return { violations, counts };
}
