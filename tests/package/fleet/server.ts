// One server process of a fleet, on the built package. Prints its port to stdout.
import { serve } from "@hono/node-server";
import rateLimit from "convex-rate-limiter/express";
import { createHonoAdapter, createIpRateLimiter } from "convex-rate-limiter/hono";
import { ConvexStorage } from "convex-rate-limiter/standalone";
import express from "express";
import { Hono } from "hono";

const { FRAMEWORK, BACKEND, RATE_LIMITER_SECRET, LIMIT, TIMEOUT } = process.env;
const storage = new ConvexStorage({ url: BACKEND, secret: RATE_LIMITER_SECRET, timeout: Number(TIMEOUT) });
const limit = { limit: Number(LIMIT), algorithm: "sliding-window" };

function startExpress() {
  const limiter = rateLimit()({ ...limit, ms: "1h", name: "api", storage, keyFn: (req) => req.get("key") });
  return express()
    .use(limiter, (_req, res) => res.send("ok"))
    .listen(0, "127.0.0.1");
}

function startHono() {
  const keyExtractor = (request) => request.headers.get("key");
  const limiter = createHonoAdapter(
    createIpRateLimiter({ ...limit, window: "1h", id: "api" }, storage, { keyExtractor }),
  );
  const { fetch } = new Hono().use(limiter).get("/", (c) => c.text("ok"));
  return serve({ fetch, port: 0, hostname: "127.0.0.1" });
}

const server = FRAMEWORK === "express" ? startExpress() : startHono();
server.on("listening", () => console.log(server.address().port));
