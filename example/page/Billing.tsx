import { useRateLimit } from "convex-rate-limiter/react";
import { useMutation, useQuery } from "convex/react";
import type { ReactNode } from "react";
import { api } from "../convex/_generated/api.js";
import { TOP_UP_CREDITS } from "../convex/constants.ts";
import { Card } from "./Card.tsx";
import { formatNumber, formatTime } from "./format.ts";
import { clockOptions } from "./serverClock.tsx";

const PLANS = [
  { plan: "free", label: "Free" },
  { plan: "pro", label: "Pro" },
] as const;

export function Billing(): ReactNode {
  const { limit, credits = 0, resetAt } = useRateLimit(api.chat.budget, {}, clockOptions);
  const currentPlan = useQuery(api.billing.getPlan);
  const changePlan = useMutation(api.billing.changePlan).withOptimisticUpdate((store, { plan }) =>
    store.setQuery(api.billing.getPlan, {}, plan),
  );
  const buyCredits = useMutation(api.billing.buyCredits);

  return (
    <Card
      title="Plan and credits"
      tag="No payment"
      description="A new plan applies at once and keeps the usage. Credits are used after the plan’s tokens, and never expire."
    >
      <fieldset>
        <legend>Plan</legend>
        <div className="choices">
          {PLANS.map(({ plan, label }) => (
            <label key={plan}>
              <input
                type="radio"
                name="plan"
                checked={plan === currentPlan}
                onChange={() => void changePlan({ plan })}
              />
              {label}
            </label>
          ))}
        </div>
      </fieldset>
      <dl>
        <dt>Tokens per 5 minutes</dt>
        <dd>{formatNumber(limit)}</dd>
        <dt>Resets at</dt>
        <dd>{resetAt === null ? "–" : formatTime(resetAt)}</dd>
        <dt>Credits</dt>
        <dd>{formatNumber(credits)}</dd>
      </dl>
      <button onClick={() => void buyCredits({ paymentId: crypto.randomUUID() })}>Buy {TOP_UP_CREDITS} credits</button>
    </Card>
  );
}
