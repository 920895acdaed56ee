// @vitest-environment happy-dom
import { act, cleanup, renderHook } from "@testing-library/react";
import { ConvexProvider } from "convex/react";
import { anyApi } from "convex/server";
import { createElement } from "react";
import { hydrateRoot } from "react-dom/client";
import { renderToString } from "react-dom/server";
import { afterEach, beforeEach, describe, expect, test, vi } from "vitest";
import { useRateLimit, type LiveQuota } from "../../src/react.ts";
import { createPhaseAfter } from "../support/phase.ts";
import { DAY_MS, HOUR_MS, START_TIME } from "../support/time.ts";

const { query, serverTime } = anyApi.chat;
const createExhaustedSnapshot = (options) => [createPhaseAfter(options, [START_TIME, options.limit])];
const tenSecondSnapshot = createExhaustedSnapshot({ limit: 5, window: "10s" });

beforeEach(() => {
  vi.stubGlobal("IS_REACT_ACT_ENVIRONMENT", true);
  vi.useFakeTimers({ now: START_TIME });
});
afterEach(() => {
  cleanup();
  vi.useRealTimers();
  vi.restoreAllMocks();
});

const advanceTimers = (ms) => act(() => vi.advanceTimersByTimeAsync(ms));
const dispatchVisibilityChange = () => act(async () => void document.dispatchEvent(new Event("visibilitychange")));

/** Mocks ConvexReactClient and its server, whose clock is correct regardless of the browser's. */
function createMockServer(snapshot) {
  const listeners = new Set();
  // As in the real client, only a query's first listener makes a request.
  const subscribe = vi.fn();
  const onUpdate = (listener) => {
    if (listeners.size === 0) subscribe();
    listeners.add(listener);
    return () => listeners.delete(listener);
  };
  const localQueryResult = () => {
    if (snapshot instanceof Error) throw snapshot;
    return snapshot;
  };
  let timeOrigin = START_TIME - performance.now();
  const client = {
    watchQuery: () => ({ onUpdate, localQueryResult, journal() {} }),
    mutation: vi.fn<() => Promise<number>>(async () => timeOrigin + performance.now()),
  };
  const wrapper = ({ children }) => createElement(ConvexProvider, { client }, children);
  return {
    wrapper,
    subscribe,
    mutation: client.mutation,
    publishSnapshot(nextSnapshot) {
      snapshot = nextSnapshot;
      act(() => listeners.forEach((listener) => listener()));
    },
    /** Advances both clocks, but not timers or `performance.now()`, as system sleep does. */
    simulateSleep(ms) {
      timeOrigin += ms;
      vi.setSystemTime(Date.now() + ms);
    },
    mountHook({ args = {}, strict = false, ...options } = {}) {
      const hook = vi.fn<(props) => LiveQuota>((props) => useRateLimit(query, props.args, props.options));
      const view = renderHook(hook, { wrapper, reactStrictMode: strict, initialProps: { args, options } });
      return { ...view, hook };
    },
  };
}

test("useRateLimit returns allowed: false while loading, then the quota of each snapshot", () => {
  const server = createMockServer(undefined);
  const { result } = server.mountHook();
  expect(result.current).toMatchObject({ isLoading: true, allowed: false, remaining: 0 });

  server.publishSnapshot([createPhaseAfter({ limit: 5, window: "10s" }, [START_TIME, 2])]);
  expect(result.current).toEqual({
    isLoading: false,
    allowed: true,
    remaining: 3,
    limit: 5,
    capacity: 5,
    resetAt: START_TIME + 10_000,
  });

  server.publishSnapshot(tenSecondSnapshot);
  expect(result.current).toMatchObject({ allowed: false, reason: "limit", retryAfter: 10_000 });

  server.publishSnapshot(null);
  expect(result.current).toMatchObject({ isLoading: false, allowed: false, limit: 0 });
});

test("useRateLimit counts down with one render a second and no requests, and allows at the exact millisecond", async () => {
  const server = createMockServer(createExhaustedSnapshot({ limit: 5, window: 3400 }));
  const { result, hook } = server.mountHook({ serverTime });
  await advanceTimers(0);
  hook.mockClear();

  for (let ms = 1; ms < 3400; ms++) await advanceTimers(1);
  expect(result.current.allowed).toBe(false);
  await advanceTimers(1);

  expect(hook.mock.results.map(({ value }) => value.retryAfter)).toEqual([3000, 2000, 1000, undefined]);
  expect(result.current).toMatchObject({ allowed: true, remaining: 5, resetAt: null });
  expect([server.subscribe.mock.calls.length, server.mutation.mock.calls.length]).toEqual([1, 1]);
  expect(vi.getTimerCount()).toBe(0);
});

test("useRateLimit renders once for each token that a bucket gains", async () => {
  const { hook } = createMockServer([
    createPhaseAfter({ algorithm: "token-bucket", limit: 4, window: "10s" }, [START_TIME, 3]),
  ]).mountHook();
  hook.mockClear();
  for (let step = 0; step < 100; step++) await advanceTimers(100);

  expect(hook.mock.results.map(({ value }) => value.remaining)).toEqual([2, 3, 4]);
});

test("useRateLimit renders ten times a second for a bucket that gains a token every millisecond", async () => {
  const { hook } = createMockServer([
    createPhaseAfter({ algorithm: "token-bucket", limit: 60_000, window: "1m" }, [START_TIME, 9000]),
  ]).mountHook();
  hook.mockClear();
  for (let ms = 0; ms < 1000; ms++) await advanceTimers(1);

  expect(hook).toHaveBeenCalledTimes(10);
});

test("useRateLimit applies a new cost in the same render, with no request", async () => {
  const server = createMockServer([createPhaseAfter({ limit: 5, window: "10s" }, [START_TIME, 2])]);
  const { result, rerender } = server.mountHook({ cost: 3, serverTime });
  await advanceTimers(0);
  expect(result.current.allowed).toBe(true);

  rerender({ args: {}, options: { cost: 4, serverTime: anyApi.chat.serverTime } });
  expect(result.current).toMatchObject({ allowed: false, remaining: 3, retryAfter: 10_000 });
  expect([server.subscribe.mock.calls.length, server.mutation.mock.calls.length]).toEqual([1, 1]);
});

test("useRateLimit ends a 30-day wait on time, with no timer above one second", async () => {
  const server = createMockServer(createExhaustedSnapshot({ limit: 1, window: "30d" }));
  const setTimeoutSpy = vi.spyOn(globalThis, "setTimeout");
  const { result } = server.mountHook();
  await advanceTimers(5000);
  expect(result.current.retryAfter).toBe(30 * DAY_MS - 5000);
  expect(setTimeoutSpy.mock.calls.map(([, delay]) => delay)).toEqual(Array(6).fill(1000));

  server.simulateSleep(30 * DAY_MS - 7500);
  await advanceTimers(2499);
  expect(result.current.allowed).toBe(false);
  await advanceTimers(1);
  expect(result.current.allowed).toBe(true);
});

describe("useRateLimit with serverTime", () => {
  test.for([HOUR_MS, -HOUR_MS])("corrects a clock skew of %d ms before it returns a quota", async (skewMs) => {
    const server = createMockServer(tenSecondSnapshot);
    vi.setSystemTime(START_TIME + skewMs);
    const { result } = server.mountHook({ serverTime });
    expect(result.current.isLoading).toBe(true);

    await advanceTimers(9999);
    expect(result.current).toMatchObject({ allowed: false, retryAfter: 1000 });
    await advanceTimers(1);
    expect(result.current.allowed).toBe(true);
  });

  test("corrects a system clock that is set during a wait", async () => {
    const { result } = createMockServer(tenSecondSnapshot).mountHook({ serverTime });
    await advanceTimers(1000);
    vi.setSystemTime(Date.now() + HOUR_MS);
    await advanceTimers(1000);

    expect(result.current).toMatchObject({ allowed: false, retryAfter: 8000 });
  });

  test.for([
    ["keeps a correct clock", 0, 6000],
    ["corrects a skewed clock so that the wait ends late", HOUR_MS, 7000],
  ])("after a slow round trip %s", async ([, skewMs, retryAfter]) => {
    const server = createMockServer(tenSecondSnapshot);
    server.mutation.mockImplementation(() => new Promise((resolve) => setTimeout(resolve, 4000, START_TIME + 3000)));
    vi.setSystemTime(START_TIME + skewMs);
    const { result } = server.mountHook({ serverTime });
    await advanceTimers(4000);

    expect(result.current.retryAfter).toBe(retryAfter);
  });

  test("uses the browser's clock after a failed request, until the tab next becomes visible", async () => {
    const server = createMockServer(tenSecondSnapshot);
    server.mutation.mockRejectedValueOnce(new Error("Overloaded"));
    vi.setSystemTime(START_TIME - 5000);
    const { result } = server.mountHook({ serverTime });
    await advanceTimers(0);
    expect(result.current.retryAfter).toBe(15_000);

    await dispatchVisibilityChange();
    expect(result.current.retryAfter).toBe(10_000);
  });

  test("shares one request among hooks that mount together, and one after system sleep", async () => {
    const server = createMockServer(tenSecondSnapshot);
    const views = [server.mountHook({ serverTime }), server.mountHook({ serverTime })];
    await advanceTimers(0);
    expect(server.mutation).toHaveBeenCalledTimes(1);

    server.simulateSleep(HOUR_MS);
    await dispatchVisibilityChange();
    expect(views.map(({ result }) => result.current.allowed)).toEqual([true, true]);
    expect(server.mutation).toHaveBeenCalledTimes(2);
  });

  test("makes no request when the tab becomes hidden", async () => {
    const server = createMockServer(tenSecondSnapshot);
    server.mountHook({ serverTime });
    await advanceTimers(0);
    vi.spyOn(document, "hidden", "get").mockReturnValue(true);
    await dispatchVisibilityChange();

    expect(server.mutation).toHaveBeenCalledTimes(1);
  });
});

test("useRateLimit without serverTime updates when the tab becomes visible after system sleep", async () => {
  const server = createMockServer(tenSecondSnapshot);
  const { result } = server.mountHook();
  server.simulateSleep(HOUR_MS);
  await dispatchVisibilityChange();

  expect(result.current.allowed).toBe(true);
});

test('useRateLimit makes no request while args is "skip"', async () => {
  const server = createMockServer(tenSecondSnapshot);
  const { result, rerender } = server.mountHook({ args: "skip", serverTime });
  await advanceTimers(1000);
  expect(result.current).toMatchObject({ isLoading: true, allowed: false });
  expect([server.subscribe.mock.calls.length, server.mutation.mock.calls.length]).toEqual([0, 0]);

  rerender({ args: {}, options: { serverTime } });
  await advanceTimers(0);
  expect(result.current.retryAfter).toBe(9000);
});

test("useRateLimit in StrictMode requests the time once, runs one timer, and cleans up on unmount", async () => {
  const server = createMockServer(tenSecondSnapshot);
  const { result, unmount } = server.mountHook({ serverTime, strict: true });
  await advanceTimers(1000);
  expect([result.current.retryAfter, vi.getTimerCount()]).toEqual([9000, 1]);

  unmount();
  await dispatchVisibilityChange();
  expect([server.mutation.mock.calls.length, vi.getTimerCount()]).toEqual([1, 0]);
});

test("useRateLimit returns isLoading in server rendering, and hydrates without a mismatch", async () => {
  const server = createMockServer(tenSecondSnapshot);
  const RetryAfter = () => useRateLimit(query).retryAfter ?? "loading";
  const page = createElement(server.wrapper, null, createElement(RetryAfter));
  const container = document.createElement("div");
  container.innerHTML = renderToString(page);
  expect([container.textContent, vi.getTimerCount()]).toEqual(["loading", 0]);

  const onRecoverableError = vi.fn<() => void>();
  const root = await act(async () => hydrateRoot(container, page, { onRecoverableError }));
  expect(container.textContent).toBe("10000");
  expect(onRecoverableError).not.toHaveBeenCalled();
  act(() => root.unmount());
});

test("useRateLimit throws a query error or an invalid cost during the render", () => {
  expect(() => createMockServer(new Error("Not a member")).mountHook()).toThrow("Not a member");
  expect(() => createMockServer(tenSecondSnapshot).mountHook({ cost: -1 })).toThrow("cost must be an integer");
});

test("useRateLimit does not render for a snapshot that leaves the quota unchanged", () => {
  const server = createMockServer(tenSecondSnapshot);
  const { hook } = server.mountHook();
  hook.mockClear();
  server.publishSnapshot([...tenSecondSnapshot, { ...tenSecondSnapshot[0], from: START_TIME + DAY_MS }]);
  expect(hook).not.toHaveBeenCalled();
  server.publishSnapshot([createPhaseAfter({ limit: 5, window: "10s" })]);
  expect(hook).toHaveBeenCalledOnce();
});

test("useRateLimit reports credits, includes them in remaining, and keeps them when the window ends", async () => {
  const createSnapshot = (credits) => [{ ...tenSecondSnapshot[0], credits }];
  const server = createMockServer(createSnapshot(0));
  const { result } = server.mountHook({ cost: 7 });
  expect(result.current).toMatchObject({ allowed: false, reason: "too-large", remaining: 0, credits: 0 });

  server.publishSnapshot(createSnapshot(3));
  expect(result.current).toMatchObject({ allowed: false, retryAfter: 10_000, remaining: 3, credits: 3, capacity: 8 });

  await advanceTimers(10_000);
  expect(result.current).toMatchObject({ allowed: true, remaining: 8, credits: 3, limit: 5 });
});
