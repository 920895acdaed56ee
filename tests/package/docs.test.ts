import { globSync, readFileSync } from "node:fs";
import { describe, expect, test } from "vitest";
import { generateCode } from "../../scripts/convex/cli.ts";
import { createTempProject, writeFiles } from "../../scripts/tempProject.ts";
import { extractSampleFiles } from "./samples.ts";
import { getTypeErrors } from "./typeErrors.ts";

const appFiles = {
  "convex/convex.config.ts": readFileSync("example/convex/convex.config.ts", "utf8"),
  "tsconfig.json": JSON.stringify({
    compilerOptions: {
      target: "ESNext",
      module: "Preserve",
      moduleDetection: "force",
      types: ["node"],
      jsx: "react-jsx",
      strict: true,
      allowImportingTsExtensions: true,
      skipLibCheck: true,
      noEmit: true,
    },
    exclude: ["dist", "node_modules"],
  }),
};

async function getSampleErrors(samples: Record<string, string>) {
  await using app = await createTempProject();
  await writeFiles(app.path, { ...appFiles, ...samples });
  await generateCode(app.path);
  return await getTypeErrors(app.path);
}

const pages = globSync(["README.md", "docs/**/*.md"])
  .map((page) => ({ page, samples: extractSampleFiles(readFileSync(page, "utf8")) }))
  .filter(({ samples }) => Object.keys(samples).length > 0);

test.concurrent.for(pages)("the samples in $page type-check", async ({ samples }) => {
  expect(await getSampleErrors(samples)).toBe("");
});

test.concurrent("a type error in a sample is reported at its line in the page", async () => {
  const page = [
    "```ts",
    "// convex/limits.ts",
    `import { components } from "./_generated/api";`,
    "```",
    "```ts",
    "// convex/limits.ts",
    "export const { rateLimits } = components.rateLimiter;",
    "```",
    "```ts",
    `import { rateLimits } from "./limits";`,
    "rateLimits.peak;",
    "```",
  ].join("\n");

  expect(await getSampleErrors(extractSampleFiles(page))).toMatch(/^\S*line10\.sample\.ts\(11,12\): .*'peak'.*$/);
});

describe.concurrent("the typed client", () => {
  const getErrors = (body: string) =>
    getSampleErrors({
      "convex/app.ts": `
        import { RateLimiter } from "convex-rate-limiter";
        import { components, internal } from "./_generated/api";
        import { internalMutation, type ActionCtx } from "./_generated/server";
        const limiter = new RateLimiter(components.rateLimiter, { api: { limit: 5, window: "1m" } }, { plans: { pro: {} } });
        const request = { name: "api", key: "user" } as const;
        export const returnNothing = internalMutation({ args: {}, handler: async () => {} });
        export async function run(ctx: ActionCtx): Promise<void> { ${body} }`,
    });

  test("rejects work for attempt that returns nothing, and says what to return", async () => {
    const errors = await getErrors(`
      void (<T,>(work: () => Promise<T>) => limiter.attempt<T>(ctx, request, work as never));
      await limiter.attempt(ctx, request, async () => {});
      await limiter.attempt(ctx, request, internal.app.returnNothing, {});`);
    expect(errors.split(/^\S+\.ts\(/m).slice(1)).toEqual([
      expect.stringContaining("must return a value on success"),
      expect.stringContaining("must return a value on success"),
    ]);
  });

  test("types plan names, and holdId as a string only for a request with hold", async () => {
    const errors = await getErrors(`
      await limiter.setTenant(ctx, { tenantId: "acme", plan: "pro" });
      // @ts-expect-error The plan is not declared.
      await limiter.setTenant(ctx, { tenantId: "acme", plan: "gold" });
      const { results } = await limiter.enforceAll(ctx, [{ ...request, hold: true }, request]);
      results[0].holdId.length;
      // @ts-expect-error The request has no hold.
      results[1].holdId.length;
      const result = await limiter.check(ctx, "api", { key: "user", hold: true });
      if (result.allowed) result.holdId.length;`);
    expect(errors).toBe("");
  });
});
