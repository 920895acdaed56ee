// Measures the browser's cost of a live quota. Run with: npm run bench:react
import { ConvexProvider, type ConvexReactClient } from "convex/react";
import { makeFunctionReference } from "convex/server";
import { Window } from "happy-dom";
import { bench, do_not_optimize, run } from "mitata";
import { createElement } from "react";
import { flushSync } from "react-dom";
import { createRoot } from "react-dom/client";
import { nextChangeAt, quotaAt, useRateLimit, type Snapshot } from "../src/react.ts";
import { measureBrowserEntry } from "../tests/support/bundle.ts";
import { createPhaseAfter } from "../tests/support/phase.ts";

const window = new Window();
Object.assign(globalThis, { window, document: window.document });

const now = Date.now();
const requests = Array.from({ length: 128 }, (_, index) => [now - 128 + index, 1]);
const fullLogPhase = createPhaseAfter({ algorithm: "sliding-window", limit: 128, window: "1h" }, ...requests);

// Both quotas are exhausted, which is the slower path. The large snapshot has a 128-entry log in each of three phases.
const snapshots: Record<string, Snapshot> = {
  small: [createPhaseAfter({ limit: 5, window: "1h" }, [now, 5])],
  large: [0, now + 600_000, now + 1_200_000].map((from) => ({ ...fullLogPhase, from })),
};

/** Mounts the hook, and returns a function that delivers a new snapshot to it and waits for the render. */
function mountHook(snapshot: Snapshot): () => void {
  const listeners = new Set<() => void>();
  const watch = {
    localQueryResult: () => snapshot,
    onUpdate(listener: () => void) {
      listeners.add(listener);
      return () => listeners.delete(listener);
    },
  };
  const client = { watchQuery: () => watch } as unknown as ConvexReactClient;
  const query = makeFunctionReference<"query">("quota");
  const Remaining = (): number => useRateLimit(query, {}).remaining;
  const root = createRoot(document.createElement("div"));
  flushSync(() => root.render(createElement(ConvexProvider, { client }, createElement(Remaining))));
  return () => {
    // Changes `limit` on each call, so that every update renders.
    snapshot = snapshot.map((phase) => ({ ...phase, limit: phase.limit ^ 1 }));
    flushSync(() => listeners.forEach((listener) => listener()));
  };
}

for (const [size, snapshot] of Object.entries(snapshots)) {
  console.log(`${size} snapshot: ${JSON.stringify(snapshot).length} bytes of JSON`);
  bench(`quotaAt, ${size}`, () => do_not_optimize(quotaAt(snapshot, now)));
  bench(`nextChangeAt, ${size}`, () => do_not_optimize(nextChangeAt(snapshot, now)));
  bench(`hook update, ${size}`, mountHook(snapshot));
}
for (const entry of ["react", "quota"]) {
  console.log(`/${entry}: ${await measureBrowserEntry(entry)} bytes minified`);
}
await run({ throw: true });
// The hooks' timers would otherwise keep the process alive for an hour.
process.exit();
