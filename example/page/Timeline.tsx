import { useQuery } from "convex/react";
import { useState, type ReactNode } from "react";
import { api } from "../convex/_generated/api.js";
import type { Doc } from "../convex/_generated/dataModel.js";
import { TIMELINE_MS } from "../convex/constants.ts";
import type { Algorithm } from "../convex/schema.ts";
import { useServerTime } from "./serverClock.tsx";

/** The number of marks that fit on one side of the axis. A larger count is also shown as a number. */
const MAX_MARKS = 8;

export function Timeline({ algorithm }: { algorithm: Algorithm }): ReactNode {
  const now = useServerTime();
  const timeline = useQuery(api.requests.getTimeline, { algorithm }) ?? [];
  const seconds = timeline.filter(({ startsAt }) => startsAt > now - TIMELINE_MS);
  const sumCounts = (field: "allowedCount" | "refusedCount"): number =>
    seconds.reduce((total, counts) => total + counts[field], 0);
  return (
    <figure className="timeline">
      <div className="track" aria-hidden>
        {seconds.map((counts) => (
          <Column key={counts.startsAt} counts={counts} now={now} />
        ))}
      </div>
      <figcaption>
        <span>Last {TIMELINE_MS / 1000} s</span>
        <span className="allowed">
          <i /> {sumCounts("allowedCount")} allowed
        </span>
        <span className="refused">
          <i /> {sumCounts("refusedCount")} refused
        </span>
      </figcaption>
    </figure>
  );
}

/** The requests of one second. A CSS animation moves the column, starting from its age when it was mounted. */
function Column({ counts, now }: { counts: Doc<"requestCounts">; now: number }): ReactNode {
  const [ageMs] = useState(now - counts.startsAt);
  return (
    <div className="column" style={{ animationDuration: `${TIMELINE_MS}ms`, animationDelay: `${-ageMs}ms` }}>
      <Marks className="allowed" count={counts.allowedCount} />
      <Marks className="refused" count={counts.refusedCount} />
    </div>
  );
}

function Marks({ className, count }: { className: string; count: number }): ReactNode {
  const markCount = count > MAX_MARKS ? MAX_MARKS - 2 : count;
  return (
    <div className={className}>
      {Array.from({ length: markCount }, (_, index) => (
        <i key={index} />
      ))}
      {markCount < count && count}
    </div>
  );
}
