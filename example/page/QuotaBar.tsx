import type { LiveQuota } from "convex-rate-limiter/react";
import type { CSSProperties, ReactNode } from "react";
import { formatDuration, formatNumber } from "./format.ts";

/** Above this capacity, the bar is continuous. */
const MAX_SEGMENTS = 20;

/** `status` replaces the text that says whether a request would be allowed. */
export function QuotaBar({ quota, unit, status }: { quota: LiveQuota; unit: string; status?: string }): ReactNode {
  const { isLoading, allowed, remaining, capacity, credits } = quota;
  const style = { "--filled": remaining / capacity || 0, "--segments": capacity <= MAX_SEGMENTS ? capacity || 1 : 1 };
  return (
    <div className="quota" aria-busy={isLoading}>
      <p>
        <strong>{formatNumber(remaining)}</strong>{" "}
        {credits ? `${unit} left, with credits` : `of ${formatNumber(capacity)} ${unit} left`}
      </p>
      <p className={allowed || status ? "" : "refused"}>{status ?? formatStatus(quota)}</p>
      <div
        role="meter"
        aria-label={`Remaining ${unit}`}
        aria-valuenow={remaining}
        aria-valuemax={capacity}
        style={style as CSSProperties}
      />
    </div>
  );
}

function formatStatus({ allowed, reason, retryAfter }: LiveQuota): string {
  if (allowed) return "Ready";
  if (retryAfter === undefined) return reason === "too-large" ? "Cost exceeds the limit" : "Blocked";
  return `${reason === "lockout" ? "Locked for" : "Wait"} ${formatDuration(retryAfter)}`;
}
