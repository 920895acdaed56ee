// A transaction conflicts if any counter that it read has changed, and a longer one is more likely to.
// So a hot key, which every server requests, must not share a long transaction with many other keys.
import { isRecord } from "../../core/validation.ts";
import { toItemError } from "../../protocol/endpoint.ts";

const MAX_KEYS_PER_TRANSACTION = 32;
const MAX_RETRY_COUNT = 4;

/** The batch indexes of one key's items. They run in order in one transaction, and become one write. */
type KeyGroup = number[];

/** Runs `items` in several short, concurrent transactions. Returns a result or an `ItemError` for each, in order. */
export async function runInTransactions(
  items: readonly unknown[],
  runTransaction: (items: unknown[]) => Promise<unknown[]>,
): Promise<unknown[]> {
  const results: unknown[] = [];

  async function runChunk(groups: KeyGroup[], retryCount: number): Promise<void> {
    const indexes = groups.flat();
    try {
      const chunkResults = await runTransaction(indexes.map((index) => items[index]));
      indexes.forEach((index, chunkIndex) => (results[index] = chunkResults[chunkIndex]));
    } catch (error) {
      // Only a conflict guarantees that nothing was committed. Halving separates the hot key from the others.
      if (retryCount < MAX_RETRY_COUNT && isWriteConflict(error)) {
        return runInChunks(groups, Math.ceil(groups.length / 2), retryCount + 1);
      }
      // The response omits this error. If the function reference is wrong, no function ran that could have logged it.
      if (!isWriteConflict(error)) console.error("convex-rate-limiter: a transaction of the endpoint failed:", error);
      for (const index of indexes) results[index] = toItemError(error);
    }
  }

  async function runInChunks(groups: KeyGroup[], chunkSize: number, retryCount: number): Promise<void> {
    const chunks = Array.from({ length: Math.ceil(groups.length / chunkSize) }, (_, index) =>
      groups.slice(index * chunkSize, (index + 1) * chunkSize),
    );
    await Promise.all(chunks.map((chunk) => runChunk(chunk, retryCount)));
  }

  const groups = [...Map.groupBy(items.keys(), (index) => getGroupKey(items[index])).values()];
  // A key that repeats within one server's batch is likely to be in the other servers' batches too.
  const { hot = [], cold = [] } = Object.groupBy(groups, (group) => (group.length > 1 ? "hot" : "cold"));
  await Promise.all([hot, cold].map((partition) => runInChunks(partition, MAX_KEYS_PER_TRANSACTION, 0)));
  return results;
}

function getGroupKey(item: unknown): string {
  return isRecord(item) ? JSON.stringify([item.tenantId, item.name, item.key]) : "";
}

/** An action receives no error code for a write conflict, only this message. */
function isWriteConflict(error: unknown): boolean {
  return error instanceof Error && /changed while (this mutation|it) was being run/.test(error.message);
}
