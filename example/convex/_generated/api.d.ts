/* eslint-disable */
/**
 * Generated `api` utility.
 *
 * THIS CODE IS AUTOMATICALLY GENERATED.
 *
 * To regenerate, run `npx convex dev`.
 * @module
 */

import type * as alerts from "../alerts.js";
import type * as billing from "../billing.js";
import type * as chat from "../chat.js";
import type * as constants from "../constants.js";
import type * as http from "../http.js";
import type * as limits from "../limits.js";
import type * as login from "../login.js";
import type * as mockModel from "../mockModel.js";
import type * as requests from "../requests.js";
import type * as sandbox from "../sandbox.js";
import type * as support from "../support.js";

import type {
  ApiFromModules,
  FilterApi,
  FunctionReference,
} from "convex/server";

declare const fullApi: ApiFromModules<{
  alerts: typeof alerts;
  billing: typeof billing;
  chat: typeof chat;
  constants: typeof constants;
  http: typeof http;
  limits: typeof limits;
  login: typeof login;
  mockModel: typeof mockModel;
  requests: typeof requests;
  sandbox: typeof sandbox;
  support: typeof support;
}>;

/**
 * A utility for referencing Convex functions in your app's public API.
 *
 * Usage:
 * ```js
 * const myFunctionReference = api.myModule.myFunction;
 * ```
 */
export declare const api: FilterApi<
  typeof fullApi,
  FunctionReference<any, "public">
>;

/**
 * A utility for referencing Convex functions in your app's internal API.
 *
 * Usage:
 * ```js
 * const myFunctionReference = internal.myModule.myFunction;
 * ```
 */
export declare const internal: FilterApi<
  typeof fullApi,
  FunctionReference<any, "internal">
>;

export declare const components: {
  rateLimiter: import("convex-rate-limiter/_generated/component.js").ComponentApi<"rateLimiter">;
};
