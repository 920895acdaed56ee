import { expect, test } from "vitest";
import { measureBrowserEntry } from "../support/bundle.ts";

test("the react entry point is at most 15 kB minified", async () => {
  expect(await measureBrowserEntry("react")).toBeLessThanOrEqual(15_000);
});
