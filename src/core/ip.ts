// Parses IP addresses and CIDR ranges. It has no dependency, because Convex evaluates it on every call.

/** An IPv4 address in dotted decimal, or the eight 16-bit groups of an IPv6 address. */
export type Address = string | number[];

const MAX_ADDRESS_LENGTH = 128;
// No leading zeros: parsers disagree on whether "010" is octal.
const IPV4 = /^(?:(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){3}(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)$/;
const IPV6_GROUPS = /^(?:[\da-f]{1,4}(?::[\da-f]{1,4})*)?(?:::(?:[\da-f]{1,4}(?::[\da-f]{1,4})*)?)?$/i;
const HOST_AND_PORT = /^(?:\[(.*)\]|([^:]*))(?::\d{1,5})?$/;
const ZONE = /%[\w.~-]+$/;
/** The prefix with which a dual-stack socket reports an IPv4 client. */
const MAPPED_PREFIX = "::ffff:";
/** The first 96 bits of the IPv4-mapped range and of the NAT64 range. */
const EMBEDDED_IPV4_PREFIXES = [
  [0, 0, 0, 0, 0, 0xffff],
  [0x64, 0xff9b, 0, 0, 0, 0],
];

/**
 * Parses any notation of one address, ignoring whitespace, brackets, a port and a zone. An IPv6 address that embeds an
 * IPv4 client is returned as IPv4. Returns `undefined` if `text` is not an address.
 */
export function parseAddress(text: string): Address | undefined {
  if (text.length > MAX_ADDRESS_LENGTH) return undefined;
  const unprefixed = text.startsWith(MAPPED_PREFIX) ? text.slice(MAPPED_PREFIX.length) : text;
  if (IPV4.test(unprefixed)) return unprefixed;

  let groups = parseGroups(text);
  if (!groups) {
    const trimmed = text.trim();
    const [, bracketedHost, plainHost] = HOST_AND_PORT.exec(trimmed) ?? [];
    const host = bracketedHost ?? plainHost ?? trimmed;
    if (IPV4.test(host)) return host;
    groups = parseGroups(replaceIpv4Suffix(host.replace(ZONE, "")));
  }
  return groups && (getEmbeddedIpv4(groups) ?? groups);
}

function getEmbeddedIpv4(groups: readonly number[]): string | undefined {
  if (!EMBEDDED_IPV4_PREFIXES.some((prefix) => prefix.every((group, index) => group === groups[index])))
    return undefined;
  return `${groups[6]! >> 8}.${groups[6]! & 0xff}.${groups[7]! >> 8}.${groups[7]! & 0xff}`;
}

/** Rewrites a dotted-decimal suffix of an IPv6 address as two groups. */
function replaceIpv4Suffix(host: string): string {
  const suffix = host.slice(host.lastIndexOf(":") + 1);
  if (!IPV4.test(suffix)) return host;
  const value = toIpv4Number(suffix);
  // The deprecated notation "::192.0.2.1" also denotes an IPv4 client.
  const prefix = host === `::${suffix}` ? MAPPED_PREFIX : host.slice(0, -suffix.length);
  return `${prefix}${(value >>> 16).toString(16)}:${(value & 0xffff).toString(16)}`;
}

/** Parses an IPv6 address that consists of hexadecimal groups and at most one `::`. */
function parseGroups(text: string): number[] | undefined {
  if (text === "" || !IPV6_GROUPS.test(text)) return undefined;
  const groups: number[] = [];
  let gapIndex = -1;
  let group = -1;
  for (let index = 0; index <= text.length; index++) {
    if (index < text.length && text[index] !== ":") {
      const code = text.charCodeAt(index);
      group = Math.max(group, 0) * 16 + (code & 0xf) + (code > 0x39 ? 9 : 0);
    } else if (group < 0) gapIndex = groups.length;
    else {
      groups.push(group);
      group = -1;
    }
  }
  if (gapIndex < 0 ? groups.length !== 8 : groups.length > 7) return undefined;
  const result = [0, 0, 0, 0, 0, 0, 0, 0];
  for (let index = 0; index < groups.length; index++) {
    result[index < gapIndex ? index : index + 8 - groups.length] = groups[index]!;
  }
  return result;
}

function toIpv4Number(address: string): number {
  let value = 0;
  let octet = 0;
  for (let index = 0; index < address.length; index++) {
    if (address[index] === ".") {
      value = (value + octet) * 256;
      octet = 0;
    } else octet = octet * 10 + address.charCodeAt(index) - 48;
  }
  return value + octet;
}

/** Returns the groups of an IPv6 address with every bit after the first `prefixLength` cleared. */
export function maskGroups(groups: readonly number[], prefixLength: number): number[] {
  return groups.map((group, index) => group & ~(0xffff >> Math.min(16, Math.max(0, prefixLength - 16 * index))));
}

/** The addresses that share the first `prefixLength` bits of `address`, which is a number for IPv4. */
export type AddressRange = { address: number | number[]; prefixLength: number };

const PREFIX_LENGTH = /^\d{1,3}\s*$/;

/** Parses a CIDR range, or one address as the range of itself. Returns `undefined` if `text` is neither. */
export function parseAddressRange(text: string): AddressRange | undefined {
  const slashIndex = text.indexOf("/");
  const host = slashIndex < 0 ? text : text.slice(0, slashIndex);
  const parsed = parseAddress(host);
  if (parsed === undefined) return undefined;
  const address = typeof parsed === "string" ? toIpv4Number(parsed) : parsed;
  const bitCount = typeof parsed === "string" ? 32 : 128;
  if (slashIndex < 0) return { address, prefixLength: bitCount };

  const suffix = text.slice(slashIndex + 1);
  // In IPv6 notation, the prefix length of an IPv4 range includes the 96 bits before the address.
  const prefixLength = Number(suffix) - (host.includes(":") ? 128 - bitCount : 0);
  const isValid = PREFIX_LENGTH.test(suffix) && prefixLength >= 0 && prefixLength <= bitCount;
  return isValid ? { address, prefixLength } : undefined;
}

/** A set of IPv4 and IPv6 ranges. A lookup takes one hash probe for each distinct prefix length. */
export class AddressRangeSet {
  readonly #ipv4: PrefixGroup[] = [];
  readonly #ipv6: PrefixGroup[] = [];

  /** Ignores each of `texts` that is not an address or a range. */
  constructor(texts: readonly string[]) {
    for (const text of texts) {
      const range = parseAddressRange(text);
      if (!range) continue;
      const { address, prefixLength } = range;
      const groups = typeof address === "number" ? this.#ipv4 : this.#ipv6;
      let group = groups.find((candidate) => candidate.prefixLength === prefixLength);
      if (!group) groups.push((group = { prefixLength, prefixes: new Set() }));
      group.prefixes.add(getPrefix(address, prefixLength));
    }
  }

  isEmpty(): boolean {
    return this.#ipv4.length + this.#ipv6.length === 0;
  }

  /** Returns whether one of the ranges contains all of `range`. */
  contains(range: AddressRange): boolean {
    for (const { prefixLength, prefixes } of typeof range.address === "number" ? this.#ipv4 : this.#ipv6) {
      if (prefixLength <= range.prefixLength && prefixes.has(getPrefix(range.address, prefixLength))) return true;
    }
    return false;
  }
}

type PrefixGroup = { prefixLength: number; prefixes: Set<number | string> };

function getPrefix(address: AddressRange["address"], prefixLength: number): number | string {
  if (typeof address !== "number") return String.fromCharCode(...maskGroups(address, prefixLength));
  return prefixLength === 0 ? 0 : address >> (32 - prefixLength);
}
