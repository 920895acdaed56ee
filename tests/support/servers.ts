// Real servers on loopback, configured from one description of their limiters.
import { once } from "node:events";
import { createRequire } from "node:module";
import { serve } from "@hono/node-server";
import express from "express";
import { Hono } from "hono";
import { cors } from "hono/cors";
import { onTestFinished } from "vitest";
import rateLimit from "../../src/express.ts";
import { createHonoAdapter, createIpRateLimiter } from "../../src/hono.ts";

export const EXPRESS_VERSIONS = { "Express 5": express, "Express 4": createRequire(import.meta.url)("express4") };

/** Returns `send(path, headers, init)` for `server`, which is closed when the test ends. */
async function createClient(server) {
  await once(server, "listening");
  onTestFinished(() => server.close().closeAllConnections());
  return (path = "/", headers = {}, init = {}) =>
    fetch(`http://127.0.0.1:${server.address().port}${path}`, { headers, redirect: "manual", ...init });
}

export const listenExpress = (app) => createClient(app.listen(0, "127.0.0.1"));
export const listenHono = ({ fetch }) =>
  createClient(serve({ fetch, port: 0, hostname: "127.0.0.1", overrideGlobalObjects: false }));

/** Converts a callback of `(getHeader)` to a callback of the server's request. */
const adaptCallback = (callback, getHeader) =>
  typeof callback === "function" ? (request) => callback((name) => getHeader(request, name)) : callback;

/** Lets a test abort a request while its handler runs, and choose when the handler ends. */
function createSlowRoute() {
  const [started, disconnected, released, ended] = Array.from({ length: 4 }, () => Promise.withResolvers<void>());
  return {
    async runHandler(disconnection) {
      started.resolve();
      await disconnection;
      disconnected.resolve();
      await released.promise;
      setImmediate(ended.resolve);
    },
    /** Returns a function that ends the handler. */
    async abortRequest(send) {
      const controller = new AbortController();
      const response = send("/slow", {}, { signal: controller.signal }).catch(() => {});
      await started.promise;
      controller.abort();
      await Promise.all([response, disconnected.promise]);
      return () => {
        released.resolve();
        return ended.promise;
      };
    },
  };
}

async function createServerHandle(pendingClient, middlewares, slowRoute) {
  const send = await pendingClient;
  return { send, resetKey: middlewares[0].resetKey, abortRequest: () => slowRoute.abortRequest(send) };
}

function startExpress(createApp, limiters) {
  const app = createApp();
  const slowRoute = createSlowRoute();
  const adapt = (callback) => adaptCallback(callback, (req, name) => req.get(name));
  const middlewares = limiters.map(({ window, key, skip, cost, isSuccessful, trustedProxies = 0, ...options }) => {
    app.set("trust proxy", trustedProxies);
    return rateLimit()({
      ms: window,
      keyFn: adapt(key),
      skip: adapt(skip),
      cost: adapt(cost),
      isSuccessful: isSuccessful && ((_req, res) => isSuccessful(res.statusCode)),
      ...options,
    });
  });
  app.use(middlewares);
  app.options("/cors", (_req, res) => res.set("Access-Control-Allow-Methods", "GET").sendStatus(204));
  app.all("/", (_req, res) => res.send("ok"));
  app.get("/status/:code", (req, res) => res.sendStatus(Number(req.params.code)));
  app.get("/throw", (_req, _res, next) => next(new Error("thrown")));
  app.get("/slow", (_req, res) => slowRoute.runHandler(once(res, "close")).then(() => res.sendStatus(500)));
  app.use((error, _req, res, _next) => res.status(500).send(error.code ?? error.message));
  return createServerHandle(listenExpress(app), middlewares, slowRoute);
}

function startHono(limiters) {
  const app = new Hono();
  const slowRoute = createSlowRoute();
  const adapt = (callback) => adaptCallback(callback, (request, name) => request.headers.get(name) ?? undefined);
  const middlewares = limiters.map(
    ({ limit, window, algorithm, name, storage, key, skip, cost, isSuccessful, ...options }) =>
      createHonoAdapter(
        createIpRateLimiter({ limit, window, algorithm, id: name }, storage, {
          keyExtractor: adapt(key),
          skip: adapt(skip),
          cost: adapt(cost),
          isSuccessful: isSuccessful && ((_request, response) => isSuccessful(response.status)),
          ...options,
        }),
      ),
  );
  app.use(...middlewares);
  app.use("/cors", cors());
  app.all("/", (c) => c.text("ok"));
  app.get("/status/:code", (c) => c.text("", Number(c.req.param("code"))));
  app.get("/throw", () => Promise.reject(new Error("thrown")));
  app.get("/slow", (c) => slowRoute.runHandler(once(c.req.raw.signal, "abort")).then(() => c.text("", 500)));
  app.onError((error, c) => c.text(error.code ?? error.message, 500));
  return createServerHandle(listenHono(app), middlewares, slowRoute);
}

/**
 * Each function starts a server with stacked limiters, and returns `{ send, resetKey, abortRequest }`.
 * `/` accepts every method, `/status/401` responds with 401, `/throw` throws, and `/cors` responds to preflights.
 * The response to an error is a 500 whose body is the error's code or message.
 */
export const SERVERS = {
  "Express 5": (...limiters) => startExpress(EXPRESS_VERSIONS["Express 5"], limiters),
  "Express 4": (...limiters) => startExpress(EXPRESS_VERSIONS["Express 4"], limiters),
  Hono: (...limiters) => startHono(limiters),
};

/** Sends `requests` sequentially. Each is a path, or the headers of a request for `/`. */
export async function collectStatuses(send, ...requests) {
  const statuses = [];
  for (const request of requests) {
    statuses.push((await (typeof request === "string" ? send(request) : send("/", request))).status);
  }
  return statuses;
}
