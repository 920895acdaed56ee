// A reference model of the algorithms, written for clarity instead of speed. It shares no code with the product.

function createFixedWindow({ window }) {
  let [startTime, usage] = [-Infinity, 0];
  return {
    getUsage: (now) => (now < startTime + window ? usage : 0),
    consume(now, cost) {
      if (now >= startTime + window) [startTime, usage] = [now, 0];
      usage += cost;
    },
  };
}

function createSlidingWindow({ window }) {
  let hits = [];
  const getLiveHits = (now) => hits.filter(({ time }) => now < time + window);
  return {
    getUsage: (now) => getLiveHits(now).reduce((total, { cost }) => total + cost, 0),
    consume(now, cost) {
      hits = [...getLiveHits(now), { time: now, cost }];
    },
  };
}

// Both buckets refill at the higher of the current `limit` and the limit of the last write.

function createContinuousBucket({ window }) {
  // `scaledUsage` counts in units of 1/window of a token, so it is an integer at every millisecond.
  const scale = BigInt(window);
  let [writeTime, scaledUsage, writeLimit] = [0, 0n, 0];
  function getScaledUsage(now, limit) {
    const refill = BigInt(now - writeTime) * BigInt(Math.max(limit, writeLimit));
    return refill < scaledUsage ? scaledUsage - refill : 0n;
  }
  return {
    getUsage: (now, limit) => Number((getScaledUsage(now, limit) + scale - 1n) / scale),
    /** Whether usage falls to `maxUsage` by `deadline` if the bucket is written at `now`, and so refills at `limit`. */
    reachesUsage: (now, deadline, maxUsage, limit) =>
      getScaledUsage(now, limit) - BigInt(deadline - now) * BigInt(limit) <= BigInt(maxUsage) * scale,
    consume(now, cost, limit) {
      [writeTime, scaledUsage, writeLimit] = [now, getScaledUsage(now, limit) + BigInt(cost) * scale, limit];
    },
  };
}

function createIntervalBucket({ window }) {
  let [intervalStart, usage, writeLimit] = [0, 0, 0];
  const countRefills = (now) => Math.floor((now - intervalStart) / window);
  const getUsage = (now, limit) => Math.max(0, usage - countRefills(now) * Math.max(limit, writeLimit));
  return {
    getUsage,
    reachesUsage: (now, deadline, maxUsage, limit) =>
      getUsage(now, limit) - (countRefills(deadline) - countRefills(now)) * limit <= maxUsage,
    consume(now, cost, limit) {
      const usageBefore = getUsage(now, limit);
      intervalStart = usageBefore === 0 ? now : intervalStart + countRefills(now) * window;
      [usage, writeLimit] = [usageBefore + cost, limit];
    },
  };
}

function createAlgorithm(config) {
  if (config.algorithm === "sliding-window") return createSlidingWindow(config);
  if (config.algorithm !== "token-bucket") return createFixedWindow(config);
  return config.refill === "interval" ? createIntervalBucket(config) : createContinuousBucket(config);
}

const LOCK_HISTORY_MS = 86_400_000;

/**
 * Returns the model of one counter. `config` is `{ algorithm?, limit, window, capacity?, refill?, maxWait?, lockout? }`,
 * with durations in ms and `lockout` as an array. Each method takes a `limit` that replaces `config.limit`.
 */
export function createReferenceCounter(config) {
  const algorithm = createAlgorithm(config);
  let [lastWriteTime, lockedUntil, lockCount] = [0, -Infinity, 0];
  const getUsage = (now, limit = config.limit) => algorithm.getUsage(Math.max(now, lastWriteTime), limit);
  const isLocked = (now) => Math.max(now, lastWriteTime) < lockedUntil;

  /** Returns the first time from `now` at which `predicate` holds, by binary search. */
  function findTime(now, predicate) {
    let [low, high] = [now, Number.MAX_SAFE_INTEGER];
    while (low < high) {
      const middle = low + Math.floor((high - low) / 2);
      if (predicate(middle)) high = middle;
      else low = middle + 1;
    }
    return low;
  }

  const findTimeAtUsage = (now, maxUsage, limit) => findTime(now, (time) => getUsage(time, limit) <= maxUsage);

  /** Records `cost`, even above the capacity. */
  function consume(now, cost, limit = config.limit) {
    lastWriteTime = Math.max(now, lastWriteTime);
    algorithm.consume(lastWriteTime, cost, limit);
  }

  function startLock() {
    if (lastWriteTime >= lockedUntil + LOCK_HISTORY_MS) lockCount = 0;
    lockedUntil = lastWriteTime + (config.lockout[lockCount++] ?? config.lockout.at(-1));
  }

  function getRetryTime(now, cost, limit, capacity) {
    const unlockTime = isLocked(now) ? lockedUntil : now;
    if (cost > capacity) return Infinity;
    if (cost === 0 || getUsage(now, limit) + cost <= capacity) return unlockTime;
    if (config.maxWait === undefined) return Math.max(unlockTime, findTimeAtUsage(now, capacity - cost, limit));
    return findTime(now, (time) =>
      algorithm.reachesUsage(Math.max(time, lastWriteTime), time + config.maxWait, capacity - cost, limit),
    );
  }

  /** Decides one request, and returns the component's result for it. */
  function check(now, cost = 1, limit = config.limit) {
    const capacity = config.capacity ?? limit;
    const retryTime = getRetryTime(now, cost, limit, capacity);
    const allowed = retryTime <= now;
    if (allowed && cost > 0) {
      consume(now, cost, limit);
      if (config.lockout && getUsage(now, limit) + cost > capacity) startLock();
    }
    const result = {
      allowed,
      remaining: Math.max(0, capacity - getUsage(now, limit)),
      resetAt: findTimeAtUsage(now, 0, limit),
      limit,
      window: config.window,
    };
    if (isLocked(now))
      Object.assign(result, { lockedUntil, remaining: 0, resetAt: Math.max(result.resetAt, lockedUntil) });
    if (allowed && cost > 0 && result.remaining === 0) {
      const nextUnitAt = Math.max(findTimeAtUsage(now, capacity - 1, limit), result.lockedUntil ?? 0);
      if (nextUnitAt < result.resetAt) result.nextUnitAt = nextUnitAt;
    }
    if (allowed && config.maxWait === undefined) return result;
    if (allowed) return { ...result, delay: cost === 0 ? 0 : findTimeAtUsage(now, capacity, limit) - now };
    if (cost > capacity) return { ...result, reason: "too-large" };
    return { ...result, reason: isLocked(now) ? "lockout" : "limit", retryAfter: retryTime - now };
  }

  return { getUsage, consume, check };
}
