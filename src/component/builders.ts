// The generated function builders, wrapped to convert the core's errors to `ConvexError`s.
import * as generated from "../../_generated/server.ts";
import { toConvexError } from "../protocol/convexErrors.ts";

type FunctionDefinition = { handler: (ctx: unknown, args: unknown) => unknown };

function wrapBuilder<Builder extends (definition: never) => unknown>(build: Builder): Builder {
  const wrapHandler = (definition: FunctionDefinition): FunctionDefinition => ({
    ...definition,
    async handler(ctx, args) {
      try {
        return await definition.handler(ctx, args);
      } catch (error) {
        throw toConvexError(error);
      }
    },
  });
  return ((definition: never) => build(wrapHandler(definition) as never)) as Builder;
}

export const query: typeof generated.query = wrapBuilder(generated.query);
export const mutation: typeof generated.mutation = wrapBuilder(generated.mutation);
export const internalQuery: typeof generated.internalQuery = wrapBuilder(generated.internalQuery);
