// A private redis-server on a Unix socket, and clients for it.
import { fork, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempDisposableSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { Redis } from "ioredis";
import { createClient } from "redis";

/** Starts a server without persistence. After `stop`, `start` runs an empty one on the same socket. */
export async function startRedisServer(...extraArgs) {
  const directory = mkdtempDisposableSync(join(tmpdir(), "redis-"));
  const socketPath = join(directory.path, "redis.sock");
  let child;

  async function start() {
    const args = ["--port", "0", "--unixsocket", socketPath, "--save", "", "--dir", directory.path, ...extraArgs];
    child = spawn("redis-server", args, { stdio: ["ignore", "pipe", "inherit"] });
    await once(child, "spawn");
    const logLines = [];
    for await (const line of createInterface(child.stdout)) {
      if (/ready to accept connections/i.test(line)) return void child.stdout.resume();
      logLines.push(line);
    }
    throw new Error(`redis-server exited during startup:\n${logLines.join("\n")}`);
  }

  async function stop() {
    if (child.kill("SIGKILL")) await once(child, "exit");
  }

  await start();
  return {
    address: { path: socketPath },
    start,
    stop,
    pause: () => child.kill("SIGSTOP"),
    resume: () => child.kill("SIGCONT"),
    close: () => stop().then(() => directory.remove()),
  };
}

/** Both clients emit an `error` event for each failed reconnect, which tests cause on purpose. */
const ignoreError = () => {};

/** For each client library, a function that connects to `{ path }` or `{ host, port }` with its default options. */
export const REDIS_CLIENTS = {
  async "node-redis"(address) {
    const client = await createClient({ socket: address }).on("error", ignoreError).connect();
    return { client, sendCommand: (args) => client.sendCommand(args), close: () => client.destroy() };
  },
  async ioredis(address) {
    const client = new Redis({ ...address, lazyConnect: true }).on("error", ignoreError);
    await client.connect();
    return { client, sendCommand: (args) => client.call(...args), close: () => client.disconnect() };
  },
};

/** Returns the bytes that the server has received and sent. */
export async function getNetworkBytes(sendCommand) {
  const stats = await sendCommand(["INFO", "stats"]);
  return [...stats.matchAll(/total_net_(?:in|out)put_bytes:(\d+)/g)].reduce((total, [, bytes]) => total + +bytes, 0);
}

/** Makes this process a worker of `startWorkers`, which replies to each message with the result of `handle`. */
export function serveMessages(handle) {
  process.on("message", (message) => void handle(message).then((reply) => process.send(reply)));
  process.on("disconnect", () => process.exit());
  process.send("ready");
}

/** Runs `scriptUrl` in `count` processes. `run(message)` sends `message` to each, and resolves to their replies. */
export async function startWorkers(scriptUrl, count, args) {
  const workers = Array.from({ length: count }, () => fork(scriptUrl, args, { execArgv: [] }));
  const receiveReplies = () => Promise.all(workers.map(async (worker) => (await once(worker, "message"))[0]));
  await receiveReplies();
  return {
    run(message) {
      for (const worker of workers) worker.send(message);
      return receiveReplies();
    },
    close: () => workers.forEach((worker) => worker.kill()),
  };
}
