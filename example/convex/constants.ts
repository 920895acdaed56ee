// Values that both the backend and the page use.

export const BURST_SIZE = 8;
export const TIMELINE_MS = 20_000;
export const MAX_PROMPT_LENGTH = 20_000;
export const MAX_OUTPUT_TOKENS = 300;
export const TOP_UP_CREDITS = 500;
