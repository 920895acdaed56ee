import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { nextChangeAt, quotaAt } from "../../src/quota.ts";
import { createPhaseAfter } from "../support/phase.ts";

const exhaustedPhase = createPhaseAfter({ limit: 5, window: 1000 }, [0, 5]);
const createPhaseWithLimit = (limit, from = 0) => ({ ...exhaustedPhase, from, limit, capacity: limit });

test("quotaAt returns the full quota for an unused counter, and nextChangeAt returns Infinity", () => {
  const snapshot = [{ ...exhaustedPhase, counter: undefined }];

  expect(quotaAt(snapshot, 10)).toStrictEqual({ allowed: true, remaining: 5, limit: 5, capacity: 5, resetAt: null });
  expect(nextChangeAt(snapshot, 10)).toBe(Infinity);
});

test("nextChangeAt returns the time of a bucket's next token, regardless of maxWait", () => {
  const snapshot = [createPhaseAfter({ algorithm: "token-bucket", limit: 4, window: 1000, maxWait: 600 }, [0, 4])];

  expect(quotaAt(snapshot, 0)).toMatchObject({ allowed: true, remaining: 0 });
  expect([0, 250, 999, 1000].map((now) => nextChangeAt(snapshot, now))).toEqual([250, 500, 1000, Infinity]);
});

describe("quotaAt's retryAfter across a phase boundary", () => {
  test.for([
    ["is shorter when a lowered limit expires", [exhaustedPhase, createPhaseWithLimit(9, 400)], 1, 300],
    [
      "lasts until the window ends when a block expires earlier",
      [{ ...exhaustedPhase, blockedUntil: 400 }, createPhaseWithLimit(5, 400)],
      1,
      900,
    ],
    [
      "is present for a cost within the next phase's capacity only",
      [exhaustedPhase, createPhaseWithLimit(9, 2000)],
      9,
      1900,
    ],
    [
      "is absent when the capacity falls below the cost before the window ends",
      [createPhaseWithLimit(9), createPhaseWithLimit(5, 400)],
      9,
      undefined,
    ],
    [
      "is absent when the capacity falls below the cost as the window ends",
      [createPhaseWithLimit(9), createPhaseWithLimit(5, 1000)],
      9,
      undefined,
    ],
    ["is absent under a permanent block", [{ ...exhaustedPhase, blockedUntil: Infinity }], 1, undefined],
  ])("%s", ([, snapshot, cost, retryAfter]) => {
    const quota = quotaAt(snapshot, 100, cost);

    expect([quota.allowed, quota.retryAfter]).toEqual([false, retryAfter]);
  });
});

test.for([
  ["cost", 0, -1],
  ["cost", 0, 1.5],
  ["cost", 0, NaN],
  ["now", NaN, 1],
  ["now", -1, 1],
])("quotaAt and nextChangeAt reject an invalid %s (now %d, cost %d)", ([field, now, cost]) => {
  for (const compute of [quotaAt, nextChangeAt]) {
    expect(() => compute([exhaustedPhase], now, cost)).toThrow(
      expect.objectContaining({ code: "RATE_INVALID_CONFIG", message: expect.stringContaining(field) }),
    );
  }
});

test("retryAfter and nextChangeAt agree with quotaAt evaluated at every millisecond", async () => {
  const integerUpTo = (max) => fc.integer({ min: 1, max });
  const options = fc.constantFrom(
    { algorithm: "fixed-window" },
    { algorithm: "fixed-window", credits: true },
    { algorithm: "fixed-window", lockout: 30 },
    { algorithm: "sliding-window" },
    { algorithm: "sliding-window", lockout: 7 },
    { algorithm: "token-bucket", capacity: 4 },
    { algorithm: "token-bucket", maxWait: 6 },
    { algorithm: "token-bucket", refill: "interval" },
  );
  const phase = fc
    .tuple(
      options,
      integerUpTo(6),
      fc.array(fc.tuple(integerUpTo(20), integerUpTo(3))),
      fc.oneof(fc.constantFrom(0, Infinity), integerUpTo(60)),
    )
    .map(([otherOptions, limit, requests, blockedUntil]) => ({
      ...createPhaseAfter({ limit, window: 20, ...otherOptions, credits: undefined }, ...requests),
      // The wait for credits after a temporary block comes from the next phase, which starts when the block expires.
      blockedUntil: otherOptions.credits && blockedUntil < Infinity ? 0 : blockedUntil,
      credits: otherOptions.credits ? limit % 3 : undefined,
    }));
  const snapshots = fc
    .array(phase, { minLength: 1, maxLength: 3 })
    .map((phases) => phases.map((fields, index) => ({ ...fields, from: index * 25 })));

  await fc.assert(
    fc.property(snapshots, integerUpTo(60), fc.nat(6), (snapshot, now, cost) => {
      const quotaByMs = Array.from({ length: 200 }, (_, ms) => quotaAt(snapshot, now + ms, cost));
      const waitMs = quotaByMs.findIndex(({ allowed }) => allowed);
      expect(quotaByMs[0].retryAfter).toBe(waitMs > 0 ? waitMs : undefined);

      const serializedQuotas = quotaByMs.map((quota) => JSON.stringify({ ...quota, retryAfter: undefined }));
      const msUntilChange = nextChangeAt(snapshot, now, cost) - now;
      expect(msUntilChange).toBeGreaterThan(0);
      expect(new Set(serializedQuotas.slice(0, msUntilChange)).size).toBe(1);
    }),
    { seed: 8, numRuns: 500 },
  );
});
