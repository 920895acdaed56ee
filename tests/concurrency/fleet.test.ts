import { describe, expect, onTestFinished, test, vi } from "vitest";
import { runInTransactions } from "../../src/client/endpoint/transactions.ts";
import { createArray } from "../support/collections.ts";
import { Backend } from "../support/simulator/backend.ts";
import { runFleet } from "../support/simulator/fleet.ts";

describe("runInTransactions", () => {
  test.for([1, 8])(
    "allows exactly the limit, with no failure, when four servers send a hot key %d time(s) per batch",
    { timeout: 60_000 },
    async (repeatCount) => {
      const limit = 20 * repeatCount;
      const { failureCount, allowedKeys } = await runFleet({
        runBatch: runInTransactions,
        serverCount: 4,
        batchSize: 40,
        selectKey: (index) => (index < repeatCount ? "hot" : undefined),
        durationMs: 2000,
        limit,
      });
      expect(failureCount).toBe(0);
      expect(allowedKeys.filter((key) => key === "hot")).toHaveLength(limit);
    },
  );

  test.for([
    { message: "changed while this mutation was being run", attemptCount: 5, logCount: 0 },
    { message: "connection lost for key a", attemptCount: 1, logCount: 1 },
  ])("makes $attemptCount attempt(s) on $message, and does not return that message", async (expected) => {
    const logError = vi.spyOn(console, "error").mockImplementation(() => {});
    onTestFinished(() => logError.mockRestore());
    const runTransaction = vi.fn(() => Promise.reject(new Error(expected.message)));
    expect(await runInTransactions([{ key: "a" }], runTransaction)).toEqual([
      { error: { code: "RATE_STORAGE_ERROR", message: "the transaction failed; see the deployment's logs" } },
    ]);
    expect(runTransaction).toHaveBeenCalledTimes(expected.attemptCount);
    expect(logError).toHaveBeenCalledTimes(expected.logCount);
  });
});

test("fleet.checkEach writes one document for 100 checks on one counter", async () => {
  const limits = createArray(100, () => JSON.stringify({ key: "a", limit: 1000, window: "1m" }));
  expect((await new Backend().call("fleet:checkEach", { limits })).usage.docsWritten).toBe(1);
});
