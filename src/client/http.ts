// `limiter.http`: the wrapper for a Convex HTTP action.
import type { Result } from "../core/decision.ts";
import { formatType } from "../core/errors.ts";
import { parseWindow } from "../core/limit.ts";
import { CONTEXT_FIELDS, validateContext } from "../core/rules/validate.ts";
import {
  validateCost,
  validateFunction,
  validateKey,
  validateKnownFields,
  validateLimit,
  validateTenantId,
} from "../core/validation.ts";
import { parseHeadersOption, type HeadersOption } from "../http/headers.ts";
import { createRefusalResponse, toClientProblem, toResponse, withHeaders } from "../http/response.ts";
import { computeFields } from "./computed.ts";
import type { Computed, ImmediateCheckArgs } from "./types.ts";

/** The arguments of `check`, each as a value or as a function of `(ctx, request)`, and the response options. */
export type HttpOptions<Ctx> = Computed<
  Omit<ImmediateCheckArgs, "key"> & { key: string | null | undefined },
  [ctx: Ctx, request: Request]
> & {
  headers?: HeadersOption;
  /** Called for each refusal. It may return a Response to send instead of the 429. If it throws, the 429 is sent. */
  onLimited?: (result: Result, request: Request, ctx: Ctx) => unknown;
};

export type HttpHandler<Ctx> = (ctx: Ctx, request: Request) => Response | Promise<Response>;

/** Implements `limiter.http`. `check` consumes from the named limit. */
export function createHttpHandler<Ctx>(
  check: (ctx: Ctx, args: ImmediateCheckArgs) => Promise<Result>,
  options: HttpOptions<Ctx>,
  handler: HttpHandler<Ctx>,
): (ctx: Ctx, request: Request) => Promise<Response> {
  validateHttpOptions(options);
  validateFunction("handler", handler);
  const { headers, onLimited, ...fields } = options;
  const formats = parseHeadersOption(headers);
  return async (ctx, request) => {
    let args: ImmediateCheckArgs;
    try {
      args = await computeFields(fields as Computed<ImmediateCheckArgs, [Ctx, Request]>, ctx, request);
      if (typeof (args.key ?? "") !== "string")
        console.warn(`key must return a string; received ${formatType(args.key)}`);
      validateKey(args.key);
      validateTenantId(args.tenantId);
      validateContext(args.context ?? {});
    } catch (error) {
      return toResponse(toClientProblem(error));
    }
    const result = await check(ctx, args);
    const response = await (result.allowed
      ? handler(ctx, request)
      : createRefusalResponse(result, () => onLimited?.(result, request, ctx), console.error));
    return withHeaders(response, result, formats, Date.now());
  };
}

/** An invalid constant is the app's error, so it fails the deploy instead of each request. */
function validateHttpOptions<Ctx>(options: HttpOptions<Ctx>): void {
  const knownFields = {
    key: true,
    tenantId: true,
    context: true,
    limit: true,
    window: true,
    cost: true,
    headers: true,
    onLimited: true,
  } satisfies Record<keyof HttpOptions<Ctx>, true>;
  validateKnownFields("options", options, Object.keys(knownFields));
  const { key, tenantId, context, limit, window, cost, onLimited } = options;
  if (typeof key !== "function") validateKey(key);
  if (typeof tenantId !== "function") validateTenantId(tenantId);
  if (typeof cost !== "function") validateCost(cost);
  if (isConstant(limit)) validateLimit("limit", limit);
  if (isConstant(window)) parseWindow("window", window);
  if (isConstant(context)) {
    validateKnownFields("context", context, CONTEXT_FIELDS);
    validateContext(context);
  }
  if (onLimited !== undefined) validateFunction("onLimited", onLimited);
}

function isConstant<T>(option: T): option is Exclude<T, Function | undefined> {
  return option !== undefined && typeof option !== "function";
}
