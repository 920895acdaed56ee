// The HTTP endpoint that `ConvexStorage` calls: authentication, parsing and dispatch.
import { httpActionGeneric, type GenericActionCtx, type GenericDataModel, type HttpRouter } from "convex/server";
import type { ComponentApi } from "../../../_generated/component.ts";
import { RateLimiterError } from "../../core/errors.ts";
import { getOrCreate } from "../../core/maps.ts";
import { isRecord, validateArray, validateEnum, validateKnownFields } from "../../core/validation.ts";
import { createProblem, toResponse } from "../../http/response.ts";
import {
  MAX_BATCH_ITEMS,
  MAX_BODY_BYTES,
  OPERATIONS,
  parseSecret,
  toItemError,
  validatePath,
  type Batch,
  type BatchResponse,
} from "../../protocol/endpoint.ts";
import type { Admin } from "../admin.ts";
import { Declarations, declarationsKey } from "../declarations.ts";
import { runInTransactions } from "./transactions.ts";

export type RoutesOptions = {
  /** At least 32 characters. To rotate it, list the new secret and the old; undefined entries are ignored. */
  secret: string | undefined | readonly (string | undefined)[];
  /** `"/rate-limiter"` by default. */
  path?: string;
};

type EndpointCtx = Pick<GenericActionCtx<GenericDataModel>, "runMutation" | "runQuery">;

/**
 * Mounts the endpoint that `ConvexStorage` calls.
 *
 * @param http The app's router.
 * @param target The app's `RateLimiter`, whose tenant multipliers, plans, credits, history and thresholds then apply to
 * the servers' limits of the same name; or `components.rateLimiter`.
 * @throws `RATE_INVALID_CONFIG` if the secret is missing or too short, which fails the deploy.
 */
export function registerRoutes(
  http: HttpRouter,
  target: ComponentApi | { [declarationsKey]: Declarations },
  options: RoutesOptions,
): void {
  validateKnownFields("options", options, ["secret", "path"]);
  const [firstSecret, ...otherSecrets] = [options.secret].flat().filter(Boolean);
  const secrets = [firstSecret, ...otherSecrets].map(parseSecret);
  const declarations =
    declarationsKey in Object(target)
      ? (target as Admin<string, string>)[declarationsKey]
      : new Declarations(target as ComponentApi, {}, {});

  const handler = httpActionGeneric(async (ctx, request) => {
    if (!(await isAuthorized(request, secrets))) {
      return createProblemResponse(401, "the bearer secret is missing or wrong", { "WWW-Authenticate": "Bearer" });
    }
    const body = await request.blob();
    if (body.size > MAX_BODY_BYTES)
      return createProblemResponse(413, `the body must be at most ${MAX_BODY_BYTES} bytes`);
    let batch: Batch;
    try {
      batch = parseBatch(await body.text());
    } catch (error) {
      const detail =
        error instanceof RateLimiterError ? error.message : "the body must be JSON that is not deeply nested";
      return createProblemResponse(400, detail);
    }
    const answers = await executeOperation(ctx, declarations, batch);
    return Response.json({ now: Date.now(), answers } satisfies BatchResponse);
  });
  http.route({ method: "POST", path: validatePath(options.path), handler });
}

/** Compares every byte of SHA-256 digests, so that the time taken reveals nothing about a secret or its length. */
async function isAuthorized(request: Request, secrets: readonly string[]): Promise<boolean> {
  const [, token = ""] = /^Bearer +(.*)$/i.exec(request.headers.get("Authorization") ?? "") ?? [];
  const [tokenDigest, ...secretDigests] = await Promise.all([computeDigest(token), ...secrets.map(computeDigest)]);
  const differences = secretDigests.map((digest) =>
    digest.reduce((bits, byte, index) => bits | (byte ^ tokenDigest[index]!), 0),
  );
  return differences.includes(0);
}

async function computeDigest(text: string): Promise<Uint8Array> {
  return new Uint8Array(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(text)));
}

function parseBatch(text: string): Batch {
  // A reviver traverses the whole value, so one that is nested too deeply to serialize again is rejected here.
  const batch = JSON.parse(text, (_name, value) => value);
  validateKnownFields("the body", batch, ["operation", "items"]);
  validateEnum("operation", batch.operation, OPERATIONS);
  validateArray("items", batch.items, 1, MAX_BATCH_ITEMS);
  return batch;
}

function createProblemResponse(status: number, detail: string, headers?: Record<string, string>): Response {
  return toResponse(createProblem(status, { detail }, headers));
}

/** Everything that a holder of the secret can do. Items are passed as text, so that an invalid one fails alone. */
async function executeOperation(ctx: EndpointCtx, declarations: Declarations, batch: Batch): Promise<unknown[]> {
  const { fleet } = declarations.component;
  const serialize = (item: unknown): string => JSON.stringify(item);
  if (["refund", "settle"].includes(batch.operation)) {
    const mutation = batch.operation === "refund" ? fleet.refundEach : fleet.settleEach;
    return runInTransactions(batch.items, (items) => ctx.runMutation(mutation, { holds: items.map(serialize) }));
  }
  const allItems = await addDeclaredArgs(declarations, batch.items);
  switch (batch.operation) {
    case "check":
      return runInTransactions(allItems, (items) => ctx.runMutation(fleet.checkEach, { limits: items.map(serialize) }));
    case "read":
      return runSequentially(allItems, async (item) =>
        JSON.parse(await ctx.runQuery(fleet.read, { limit: serialize(item), now: Date.now() })),
      );
    case "reset":
      return runSequentially(allItems, (item) => ctx.runMutation(fleet.reset, { limit: serialize(item) }));
    default:
      return runSequentially(allItems, (item) => ctx.runMutation(fleet.resetKey, { limit: serialize(item) }));
  }
}

/** Overwrites these options even where none is declared, so that a server cannot name a function to schedule. */
function addDeclaredArgs(declarations: Declarations, items: unknown[]): Promise<unknown[]> {
  const buildArgs = async (name: string): Promise<object> => ({
    ...(await declarations.buildMeteringArgs(name)),
    declaredKind: declarations.getDeclaredKind(name),
  });
  const argsByName = new Map<string, Promise<object>>();
  return Promise.all(
    items.map(async (item) => {
      if (!isRecord(item)) return item;
      const name = typeof item.name === "string" ? item.name : "";
      const { plans, multiplier = item.multiplier } =
        typeof item.tenantId === "string" ? declarations.buildTenantArgs(name, item.tenantId) : {};
      return { ...item, ...(await getOrCreate(argsByName, name, () => buildArgs(name))), plans, multiplier };
    }),
  );
}

async function runSequentially(items: unknown[], run: (item: unknown) => Promise<unknown>): Promise<unknown[]> {
  const responses = [];
  for (const item of items) responses.push(await run(item).catch(toItemError));
  return responses;
}
