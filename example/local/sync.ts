// The subset of Convex's WebSocket protocol that the page uses: subscriptions and mutations.
import type { JSONValue } from "convex/values";
import type { WebSocket } from "ws";
import { backendEvents, runFunction, type FunctionResult } from "./backend.ts";

type FunctionCall = { udfPath: string; args: [JSONValue] };
type QuerySetChange = { queryId: number } & (({ type: "Add" } & FunctionCall) | { type: "Remove" });
type ClientMessage =
  | { type: "Connect"; sessionId: string }
  | { type: "ModifyQuerySet"; newVersion: number; modifications: QuerySetChange[] }
  | ({ type: "Mutation"; requestId: number } & FunctionCall)
  | { type: "Authenticate" | "Event" };

/** The client disconnects if it receives no message for a minute. */
const PING_INTERVAL_MS = 15_000;

/** By session and request id. After reconnecting, a client resends its pending mutations, which must not run twice. */
const mutationResults = new Map<string, Promise<FunctionResult>>();
let latestTimestamp = 0n;

export function handleSyncConnection(socket: WebSocket): void {
  const subscriptions = new Map<number, FunctionCall & { sentJson?: string }>();
  let sessionId: string;
  let version = { querySet: 0, identity: 0, ts: encodeTimestamp(0n) };
  let taskQueue = Promise.resolve();
  let isRefreshQueued = false;

  const sendMessage = (message: object): void => socket.send(JSON.stringify(message));

  function enqueueTask(task: () => Promise<void>): void {
    taskQueue = taskQueue.then(task).catch((error: unknown) => {
      console.error(error);
      socket.close();
    });
  }

  function enqueueRefresh(): void {
    if (isRefreshQueued) return;
    isRefreshQueued = true;
    enqueueTask(() => {
      isRefreshQueued = false;
      return sendTransition();
    });
  }

  /** Reruns every subscribed query, and sends the results that have changed. */
  async function sendTransition(querySet = version.querySet): Promise<void> {
    const endVersion = { ...version, querySet, ts: encodeTimestamp(latestTimestamp) };
    const modifications = [];
    for (const [queryId, subscription] of subscriptions) {
      const result = await runFunction("query", subscription.udfPath, subscription.args[0]);
      if (JSON.stringify(result) === subscription.sentJson) continue;
      subscription.sentJson = JSON.stringify(result);
      const type = "value" in result ? "QueryUpdated" : "QueryFailed";
      modifications.push({ type, queryId, ...result, logLines: [], journal: null });
    }
    sendMessage({ type: "Transition", startVersion: version, endVersion, modifications });
    version = endVersion;
  }

  async function runMutation(requestId: number, { udfPath, args }: FunctionCall): Promise<void> {
    const result = await mutationResults.getOrInsertComputed(`${sessionId} ${requestId}`, () =>
      runFunction("mutation", udfPath, args[0]),
    );
    const success = "value" in result;
    const body = success ? { result: result.value } : { result: result.errorMessage, errorData: result.errorData };
    const ts = encodeTimestamp(++latestTimestamp);
    sendMessage({ type: "MutationResponse", requestId, success, ...body, ts, logLines: [] });
    // The client resolves a mutation when a transition reaches its timestamp.
    enqueueRefresh();
  }

  async function handleMessage(message: ClientMessage): Promise<void> {
    if (message.type === "Connect") {
      sessionId = message.sessionId;
    } else if (message.type === "Mutation") {
      await runMutation(message.requestId, message);
    } else if (message.type === "ModifyQuerySet") {
      for (const change of message.modifications) {
        if (change.type === "Add") subscriptions.set(change.queryId, change);
        else subscriptions.delete(change.queryId);
      }
      await sendTransition(message.newVersion);
    }
  }

  const pingTimer = setInterval(sendMessage, PING_INTERVAL_MS, { type: "Ping" });
  backendEvents.on("mutation", enqueueRefresh);
  socket.on("message", (data: Buffer) =>
    enqueueTask(() => handleMessage(JSON.parse(data.toString()) as ClientMessage)),
  );
  socket.on("error", console.error);
  socket.on("close", () => {
    clearInterval(pingTimer);
    backendEvents.off("mutation", enqueueRefresh);
  });
}

/** Encodes a 64-bit integer as little-endian base64. */
function encodeTimestamp(timestamp: bigint): string {
  return Buffer.from(BigUint64Array.of(timestamp).buffer).toString("base64");
}
