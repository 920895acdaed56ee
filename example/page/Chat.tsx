import { useRateLimit } from "convex-rate-limiter/react";
import { useConvexConnectionState, useMutation, useQuery } from "convex/react";
import { ConvexError } from "convex/values";
import { useState, type ReactNode } from "react";
import { api } from "../convex/_generated/api.js";
import type { Doc } from "../convex/_generated/dataModel.js";
import { MAX_OUTPUT_TOKENS } from "../convex/constants.ts";
import { countTokens } from "../convex/mockModel.ts";
import { Card } from "./Card.tsx";
import { formatNumber, formatTokens } from "./format.ts";
import { QuotaBar } from "./QuotaBar.tsx";
import { clockOptions } from "./serverClock.tsx";

export function Chat(): ReactNode {
  const [prompt, setPrompt] = useState("How is this reply metered?");
  const [errorMessage, setErrorMessage] = useState<string>();
  const promptTokens = countTokens(prompt);
  // A call runs if the budget covers its prompt and one token of output.
  const quota = useRateLimit(api.chat.budget, {}, { ...clockOptions, cost: promptTokens + 1 });
  const reply = useQuery(api.chat.getReply);
  // An alert no longer applies once the limit has changed.
  const alert = useQuery(api.alerts.list)?.findLast(({ limit }) => limit === quota.limit);
  const ask = useMutation(api.chat.ask);
  const stop = useMutation(api.chat.stop);
  const { isWebSocketConnected } = useConvexConnectionState();
  const isStreaming = !!reply && !reply.outcome;

  function submitPrompt(): void {
    setErrorMessage(undefined);
    ask({ prompt }).catch((error: unknown) =>
      setErrorMessage(error instanceof ConvexError ? String(error.data) : "The request failed. Try again."),
    );
  }

  const problem = isWebSocketConnected ? errorMessage : "Connection lost. The result will appear after reconnecting.";
  // A refusal no longer applies once `remaining` exceeds its prompt's cost.
  const isRefusal = reply?.outcome?.status === "refused";
  const isRefused = isRefusal && quota.remaining <= reply.promptTokens;
  const outcome = isRefusal && !isRefused ? "The budget has room now. Ask again." : formatOutcome(reply);
  return (
    <Card
      title="Chat"
      isWide
      description="Each call to the mock model holds the most it could cost, then settles at what it used. The budget resets 5 minutes after its first use."
    >
      <QuotaBar quota={quota} unit="tokens" status={isStreaming ? "Estimate held" : undefined} />
      <div className="conversation">
        {alert && (
          <p role="alert">
            Usage alert: you have used {alert.threshold * 100}% of your plan’s {formatTokens(alert.limit)}.
          </p>
        )}
        <div className="reply">
          {reply?.text && <p>{reply.text}</p>}
          <output className={problem || isRefused ? "refused" : ""}>{problem ?? outcome}</output>
        </div>
      </div>
      <form
        className="controls"
        onSubmit={(event) => {
          event.preventDefault();
          submitPrompt();
        }}
      >
        <label>
          Prompt
          <input value={prompt} onChange={(event) => setPrompt(event.target.value)} />
        </label>
        {/* Unlike `disabled`, `aria-disabled` keeps the keyboard focus. A short reply can end within a double click. */}
        <button
          className="primary"
          aria-disabled={isStreaming}
          onClick={(event) => event.detail > 1 && event.preventDefault()}
        >
          Ask
        </button>
        <button type="button" aria-disabled={!isStreaming} onClick={() => void stop()}>
          Stop
        </button>
      </form>
      <small>
        This prompt costs {formatTokens(promptTokens)}, and its reply up to {MAX_OUTPUT_TOKENS}.
      </small>
    </Card>
  );
}

function formatOutcome(reply: Doc<"replies"> | null | undefined): string {
  if (!reply) return "The reply will stream here.";
  const { outcome, promptTokens, chargedTokens } = reply;
  const charge = chargedTokens === undefined ? "" : `Charged ${formatTokens(chargedTokens)}.`;
  switch (outcome?.status) {
    case undefined:
      return "Streaming…";
    case "completed":
      return `Completed. ${charge}`;
    case "truncated":
      return `Truncated at the end of the budget. ${charge}`;
    case "stopped":
      return `Stopped. ${charge}`;
    case "refused": {
      const remedy = promptTokens < outcome.limit ? "Wait for the reset" : "Shorten it";
      return `Refused: the prompt costs ${formatTokens(promptTokens)} and needs room for a reply, but the budget had ${formatNumber(outcome.remaining)} left. ${remedy}, buy credits or change plan.`;
    }
    case "failed":
      return `The model call failed. ${charge}`;
  }
}
