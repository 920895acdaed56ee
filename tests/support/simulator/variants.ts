/** Each algorithm and refill mode, as limit options. */
export const LIMIT_VARIANTS = [
  { algorithm: "fixed-window" },
  { algorithm: "sliding-window" },
  { algorithm: "token-bucket" },
  { algorithm: "token-bucket", refill: "interval" },
] as const;
