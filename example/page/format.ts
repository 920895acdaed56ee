export function formatNumber(value: number): string {
  return value.toLocaleString("en");
}

export function formatTokens(tokenCount: number): string {
  return `${formatNumber(tokenCount)} ${tokenCount === 1 ? "token" : "tokens"}`;
}

/** Rounds up to whole seconds, as in `"45 s"` or `"2 min 5 s"`. */
export function formatDuration(durationMs: number): string {
  const seconds = Math.max(0, Math.ceil(durationMs / 1000));
  return seconds <= 60 ? `${seconds} s` : `${Math.floor(seconds / 60)} min ${seconds % 60} s`;
}

export function formatTime(timestamp: number): string {
  return new Date(timestamp).toLocaleTimeString("en", { hourCycle: "h23" });
}
