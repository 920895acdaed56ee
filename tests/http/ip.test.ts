import { isIP } from "node:net";
import * as fc from "fast-check";
import { describe, expect, test } from "vitest";
import { getForwardedAddress, ipKey } from "../../src/http/ip.ts";
import { matchErrorCode } from "../support/matchers.ts";

const PROPERTY_OPTIONS = { seed: 9, numRuns: 1000 };

const fragments = fc.constantFrom(..."::,:,:,.,1,0,255,ffff,db8,1.2.3.4,::ffff:,[,],%, ,x,\ud800".split(","), ",");
const addressLikeStrings = fc.oneof(fc.string({ unit: fragments }), fc.string(), fc.ipV4Extended());

describe("ipKey", () => {
  test.for([
    ["192.0.2.1", "::ffff:192.0.2.1", "::FFFF:c000:201", "[::ffff:192.0.2.1]:80", "64:ff9b::192.0.2.1", " 192.0.2.1\n"],
    ["1.2.3.4", "::ffff:102:304", "0:0:0:0:0:ffff:1.2.3.4"],
    ["203.0.113.7", "203.0.113.7:5001", "203.0.113.7:5002"],
    ["2001:db8::/56", "2001:DB8:0:0::2", "[2001:db8:0:ff::1]:443", "2001:0db8:0000:0000:0000:0000:0000:0001"],
    ["2001:db8:0:100::/56", "2001:db8:0:100::1"],
    ["fe80::/56", "fe80::1%eth0.100", "[fe80::1%25en0]:80"],
    ["::/56", "::1"],
  ])("returns %s for each notation", ([key, ...notations]) => {
    expect(notations.map((notation) => ipKey(notation))).toEqual(notations.map(() => key));
  });

  test("masks an IPv6 address to ipv6Subnet bits", () => {
    const keys = [48, 64, 128].map((ipv6Subnet) => ipKey("2001:db8:1:2:3::4", { ipv6Subnet }));
    expect(keys).toEqual(["2001:db8:1::/48", "2001:db8:1:2::/64", "2001:db8:1:2:3::4/128"]);
    expect(() => ipKey("192.0.2.1", { ipv6Subnet: 0 })).toThrow(matchErrorCode("RATE_INVALID_CONFIG", /^ipv6Subnet/));
  });

  test("formats every notation of an IPv6 address as the URL parser does", async () => {
    const groups = fc.array(fc.constantFrom("0", "0", "1", "0db8"), { minLength: 8, maxLength: 8 });
    const addresses = fc.oneof(
      fc.ipV6(),
      groups.map((items) => items.join(":")),
    );
    await fc.assert(
      fc.property(addresses, fc.nat(65_535), (address, port) => {
        // The deprecated "IPv4-compatible" notation is read as IPv4.
        fc.pre(!/^::[\d.]+$/.test(address));
        const expectedKey = `${new URL(`http://[${address}]`).hostname.slice(1, -1)}/128`;
        for (const notation of [address, address.toUpperCase(), `[${address}]:${port}`, `${address}%1`]) {
          expect(ipKey(notation, { ipv6Subnet: 128 })).toBe(expectedKey);
        }
      }),
      PROPERTY_OPTIONS,
    );
  });

  test.for([undefined, null, ""])("throws RATE_KEY_MISSING for %j, or returns the fallback", (address) => {
    expect(() => ipKey(address)).toThrow(matchErrorCode("RATE_KEY_MISSING"));
    expect(ipKey(address, { fallback: "none" })).toBe("none");
  });

  test.for(["1", "010.0.0.1", "0x7f.0.0.1", "1.2.3", "256.0.0.1", "unknown", "1.2.3.4, 5.6.7.8", "1::2::3", "[::1", 5])(
    "rejects %j, or returns the fallback",
    (address) => {
      expect(() => ipKey(address)).toThrow(matchErrorCode("RATE_INVALID_CONFIG", /^address must be one .*::1"$/));
      expect(ipKey(address, { fallback: "none" })).toBe("none");
    },
  );

  test("returns an address or the fallback for any string", async () => {
    const isValidKey = (key) => key === "none" || isIP(key.replace("/56", "")) > 0;
    await fc.assert(
      fc.property(addressLikeStrings, (text) => isValidKey(ipKey(text, { fallback: "none" }))),
      PROPERTY_OPTIONS,
    );
  });
});

describe("getForwardedAddress", () => {
  const createRequest = (forwardedFor) =>
    new Request("http://localhost/", { headers: { "X-Forwarded-For": forwardedFor } });

  test("ignores the entries that the client wrote, and the whole header with no trusted proxy", async () => {
    const clientEntries = addressLikeStrings.map((text) => text.replace(/[^ -~]/g, ""));
    await fc.assert(
      fc.property(clientEntries, fc.ipV4(), fc.array(fc.ipV4(), { maxLength: 3 }), (clientEntry, client, proxies) => {
        const request = createRequest([clientEntry, client, ...proxies].join(", "));
        expect(ipKey(getForwardedAddress(request, proxies.length + 1))).toBe(client);
        expect(getForwardedAddress(request, 0)).toBeUndefined();
      }),
      PROPERTY_OPTIONS,
    );
  });

  test("returns the leftmost entry of a request that passed fewer proxies than are trusted", () => {
    expect(getForwardedAddress(createRequest("203.0.113.7"), 2)).toBe("203.0.113.7");
    expect(getForwardedAddress(new Request("http://localhost/"), 2)).toBeUndefined();
  });
});
