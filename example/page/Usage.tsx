import { useQuery } from "convex/react";
import type { ReactNode } from "react";
import { api } from "../convex/_generated/api.js";
import { Card } from "./Card.tsx";
import { formatNumber, formatTokens } from "./format.ts";
import { useServerTime } from "./serverClock.tsx";

/** In every time zone, an hour starts at a multiple of this. */
const QUARTER_HOUR_MS = 900_000;

const hourFormat = new Intl.DateTimeFormat("en", { timeStyle: "short", hourCycle: "h23" });
const { timeZone } = hourFormat.resolvedOptions();

export function Usage(): ReactNode {
  // Rounded up, so that the subscription's arguments rarely change.
  const to = Math.ceil(useServerTime() / QUARTER_HOUR_MS) * QUARTER_HOUR_MS;
  const hours = useQuery(api.billing.getHourlyUsage, { to, timeZone }) ?? [];
  const maxUsed = Math.max(1, ...hours.map(({ used }) => used));
  const totalUsed = hours.reduce((total, { used }) => total + used, 0);

  return (
    <Card title="Usage" description="Settled tokens by hour, in your time zone. A call appears within 10 seconds.">
      <p className="total">
        <strong>{formatNumber(totalUsed)}</strong> tokens in the last 12 hours
      </p>
      <figure className="chart">
        <div>
          {hours.map(({ start, used }) => {
            const label = `${hourFormat.format(start)}: ${formatTokens(used)}`;
            return (
              <div
                key={start}
                role="img"
                className={used === 0 ? "idle" : ""}
                title={label}
                style={{ height: `${(used / maxUsed) * 100}%` }}
              />
            );
          })}
        </div>
        <figcaption>
          <span>{hours[0] && hourFormat.format(hours[0].start)}</span>
          <span>This hour</span>
        </figcaption>
      </figure>
    </Card>
  );
}
