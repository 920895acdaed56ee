// One HTTP round trip to the endpoint that `registerRoutes` mounts.
import { RateLimiterError } from "../../core/errors.ts";
import { isRecord } from "../../core/validation.ts";
import type { BatchResponse, Operation } from "../../protocol/endpoint.ts";
import { OutageError } from "../storage/pendingCall.ts";

export type Endpoint = { url: URL; secret: string; timeout: number; fetch: typeof fetch };

/** One item's part of a response, and the deployment's time. */
export type ItemResponse = { now: number; value: unknown };

const HINT_BY_STATUS: Record<number, string> = {
  401: "secret must be one of the secrets passed to registerRoutes",
  404: "verify url, and that the app calls registerRoutes with the same path",
};

/** Sends `itemsJson` once. It never retries, because a batch whose response is lost may have been committed. */
export async function sendBatch(
  endpoint: Endpoint,
  operation: Operation,
  itemsJson: string[],
): Promise<ItemResponse[]> {
  const { status, body } = await sendRequest(endpoint, `{"operation":"${operation}","items":[${itemsJson.join()}]}`);
  if (status === 200) {
    const { now, answers } = parseResponseBody(body, itemsJson.length);
    return answers.map((value) => ({ now, value }));
  }
  const message = `the Convex deployment responded with status ${status}`;
  // A 429 means that the deployment is overloaded. The limiter's own refusals have status 200.
  if (status >= 500 || status === 429 || status === 408) throw new OutageError(message);
  const hint = HINT_BY_STATUS[status] ?? "verify url, and any proxy between this server and the deployment";
  throw new RateLimiterError("RATE_STORAGE_ERROR", `${message}: ${hint}`);
}

async function sendRequest(endpoint: Endpoint, body: string): Promise<{ status: number; body: string }> {
  const { url, secret, timeout, fetch } = endpoint;
  try {
    const response = await fetch(url, {
      method: "POST",
      headers: { Authorization: `Bearer ${secret}`, "Content-Type": "application/json" },
      body,
      redirect: "manual",
      signal: AbortSignal.timeout(timeout),
    });
    return { status: response.status, body: await response.text() };
  } catch (cause) {
    throw new OutageError("the request to the Convex deployment failed or timed out", { cause });
  }
}

function parseResponseBody(body: string, itemCount: number): BatchResponse {
  let response: unknown;
  try {
    response = JSON.parse(body);
  } catch {
    // No cause: the parser's message quotes the body, and a proxy's error page can quote the secret.
    throw createInvalidResponseError();
  }
  if (!isRecord(response) || !Number.isFinite(response.now)) throw createInvalidResponseError();
  if (!Array.isArray(response.answers) || response.answers.length !== itemCount) throw createInvalidResponseError();
  return response as BatchResponse;
}

export function createInvalidResponseError(): OutageError {
  return new OutageError("the response is not in the format of the rate limiter's endpoint");
}
