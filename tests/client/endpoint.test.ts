import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { OPERATIONS } from "../../src/protocol/endpoint.ts";
import { createArray } from "../support/collections.ts";
import { createDeployment, SECRET } from "../support/deployment.ts";
import { matchErrorCode } from "../support/matchers.ts";

const ITEM = { key: "a", limit: 2, window: "1m" };

const createCheckBatch = (...items) => ({ operation: "check", items });

async function postBatch({ t }, body, authorization = `Bearer ${SECRET}`) {
  const response = await t.fetch("/rate-limiter", {
    method: "POST",
    headers: { Authorization: authorization },
    body: typeof body === "string" ? body : JSON.stringify(body),
  });
  return { status: response.status, body: await response.json() };
}

describe("registerRoutes", { timeout: 60_000 }, () => {
  test.for(
    [undefined, "", [], [undefined], "x".repeat(31), [SECRET, "short"], `${SECRET} ${SECRET}`, 5].map((secret) => ({
      secret,
    })),
  )("rejects %j, and shows only the secret's type or length", (options) => {
    expect(() => createDeployment(options)).toThrow(
      matchErrorCode("RATE_INVALID_CONFIG", /^secret must be .*; received (undefined|a number|\d+ characters)\. /),
    );
  });

  test("accepts each listed secret, and responds 401 without a charge to any other header", async () => {
    const nextSecret = "f".repeat(40);
    const deployment = createDeployment({ secret: [`${nextSecret}\n`, undefined, SECRET] });
    const postCheck = (header) => postBatch(deployment, createCheckBatch(ITEM), header);
    const wrongTokens = ["", "undefined", `${SECRET}0`, SECRET.slice(1)];
    for (const header of ["", SECRET, `Basic ${SECRET}`, ...wrongTokens.map((token) => `Bearer ${token}`)]) {
      expect(await postCheck(header)).toEqual({
        status: 401,
        body: { status: 401, detail: "the bearer secret is missing or wrong" },
      });
    }
    expect((await postCheck(`bearer ${nextSecret}`)).body.answers).toMatchObject([{ remaining: 1 }]);
    expect((await postCheck(`Bearer ${SECRET}`)).body.answers).toMatchObject([{ remaining: 0 }]);
  });

  test.for([
    [400, "must be JSON", "{"],
    [400, "must be an object", "null"],
    [400, "operation must be one of", { operation: "erase", items: [ITEM] }],
    [400, "1 to 256 items; received an array of length 0", createCheckBatch()],
    [400, "1 to 256 items; received an array of length 257", createCheckBatch(...createArray(257, () => ITEM))],
    [400, "not deeply nested", `{"operation":"check","items":[${"[".repeat(1e5)}${"]".repeat(1e5)}]}`],
    [413, "at most 1048576 bytes", " ".repeat(2 ** 20 + 1)],
  ])("responds %d with the detail %j to an invalid body", async ([status, detail, body]) => {
    expect(await postBatch(createDeployment(), body)).toEqual({
      status,
      body: { status, detail: expect.stringContaining(detail) },
    });
  });

  test("returns an error for each invalid item, and decides the other items in order", async () => {
    const invalidFields = [{ key: "" }, { key: "\ud800" }, { hold: "yes" }, { extra: 1 }, { rules: 0 }];
    const invalidItems = [...invalidFields.map((fields) => ({ ...ITEM, ...fields })), null];
    const batch = createCheckBatch(ITEM, ...invalidItems, { ...ITEM, cost: 2 }, ITEM);
    const { answers } = (await postBatch(createDeployment(), batch)).body;
    expect(answers.map(({ allowed, error }) => error?.code ?? allowed)).toEqual([
      true,
      "RATE_KEY_MISSING",
      ...createArray(5, () => "RATE_INVALID_CONFIG"),
      false,
      true,
    ]);
  });

  test("responds to arbitrary input with a 400, a result or an input error, never a storage error", async () => {
    const deployment = createDeployment();
    const fieldName = fc.constantFrom(
      ..."key limit window algorithm cost capacity name shards tenantId multiplier context".split(" "),
      ..."rules shadow hold lockout maxWait refill holdId".split(" "),
    );
    const value = fc.oneof(
      fc.jsonValue({ maxDepth: 2 }),
      fc.constantFrom(null, 0, 3, "", true, [{}], [null], { metadata: { $é: 1 } }, { every: "day" }),
    );
    const modifiedItem = fc.dictionary(fieldName, value, { maxKeys: 2 }).map((fields) => ({ ...ITEM, ...fields }));
    const arbitraryBatch = fc.record({
      operation: fc.constantFrom(...OPERATIONS, "check"),
      items: fc.array(fc.oneof(modifiedItem, modifiedItem, value), { minLength: 1 }),
    });
    await fc.assert(
      fc.asyncProperty(arbitraryBatch, fc.oneof(fc.json(), fc.string()), async (batch, invalidBody) => {
        expect((await postBatch(deployment, invalidBody)).status).toBe(400);
        const { answers } = (await postBatch(deployment, batch)).body;
        expect(answers).toHaveLength(batch.items.length);
        expect(answers.filter((answer) => answer?.error?.code === "RATE_STORAGE_ERROR")).toEqual([]);
      }),
      { seed: 9, numRuns: 300 },
    );
  });
});
