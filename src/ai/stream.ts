// Observes a provider's stream, and reports how the call ended.
import { estimateContentTokens, estimateTokens, type ReportedUsage, type StreamResult } from "./cost.ts";

type PartStream = StreamResult["stream"];

/** How a model call ended. */
export type CallOutcome = {
  /** The estimated number of tokens generated. */
  outputTokens: number;
  usage?: ReportedUsage;
  /** The call ended with an error other than an abort, or was never sent. */
  hasFailed?: boolean;
};

/**
 * Returns a stream of the parts of `source`. Awaits `settleCall`, once, before it delivers the `finish` part, closes
 * or errors, so a consumer that has read to the end sees the settled usage.
 *
 * Reads `source` without backpressure: the provider generates and bills the output even if the consumer stops reading.
 */
export function meterStream(
  source: PartStream,
  abortSignal: AbortSignal | undefined,
  settleCall: (outcome: CallOutcome) => Promise<void>,
): PartStream {
  const reader = source.getReader();
  const streamedIds = new Set<string>();
  let streamedText = "";
  let unstreamedTokens = 0;
  let hasFailed = false;
  let readFailure: { error: unknown } | undefined;
  let settlement: Promise<void> | undefined;

  function settleOnce(usage?: ReportedUsage): Promise<void> {
    settlement ??= settleCall({ usage, hasFailed, outputTokens: estimateTokens(streamedText) + unstreamedTokens });
    return settlement;
  }

  function cancelSource(reason: unknown): void {
    // Rejects if `source` has errored, which the pending read reports.
    reader.cancel(reason).catch(() => {});
  }

  const handleAbort = (): void => cancelSource(abortSignal?.reason);

  return new ReadableStream(
    {
      async start(controller) {
        abortSignal?.addEventListener("abort", handleAbort);
        if (abortSignal?.aborted) handleAbort();
        try {
          for (let next = await reader.read(); !next.done; next = await reader.read()) {
            const part = next.value;
            if ("delta" in part) streamedText += part.delta;
            else if (part.type === "tool-input-start") streamedIds.add(part.id);
            else if (part.type === "error") hasFailed = true;
            else if (part.type === "finish") await settleOnce(part.usage);
            else if (part.type === "file" || (part.type === "tool-call" && !streamedIds.has(part.toolCallId))) {
              unstreamedTokens += estimateContentTokens([part]);
            }
            controller.enqueue(part);
          }
          abortSignal?.throwIfAborted();
        } catch (error) {
          readFailure = { error };
          hasFailed ||= !abortSignal?.aborted;
        }
        abortSignal?.removeEventListener("abort", handleAbort);
        await settleOnce();
      },
      // Runs after `start`, when the queue is empty. To error the stream earlier would discard the queued parts.
      pull: (controller) => (readFailure ? controller.error(readFailure.error) : controller.close()),
      cancel(reason) {
        cancelSource(reason);
        return settleOnce();
      },
    },
    { highWaterMark: 0 },
  );
}
