// Runs a seeded mix of concurrent operations on the simulator, then verifies the outcomes in serial order.
import { Backend, EPOCH } from "../support/simulator/backend.ts";
import { createSeededRandom } from "../support/simulator/random.ts";
import { History } from "./history.ts";

const KEYS = ["hot", "hot", "hot", "warm"];
const SCOPE = { name: "api", tenantId: "acme" };

async function runOperations(variant, seed, simulationOptions) {
  const random = createSeededRandom(seed);
  const pickRandom = (...choices) => choices[Math.floor(random() * choices.length)];
  const backend = new Backend({
    seed,
    baseMs: pickRandom(10, 40),
    concurrency: pickRandom(256, 16, 4),
    skewMs: pickRandom(0, 0, 60),
    snapshotLag: pickRandom(0, 30),
    ...simulationOptions,
  });
  const config = { ...variant, window: pickRandom(400, 2000, 120_000) };
  const [baseLimit, meanGapMs, maxCost] = [pickRandom(30, 150, 600), pickRandom(3, 10, 40), pickRandom(1, 4, 25)];
  const holdProbability = pickRandom(0.2, 0.2, 0.7);
  let [limit, shards] = [baseLimit, pickRandom(undefined, undefined, 4, 16)];
  const [records, openHoldIds] = [[], []];

  const submit = (path, args) =>
    backend.submit(backend.now, path, args, (outcome) => {
      if (outcome.error) throw outcome.error;
      if (outcome.conflicted) return;
      records.push({ path, args, ...outcome });
      for (const { holdId } of outcome.value?.results ?? []) if (holdId) openHoldIds.push(holdId);
    });
  const createLimit = (key) => ({ ...SCOPE, ...config, key, limit, shards: config.lockout ? undefined : shards });
  const createRequest = () => ({
    ...createLimit(pickRandom(...KEYS)),
    cost: 1 + Math.floor(random() ** 2 * maxCost),
    hold: random() < holdProbability,
  });
  // Sometimes repeats the last settle.
  const settleHold = () =>
    submit("rateLimits:settle", {
      holdId: (random() < 0.8 ? openHoldIds.shift() : records.at(-1)?.args.holdId) ?? "none",
      cost: pickRandom(0, Math.floor(random() * maxCost * 1.2)),
    });

  const operations = [
    [300, () => submit("rateLimits:checkRateLimits", { limits: [createRequest()] })],
    [40, () => submit("rateLimits:checkRateLimits", { limits: [createRequest(), createRequest()] })],
    [250 * holdProbability, settleHold],
    [10, () => submit("rateLimits:peek", createLimit("hot"))],
    [3, () => (limit = pickRandom(baseLimit, baseLimit, baseLimit / 2, baseLimit * 2))],
    [3, () => (shards = pickRandom(undefined, 1, 2, 7, 256, "auto"))],
    [1, () => submit("rateLimits:reset", createLimit(pickRandom(...KEYS)))],
    [1, () => submit("admin:erase", { tenantId: "acme", key: pickRandom(...KEYS) })],
    [1, () => submit("admin:block", { ...SCOPE, key: pickRandom(...KEYS), duration: 100 })],
    [1, () => submit("admin:setTenant", { tenantId: "acme", multiplier: pickRandom(1, 1, 2, 0.2) })],
    [2, () => backend.schedule({ at: backend.now, path: "purge:run", args: {} })],
  ].flatMap(([weight, operation]) => Array.from({ length: weight }, () => operation));

  for (let step = 0, time = EPOCH; step < 400; step++) {
    // The rare long gaps end an epoch, or let the purge delete a counter.
    time += random() < 0.005 ? pickRandom(11_000, 70_000, 125_000) : -Math.log(1 - random()) * meanGapMs;
    backend.enqueue(time, pickRandom(...operations));
  }
  await backend.drain();
  return { config, records: records.toSorted((a, b) => a.position - b.position) };
}

/** Returns the violations, and how many operations of each kind were verified. `variant` is part of a limit's options. */
export async function runScenario(variant, seed, simulationOptions = {}) {
  const { config, records } = await runOperations(variant, seed, simulationOptions);
  const [histories, holds, blockEnds, lockEnds] = [new Map(), new Map(), new Map(), new Map()];
  const violations = [];
  const operationCounts = { allowed: 0, refused: 0, approximate: 0, settled: 0, blocked: 0, retried: 0 };
  let multiplier = 1;
  const getHistory = (key) => histories.getOrInsertComputed(key, () => new History(config));
  const verifyCondition = (condition, message) => condition || violations.push(`seed ${seed}: ${message}`);
  const isExact = config.algorithm === "fixed-window" && !config.lockout;

  function verifyBatch({ args, value, startedAt: now }) {
    const totalCosts = new Map();
    args.limits.forEach(({ key, cost, limit: requestLimit }, index) => {
      const result = value.results[index];
      const history = getHistory(key);
      const limit = Math.floor(requestLimit * multiplier);
      const isBlocked = now < (blockEnds.get(key) ?? 0);
      verifyCondition(result.limit === limit, `limit is ${result.limit}; expected ${limit}`);
      verifyCondition(
        isBlocked === (result.reason === "blocked"),
        `reason is ${result.reason}; isBlocked is ${isBlocked}`,
      );
      operationCounts.blocked += isBlocked;
      if (!value.allowed) {
        totalCosts.set(key, (totalCosts.get(key) ?? 0) + cost);
        const isWithinLimit = !isBlocked && history.getUsage(now) + totalCosts.get(key) <= limit;
        verifyCondition(!isExact || result.allowed === isWithinLimit, `refused cost ${cost} within the limit`);
        return operationCounts.refused++;
      }
      verifyCondition(history.clampTime(now) >= (lockEnds.get(key) ?? 0), "allowed a request to a locked key");
      const { delay = 0, holdId, resetAt, approximate = false } = result;
      if (config.refill && (!approximate || history.getUsage(now) === 0)) {
        verifyCondition(history.setIntervalEnd(now, resetAt), "refilled before the interval ended");
      }
      const charge = history.addCharge(now, cost, limit);
      const usage = history.getUsage(now + delay, limit);
      verifyCondition(usage <= limit, `usage ${usage} exceeds limit ${limit}`);
      if (holdId) holds.set(holdId, { key, charge, limit });
      operationCounts.allowed++;
      operationCounts.approximate += approximate;
    });
    value.results.forEach(({ lockedUntil }, index) => lockedUntil && lockEnds.set(args.limits[index].key, lockedUntil));
  }

  function verifySettle({ args: { holdId, cost }, value, startedAt: now }) {
    const hold = holds.get(holdId);
    verifyCondition(
      value.settled === (hold !== undefined),
      `settled is ${value.settled} for ${hold ? "an open" : "no"} hold`,
    );
    if (!hold) return;
    holds.delete(holdId);
    const history = getHistory(hold.key);
    if (cost > hold.charge.cost) {
      history.addCharge(now, cost - hold.charge.cost, history.isEmpty ? hold.limit : undefined);
    } else {
      history.refund(hold.charge, cost);
      lockEnds.delete(hold.key);
    }
    operationCounts.settled++;
  }

  function verifyPeek({ args: { key }, value: { remaining, limit }, startedAt: now }) {
    const maxRemaining =
      now < (blockEnds.get(key) ?? 0) ? 0 : Math.max(0, limit - getHistory(key).getUsage(now, limit));
    verifyCondition(
      isExact ? remaining === maxRemaining : remaining <= maxRemaining,
      `peek is ${remaining} of ${maxRemaining}`,
    );
  }

  const verifiers = {
    "rateLimits:checkRateLimits": verifyBatch,
    "rateLimits:settle": verifySettle,
    "rateLimits:peek": verifyPeek,
    "rateLimits:reset"({ args: { key } }) {
      for (const map of [histories, lockEnds]) map.delete(key);
    },
    "admin:erase"({ args: { key } }) {
      for (const map of [histories, lockEnds, blockEnds]) map.delete(key);
      for (const [holdId, hold] of holds) if (hold.key === key) holds.delete(holdId);
    },
    "admin:block": ({ args, startedAt }) => blockEnds.set(args.key, startedAt + args.duration),
    "admin:setTenant": ({ args }) => ({ multiplier } = args),
  };
  for (const record of records) {
    verifiers[record.path](record);
    operationCounts.retried += record.attempts > 1;
  }
  return { violations, operationCounts };
}
