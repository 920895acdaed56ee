// One server process. For each message it makes 300 checks on one key, and replies with the number allowed.
import { createRateLimiter, RedisStorage } from "../../src/standalone/index.ts";
import { countAllowed, createArray, runSequentially } from "../support/collections.ts";
import { REDIS_CLIENTS, serveMessages } from "../support/redis.ts";

const [clientName, socketPath] = process.argv.slice(2);
const { sendCommand } = await REDIS_CLIENTS[clientName]({ path: socketPath });
const storage = new RedisStorage({ sendCommand, timeout: "30s" });

serveMessages(async ({ defaultConfig, key }) => {
  const { check } = createRateLimiter({ defaultConfig, storage });
  const results = await Promise.all(createArray(6, () => runSequentially(50, () => check({ key }))));
  return countAllowed(results.flat());
});
