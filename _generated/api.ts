/* eslint-disable */
/**
 * Generated `api` utility.
 *
 * THIS CODE IS AUTOMATICALLY GENERATED.
 *
 * To regenerate, run `npx convex dev`.
 * @module
 */

import type * as admin from "../admin.js";
import type * as attempts from "../attempts.js";
import type * as crons from "../crons.js";
import type * as fleet from "../fleet.js";
import type * as history from "../history.js";
import type * as live from "../live.js";
import type * as metering from "../metering.js";
import type * as patterns from "../patterns.js";
import type * as purge from "../purge.js";
import type * as rateLimits from "../rateLimits.js";
import type * as shards from "../shards.js";
import type * as utils from "../utils.js";

import type {
  ApiFromModules,
  FilterApi,
  FunctionReference,
} from "convex/server";
import { anyApi, componentsGeneric } from "convex/server";

const fullApi: ApiFromModules<{
  admin: typeof admin;
  attempts: typeof attempts;
  crons: typeof crons;
  fleet: typeof fleet;
  history: typeof history;
  live: typeof live;
  metering: typeof metering;
  patterns: typeof patterns;
  purge: typeof purge;
  rateLimits: typeof rateLimits;
  shards: typeof shards;
  utils: typeof utils;
}> = anyApi as any;

/**
 * A utility for referencing Convex functions in your app's public API.
 *
 * Usage:
 * ```js
 * const myFunctionReference = api.myModule.myFunction;
 * ```
 */
export const api: FilterApi<
  typeof fullApi,
  FunctionReference<any, "public">
> = anyApi as any;

/**
 * A utility for referencing Convex functions in your app's internal API.
 *
 * Usage:
 * ```js
 * const myFunctionReference = internal.myModule.myFunction;
 * ```
 */
export const internal: FilterApi<
  typeof fullApi,
  FunctionReference<any, "internal">
> = anyApi as any;

export const components = componentsGeneric() as unknown as {};
