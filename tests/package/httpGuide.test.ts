// Runs the Convex sample of the HTTP guide, from the page's own text.
import { expect, test } from "vitest";
import { runSequentially } from "../support/collections.ts";
import { createPageApp } from "./pageApp.ts";

const guide = await createPageApp("docs/guides/http.md");

test("the limiter.http sample responds with 401 to a signed-out user, and limits a signed-in one", async () => {
  const t = guide.createBackend();
  expect((await t.fetch("/search")).status).toBe(401);
  const user = t.withIdentity({ subject: "user" });
  const responses = await runSequentially(21, () => user.fetch("/search"));
  expect(responses.map(({ status }) => status)).toEqual([...Array(20).fill(200), 429]);
});
