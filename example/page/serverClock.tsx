// The server's time, for the timestamps that queries return. The browser's clock may be wrong.
import { useMutation } from "convex/react";
import { createContext, use, useEffect, useState, type ReactNode } from "react";
import { api } from "../convex/_generated/api.js";

const ClockOffsetContext = createContext(0);

/** Renders `children` once the offset of the server's clock is known. */
export function ServerClockProvider({ children }: { children: ReactNode }): ReactNode {
  const getServerTime = useMutation(api.requests.serverTime);
  const [offsetMs, setOffsetMs] = useState<number>();
  useEffect(() => {
    void getServerTime().then((serverTime) => setOffsetMs(serverTime - Date.now()));
  }, [getServerTime]);
  return offsetMs !== undefined && <ClockOffsetContext value={offsetMs}>{children}</ClockOffsetContext>;
}

/** Returns the server's time in epoch ms, and renders again every second. */
export function useServerTime(): number {
  const [, setTickCount] = useState(0);
  useEffect(() => {
    const timer = setInterval(() => setTickCount((tickCount) => tickCount + 1), 1000);
    return () => clearInterval(timer);
  }, []);
  return Date.now() + use(ClockOffsetContext);
}

/** The options with which `useRateLimit` follows the server's clock. */
export const clockOptions = { serverTime: api.requests.serverTime };
