import { useRateLimit } from "convex-rate-limiter/react";
import { useMutation } from "convex/react";
import type { ReactNode } from "react";
import { api } from "../convex/_generated/api.js";
import { BURST_SIZE } from "../convex/constants.ts";
import { Card } from "./Card.tsx";
import { QuotaBar } from "./QuotaBar.tsx";
import { clockOptions } from "./serverClock.tsx";
import { Timeline } from "./Timeline.tsx";

const ALGORITHMS = [
  {
    algorithm: "fixedWindow",
    title: "Fixed window",
    description: "The whole quota resets 10 seconds after the first request.",
  },
  {
    algorithm: "slidingWindow",
    title: "Sliding window",
    description: "Each request counts for exactly 10 seconds after it was made.",
  },
  {
    algorithm: "tokenBucket",
    title: "Token bucket",
    description: "The quota refills steadily, from empty to full in 10 seconds.",
  },
] as const;

export function Algorithms(): ReactNode {
  const send = useMutation(api.requests.send);
  return (
    <section aria-labelledby="algorithms">
      <header>
        <h2 id="algorithms">One limit, three algorithms</h2>
        <button onClick={() => ALGORITHMS.forEach(({ algorithm }) => void send({ algorithm, isBurst: false }))}>
          Send to all three
        </button>
      </header>
      <div className="cards">
        {ALGORITHMS.map((props) => (
          <AlgorithmCard key={props.algorithm} {...props} />
        ))}
      </div>
    </section>
  );
}

/** The buttons stay enabled without quota, so that the server's refusals appear on the timeline. */
function AlgorithmCard({ algorithm, title, description }: (typeof ALGORITHMS)[number]): ReactNode {
  const quota = useRateLimit(api.requests[algorithm], {}, clockOptions);
  const send = useMutation(api.requests.send);
  return (
    <Card title={title} description={description}>
      <QuotaBar quota={quota} unit="requests" />
      <Timeline algorithm={algorithm} />
      <div className="controls">
        <button className="primary" onClick={() => void send({ algorithm, isBurst: false })}>
          Send
        </button>
        <button onClick={() => void send({ algorithm, isBurst: true })}>Burst of {BURST_SIZE}</button>
      </div>
    </Card>
  );
}
