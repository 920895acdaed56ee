import { expect, test } from "vitest";
import { parseTimeZone } from "../../src/core/timeZone.ts";

test.for(["CST", "cst", " EST ", "IST", "BST", "PST", "MST", "AST", "JST"])(
  "parseTimeZone rejects the abbreviation %j and suggests an IANA name",
  (timeZone) => {
    expect(() => parseTimeZone("timeZone", timeZone)).toThrow(/^timeZone .* is ambiguous.*America\/Chicago/);
  },
);

test.for(["Mars/Olympus", "CEST", "New York", "", 5, null])("parseTimeZone rejects %j as not a zone", (timeZone) => {
  expect(() => parseTimeZone("timeZone", timeZone)).toThrow(/^timeZone must be an IANA time zone.*received/);
});

test("parseTimeZone accepts UTC, GMT, CET and every zone that Intl lists, in any case", () => {
  const timeZones = ["UTC", "GMT", "CET", ...Intl.supportedValuesOf("timeZone")];
  expect(timeZones.map((timeZone) => parseTimeZone("timeZone", ` ${timeZone.toUpperCase()}`))).toEqual(
    timeZones.map((timeZone) => timeZone.toLowerCase()),
  );
});
