// Cursors over an index, because `.paginate()` is not available in a component.
import type { IndexRange } from "convex/server";
import { v, type Infer } from "convex/values";
import type { Doc, TableNames } from "../../_generated/dataModel.ts";
import type { DatabaseReader } from "../../_generated/server.ts";
import { createConfigError } from "../core/errors.ts";

/** The budget of one page, or one transaction of a bulk job. The largest documents keep it within Convex's limits. */
export const MAX_BATCH_DOCUMENTS = 500;

type IndexValue = string | number | undefined;

/** The documents of one index whose leading fields equal `prefix`, ordered by the remaining `fields`. */
export type IndexScan<Table extends TableNames> = {
  table: Table;
  index: string;
  prefix: Record<string, IndexValue>;
  fields: readonly (keyof Doc<Table> & string)[];
};

/** The values of a scan's leading `fields`. Null stands for a missing field, so that a position is valid JSON. */
export const vPosition = v.array(v.union(v.string(), v.number(), v.null()));
export type Position = Infer<typeof vPosition>;

type RangeBuilder = IndexRange & Record<"eq" | "gt" | "gte", (field: string, value: IndexValue) => RangeBuilder>;

/** Yields the documents at or after `start`, which is not empty. A range can bound only one field, so this takes several. */
export async function* scanIndex<Table extends TableNames>(
  db: DatabaseReader,
  { table, index, prefix, fields }: IndexScan<Table>,
  start: Position,
): AsyncGenerator<Doc<Table>> {
  const bounds = start.map((value, depth) => [fields[depth]!, value ?? undefined] as const);
  for (let depth = bounds.length - 1; depth >= 0; depth--) {
    yield* db.query(table).withIndex(index as never, (q) => {
      const equalities = [...Object.entries(prefix), ...bounds.slice(0, depth)];
      const range = equalities.reduce((builder, bound) => builder.eq(...bound), q as unknown as RangeBuilder);
      return range[depth === bounds.length - 1 ? "gte" : "gt"](...bounds[depth]!);
    });
  }
}

export function getPosition<Table extends TableNames>({ fields }: IndexScan<Table>, document: Doc<Table>): Position {
  return fields.map((field) => (document[field] as IndexValue) ?? null);
}

/** Parses the JSON of a position that `isValid` accepts. The error does not show `cursor`, which contains a key. */
export function parseCursor(cursor: string, isValid: (position: Position) => boolean): Position {
  let position: unknown;
  try {
    position = JSON.parse(cursor);
  } catch {
    // Reported below, without the parser's message.
  }
  const isScalar = (value: unknown): boolean => value === null || ["string", "number"].includes(typeof value);
  if (Array.isArray(position) && position.every(isScalar) && isValid(position)) return position;
  throw createConfigError("cursor", "must come from the previous page of the same listing");
}

/** Returns the number of documents read to evaluate `document`, or the number that would equal its size. */
export function estimateReadCount(document: Doc<TableNames>): number {
  const {
    width = 0,
    limits = [],
    temporary = [],
  } = document as { width?: number; limits?: unknown[]; temporary?: unknown[] };
  return 1 + width + (limits.length + temporary.length) / 8;
}
