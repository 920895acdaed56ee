import { afterAll, onTestFinished } from "vitest";
import { RedisStorage } from "../../src/standalone/index.ts";
import { createStorageHost, describeContract } from "../contract/suite.ts";
import { REDIS_CLIENTS, startRedisServer } from "../support/redis.ts";

const server = await startRedisServer();
afterAll(server.close);

for (const [clientName, connect] of Object.entries(REDIS_CLIENTS)) {
  describeContract(`RedisStorage with ${clientName}`, async (clock) => {
    const { sendCommand, close } = await connect(server.address);
    onTestFinished(close);
    return createStorageHost(new RedisStorage({ sendCommand, prefix: `${crypto.randomUUID()}:` }), clock);
  });
}
