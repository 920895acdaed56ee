import { expect, test } from "vitest";
import { parseLimit } from "../../src/core/limit.ts";
import { matchErrorCode } from "../support/matchers.ts";

const bucket = { algorithm: "token-bucket" };

test.for([
  [{ limit: 0 }, /^limit must be an integer from 1 to 1000000000000; received 0$/],
  [{ limit: 1e12 + 1 }, /^limit /],
  [{ limit: "250" }, /^limit .*; received the string "250"$/],
  [{ limit: undefined }, /^limit .*; received undefined$/],
  [{ window: 0 }, /^window must be integer milliseconds/],
  [{ window: "401d" }, /^window .* 400 days/],
  [{ window: "60" }, /^window "60" is ambiguous/],
  [{ window: { every: "quarter" } }, /^window.every must be one of .*"year"; received the string "quarter"$/],
  [{ window: { every: "day", timezone: "UTC" } }, /^window has no field "timezone"/],
  [{ window: { every: "day", timeZone: "Mars/Olympus" } }, /^window.timeZone /],
  [{ window: { every: "month", anchor: NaN } }, /^window.anchor /],
  [{ window: { every: "month", anchor: 28 } }, /^window.anchor must be a timestamp in milliseconds,.*received 28$/],
  [{ window: { every: "month", anchor: 1_796_256_000 } }, /^window.anchor .* not seconds/],
  [{ window: { every: "month", anchor: 1_796_256_000e6 } }, /^window.anchor /],
  [{ window: { every: "month", anchor: "2027-01-28" } }, /^window.anchor .*received the string/],
  [{ algorithm: "fixed window" }, /^algorithm must be one of "fixed-window", .*received the string "fixed window"$/],
  [{ name: "" }, /^name /],
  [{ shadow: "false" }, /^shadow .*received the string "false"$/],
  [{ shards: 0 }, /^shards must be "auto" or an integer from 1 to 256; received 0$/],
  [{ shards: 257 }, /^shards /],
  [{ capacity: 5 }, /^capacity requires algorithm "token-bucket"/],
  [{ maxWait: "1s", algorithm: "sliding-window" }, /^maxWait requires .*received "sliding-window"$/],
  [{ refill: "interval" }, /^refill requires/],
  [{ ...bucket, capacity: 0 }, /^capacity /],
  [{ ...bucket, window: { every: "month" } }, /^window can follow the calendar only with algorithm "fixed-window"/],
  [{ ...bucket, maxWait: "1s", lockout: "1m" }, /^lockout cannot be combined with maxWait/],
  [{ lockout: "1m", shards: 4 }, /^lockout cannot be combined with shards/],
  [{ lockout: [] }, /^lockout must be an array of 1 to 32 items/],
  [{ lockout: ["1m", "soon"] }, /^lockout\[1\] /],
])("parseLimit rejects %j with %s", ([options, messagePattern]) => {
  expect(() => parseLimit({ limit: 1, window: "1m", ...options })).toThrow(
    matchErrorCode("RATE_INVALID_CONFIG", messagePattern),
  );
});
