import { useMutation, useQuery } from "convex/react";
import type { ReactNode } from "react";
import { api } from "../convex/_generated/api.js";
import type { ThrottledKey } from "../convex/support.ts";
import { Card } from "./Card.tsx";
import { formatDuration, formatNumber, formatTime, formatTokens } from "./format.ts";
import { useServerTime } from "./serverClock.tsx";

export function Support(): ReactNode {
  const now = useServerTime();
  const raiseExpiresAt = useQuery(api.support.getRaiseExpiry) ?? 0;
  const isRaised = now < raiseExpiresAt;
  const throttledKeys = useQuery(api.support.listThrottled, { cacheKey: isRaised ? 0 : raiseExpiresAt })?.filter(
    ({ until = Infinity }) => now < until,
  );
  const grantRaise = useMutation(api.support.grantRaise);
  const unlockLogin = useMutation(api.support.unlockLogin);

  return (
    <Card
      title="Support"
      tag="No authorization"
      description="Who is throttled, and why. A key appears within 10 seconds."
    >
      <ul className="throttled">
        {throttledKeys?.map((entry) => (
          <li key={`${entry.name} ${entry.tenantId} ${entry.key}`}>
            <p>
              <b>
                {entry.tenantId ?? entry.key} · {entry.name}
              </b>
              {formatCause(entry)} {entry.until && `Ends at ${formatTime(entry.until)}.`}
            </p>
            {entry.name === "login" && <button onClick={() => void unlockLogin()}>Unlock</button>}
            {entry.name === "tokens" && !isRaised && <button onClick={() => void grantRaise()}>Raise</button>}
          </li>
        ))}
      </ul>
      {throttledKeys?.length === 0 && (
        <p className="empty">No key is throttled. Use up the tokens, or lock the login.</p>
      )}
      <small>
        {isRaised
          ? `The token limit is doubled for another ${formatDuration(raiseExpiresAt - now)}.`
          : "Raise doubles the token limit for 2 minutes."}
      </small>
    </Card>
  );
}

function formatCause({ reason, source, plan = "free", used, limit }: ThrottledKey): string {
  if (reason === "lockout") return `Locked after ${limit} wrong passwords.`;
  if (reason === "blocked") return "Blocked by an administrator.";
  const origin = source === "tenant" ? "a temporary raise" : `the ${plan} plan`;
  return `Used ${formatNumber(used)} of ${formatTokens(limit)} on ${origin}.`;
}
