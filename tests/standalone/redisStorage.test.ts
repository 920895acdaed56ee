// The behaviour that needs no Redis server. tests/redis has the rest.
import { describe, expect, test, vi } from "vitest";
import { createRateLimiter, RedisStorage } from "../../src/standalone/index.ts";
import { createLogger, holdUnits } from "../support/backends.ts";
import { createArray } from "../support/collections.ts";
import { useFrozenClock } from "../support/fakeTimers.ts";
import { matchErrorCode } from "../support/matchers.ts";

useFrozenClock();

const defaultConfig = { limit: 10, window: "1m" };
const neverReply = () => new Promise(() => {});
/** Replies that every compare-and-set of a command succeeded. */
const replyDone = async ([, , keyCount]) => createArray(keyCount - 1, () => 1);

/** Returns a limiter whose storage has had one valid reply. */
async function createConnectedLimiter(storageOptions, limiterOptions) {
  const sendCommand = vi.fn(replyDone);
  const storage = new RedisStorage({ sendCommand, ...storageOptions });
  const options = { defaultConfig, storage, logger: createLogger(), ...limiterOptions };
  const limiter = createRateLimiter(options);
  await limiter.check({ key: "first" });
  return { ...limiter, sendCommand, options };
}

describe("RedisStorage", () => {
  test("ends each call on a stalled key at its own timeout", async () => {
    const { check, sendCommand } = await createConnectedLimiter();
    sendCommand.mockImplementation(neverReply);
    const durations = [];
    for (let index = 0; index < 3; index++) {
      const startedAt = Date.now();
      check({ key: "a" }).catch(() => durations.push(Date.now() - startedAt));
      await vi.advanceTimersByTimeAsync(700);
    }
    await vi.advanceTimersByTimeAsync(10_000);
    expect(durations).toEqual([3000, 3000, 3000]);
    expect(vi.getTimerCount()).toBe(0);
  });

  test("returns the enforced decision at timeout if the update of a shadow rule stalls", async () => {
    const { check, sendCommand } = await createConnectedLimiter({}, { rules: [{ shadow: true, limit: 1 }] });
    sendCommand
      .mockImplementationOnce((args) => new Promise((resolve) => setTimeout(resolve, 2000, replyDone(args))))
      .mockImplementation(neverReply);
    const onResult = vi.fn();
    void check({ key: "a" }).then(onResult);
    await vi.advanceTimersByTimeAsync(3000);
    expect(onResult).toHaveBeenCalledWith({ allowed: true, remaining: 9, limit: 10, resetIn: 60_000 });
  });

  test("sends no write during an outage, and retries a refund until Redis replies", async () => {
    const { check, sendCommand, options } = await createConnectedLimiter({ onOutage: "allow" });
    const { refund } = await holdUnits(options, 4);
    const storedValue = sendCommand.mock.lastCall[0].at(-1);
    sendCommand.mockRejectedValue(new Error("connection lost"));
    await check({ key: "b" });

    sendCommand.mockClear();
    const pendingRefund = refund();
    await check({ key: "b" });
    await vi.advanceTimersByTimeAsync(5000);
    expect(sendCommand.mock.calls.join()).not.toContain("used");

    sendCommand.mockImplementation(replyDone).mockResolvedValueOnce([`=${storedValue}`]);
    await vi.advanceTimersByTimeAsync(5000);
    await pendingRefund;
    expect(sendCommand.mock.lastCall[0].at(-1)).toContain('"used":0');
  });

  test.for([
    { mistake: "a wrong address", sendCommand: () => Promise.reject(new Error("ECONNREFUSED")), fix: /address/ },
    { mistake: "a missing return", sendCommand: async () => {}, fix: /must resolve to the script's reply/ },
    { mistake: "a wrong password", sendCommand: () => Promise.reject(new Error("NOAUTH required")), fix: /password/ },
  ])("with $mistake fails despite onOutage, and logs the fix once", async ({ sendCommand, fix }) => {
    const logger = createLogger();
    const storage = new RedisStorage({ sendCommand, onOutage: "allow" });
    const { check } = createRateLimiter({ defaultConfig, storage, logger });
    for (const key of ["a", "b"])
      await expect(check({ key })).rejects.toEqual(matchErrorCode("RATE_STORAGE_ERROR", fix));
    expect(logger.warn.mock.calls).toEqual([[{ diagnostic: "storage-failure" }, expect.stringMatching(fix)]]);
  });

  test.for([{ sendCommand: undefined }, { sendCommand: {} }, { prefix: "" }, { timeout: 0 }, { onOutage: "open" }])(
    "rejects the option %j",
    (options) => {
      expect(() => new RedisStorage({ sendCommand: replyDone, ...options })).toThrow(
        matchErrorCode("RATE_INVALID_CONFIG", new RegExp(`^${Object.keys(options)[0]} `)),
      );
    },
  );
});
