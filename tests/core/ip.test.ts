import * as fc from "fast-check";
import { BlockList, isIPv6 } from "node:net";
import { expect, test } from "vitest";
import { AddressRangeSet, parseAddress, parseAddressRange } from "../../src/core/ip.ts";

const formatGroups = (groups) => groups.map((group) => group.toString(16)).join(":");
const normalizeHost = (address) => new URL(`http://[${address}]`).host;

test("parseAddress accepts the same IPv6 texts as node:net, with the value that URL gives", async () => {
  const texts = fc
    .array(fc.constantFrom("", "0", "1", "aB", "09f0", "FFFE", "12345", "g"), { minLength: 3, maxLength: 9 })
    .map((groups) => groups.join(":"));
  const property = fc.property(texts, (text) => {
    const groups = parseAddress(text);
    expect(groups && normalizeHost(formatGroups(groups))).toBe(isIPv6(text) ? normalizeHost(text) : undefined);
  });
  await fc.assert(property, { seed: 1, numRuns: 3000 });
});

test.for([
  [
    "ipv4",
    32,
    fc.array(fc.constantFrom(0, 1, 128, 255), { minLength: 4, maxLength: 4 }).map((parts) => parts.join(".")),
  ],
  ["ipv6", 128, fc.array(fc.constantFrom(0x8000, 0x8001), { minLength: 8, maxLength: 8 }).map(formatGroups)],
])("AddressRangeSet contains the same %s addresses as node:net's BlockList", async ([family, bitCount, addresses]) => {
  const ranges = fc.array(fc.tuple(addresses, fc.nat(bitCount)), { maxLength: 3 });
  const property = fc.property(ranges, addresses, (subnets, address) => {
    const blockList = new BlockList();
    for (const [network, prefixLength] of subnets) blockList.addSubnet(network, prefixLength, family);
    const rangeSet = new AddressRangeSet(subnets.map((subnet) => subnet.join("/")));
    expect(rangeSet.contains(parseAddressRange(address))).toBe(blockList.check(address, family));
  });
  await fc.assert(property, { seed: 1, numRuns: 500 });
});
