// Calls the app in plain Node, and prints the results as JSON.
import { isRateLimitError } from "convex-rate-limiter";
import { register } from "convex-rate-limiter/test";
import { convexTest } from "convex-test";
import { api } from "./convex/_generated/api.js";

const t = convexTest({
  modules: {
    "./convex/_generated/api.js": () => import("./convex/_generated/api.js"),
    "./convex/calls.ts": () => import("./convex/calls.ts"),
  },
  transactionLimits: true,
});
register(t);

const logins = [];
for (let attempt = 0; attempt < 6; attempt++) {
  logins.push(
    await t.action(api.calls.login, { email: "user1@example.com" }).then(
      () => "ok",
      (error) => (isRateLimitError(error) ? error.data : String(error)),
    ),
  );
}

const user = { userId: "user1" };
const quotaBefore = await t.query(api.calls.getQuota, user);
const message = await t.action(api.calls.sendMessage, user);
const quotaAfter = await t.query(api.calls.getQuota, user);
const uploads = [await t.mutation(api.calls.upload, user), await t.mutation(api.calls.upload, user)];

console.log(JSON.stringify({ logins, quotaBefore, message, quotaAfter, uploads }));
