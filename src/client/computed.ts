import type { Computed } from "./types.ts";

/** Returns `fields` with each function replaced by its result for `args`. The functions run in order. */
export async function computeFields<Fields, Args extends unknown[]>(
  fields: Computed<Fields, Args>,
  ...args: Args
): Promise<Fields> {
  const values: Record<string, unknown> = {};
  for (const [name, field] of Object.entries(fields)) {
    values[name] = typeof field === "function" ? await (field as (...args: Args) => unknown)(...args) : field;
  }
  return values as Fields;
}
