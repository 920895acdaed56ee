import { ConvexError, type Value } from "convex/values";
import { ATTEMPT_FAILED, isFailedAttempt } from "../protocol/convexErrors.ts";
import type { Refused } from "./types.ts";

type FailureValue = false | null | undefined;

/** Safe to return to a browser: `error` is the data of a `ConvexError`, or else a fixed string. */
export type AttemptOutcome<Success> =
  | { status: "ok"; value: Exclude<Success, FailureValue> }
  | { status: "failed"; error: Value }
  | { status: "limited"; result: Refused };

/** Makes work that can only fail a compile error whose text says what to return. */
export type RequireSuccessValue<Returned> = [Returned] extends [never]
  ? unknown
  : [Exclude<Returned, FailureValue | void>] extends [never]
    ? "attempt's work must return a value on success, such as true: false, null and no value mean failure"
    : unknown;

export async function runAttempt<Success>(work: () => Success | Promise<Success>): Promise<AttemptOutcome<Success>> {
  try {
    const value = await work();
    if (!isFailedAttempt(value)) return { status: "ok", value: value as Exclude<Success, FailureValue> };
  } catch (error) {
    if (error instanceof ConvexError) return { status: "failed", error: error.data as Value };
    // The caller does not receive this error, so only the log shows a bug in `work`.
    console.error(error);
  }
  return { status: "failed", error: ATTEMPT_FAILED };
}
