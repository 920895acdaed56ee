// A reference model of one key under a fixed window with plans, credits, history and thresholds. It shares no code
// with the product, and has no shards, documents or scheduled functions.
import { sum } from "./collections.ts";
import { HOUR_MS } from "./time.ts";

/** `overage` is the settled usage of a period that credits paid for. */
const createPeriod = (end) => ({ end, quotaUsage: 0, overage: 0 });

/**
 * `window` is in ms. Without it, periods are hourly and follow the billing anchor. The methods take the time of the
 * operation, and must be called in serial order.
 */
export function createMeteringReference({ limit: initialLimit, window, isSequential }) {
  let [limit, anchor] = [initialLimit, 0];
  let period = createPeriod(-Infinity);
  let overagePeriod;
  let [grantedCredits, consumedCredits, settledUsage] = [0, 0, 0];
  const holdsById = new Map();
  const idempotencyKeys = new Set();

  const getBalance = () => grantedCredits - consumedCredits;
  const getQuota = (now) => Math.max(0, limit - (now < period.end ? period.quotaUsage : 0));
  const getPeriodEnd = (now) => (window ? now + window : anchor + (Math.floor((now - anchor) / HOUR_MS) + 1) * HOUR_MS);
  const getStatus = (now) => ({ limit, remaining: getQuota(now) + getBalance(), credits: getBalance() });

  function isFirstUse(idempotencyKey) {
    if (idempotencyKeys.has(idempotencyKey)) return false;
    if (idempotencyKey !== undefined) idempotencyKeys.add(idempotencyKey);
    return true;
  }

  function reset() {
    period = createPeriod(-Infinity);
  }

  /** Consumes the quota, then credits, and records any excess as an overdraft of the quota. */
  function consume(now, cost) {
    if (now >= period.end && cost > 0) period = createPeriod(getPeriodEnd(now));
    const creditCost = Math.min(getBalance(), Math.max(0, cost - getQuota(now)));
    consumedCredits += creditCost;
    period.quotaUsage += cost - creditCost;
    if (creditCost > 0) overagePeriod = period;
    return { cost, creditCost, period };
  }

  function consumeSettled(now, cost) {
    const { creditCost } = consume(now, cost);
    period.overage += creditCost;
    return creditCost;
  }

  /** Refunds the hold's own credits, then the latest overage if it is its period's, then quota. Returns the second. */
  function refund(now, hold, amount, maxReturnedOverage, isExact) {
    const ownCredits = Math.min(amount, hold.creditCost);
    const isOpen = hold.period === period && now < period.end;
    const movedToQuota = isOpen ? Math.min(hold.creditCost - ownCredits, getQuota(now)) : 0;
    const overage = hold.period === overagePeriod ? overagePeriod.overage : 0;
    const returnedOverage = Math.min(amount - ownCredits, overage, isExact && isOpen ? Infinity : maxReturnedOverage);
    consumedCredits -= ownCredits + movedToQuota + returnedOverage;
    hold.period.quotaUsage += movedToQuota - (amount - ownCredits - returnedOverage);
    hold.period.overage += hold.creditCost - ownCredits - movedToQuota - returnedOverage;
    return returnedOverage;
  }

  return {
    getStatus,
    /** Returns what the history must sum to once every open hold has expired. */
    getTotalUsage: () => settledUsage + sum([...holdsById.values()].map(({ cost }) => cost)),
    /** Records an allowed request, and returns the credits that it consumed. */
    recordCheck(now, cost, holdId) {
      if (holdId === undefined) {
        settledUsage += cost;
        return consumeSettled(now, cost);
      }
      holdsById.set(holdId, { ...consume(now, cost), expiresAt: now + HOUR_MS });
      return holdsById.get(holdId).creditCost;
    },
    recordUsage(now, cost, idempotencyKey) {
      if (!isFirstUse(idempotencyKey)) return;
      consumeSettled(now, cost);
      settledUsage += cost;
    },
    /**
     * Applies every refund before any excess cost. Returns whether each hold was open, and how much overage returned to
     * the balance. The product may return less than is due under concurrent load, for several holds at once, or after a
     * hold's period, so in those cases `maxReturnedOverage` caps it.
     */
    settle(now, holdIds, trueCost, maxReturnedOverage) {
      let [excessCost, returnedOverage] = [0, 0];
      const wereOpen = holdIds.map((holdId) => {
        const hold = holdsById.get(holdId);
        if (!hold || now > hold.expiresAt) return false;
        holdsById.delete(holdId);
        settledUsage += trueCost;
        excessCost += Math.max(0, trueCost - hold.cost);
        returnedOverage += refund(
          now,
          hold,
          Math.max(0, hold.cost - trueCost),
          Math.max(0, maxReturnedOverage - returnedOverage),
          isSequential && holdIds.length === 1,
        );
        return true;
      });
      consumeSettled(now, excessCost);
      return { wereOpen, returnedOverage };
    },
    grantCredits(amount, idempotencyKey) {
      if (isFirstUse(idempotencyKey)) grantedCredits += Math.max(amount, -getBalance());
    },
    setLimit(newLimit) {
      limit = newLimit;
    },
    setAnchor(now, newAnchor) {
      anchor = newAnchor;
      if (!window && now < period.end) period.end = getPeriodEnd(now);
    },
    reset,
    erase() {
      reset();
      [grantedCredits, consumedCredits, settledUsage] = [0, 0, 0];
      holdsById.clear();
      idempotencyKeys.clear();
    },
  };
}
