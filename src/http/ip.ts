// Keys for client addresses.
import { createConfigError, RateLimiterError } from "../core/errors.ts";
import { maskGroups, parseAddress } from "../core/ip.ts";
import { validateInteger } from "../core/validation.ts";

export type IpKeyOptions = {
  /** The prefix length that identifies one IPv6 client. The default is 56, a common residential allocation. */
  ipv6Subnet?: number;
  /** The key for an `address` that is missing or is not an IP address. All such requests share it. */
  fallback?: string;
};

/**
 * Returns the same key for every notation of a client's address.
 *
 * @param address One IPv4 or IPv6 address, with or without a port.
 * @param options The IPv6 prefix length, and the key for an invalid `address`.
 * @returns An IPv4 address such as `"192.0.2.1"`, or an IPv6 network such as `"2001:db8::/56"`.
 * @throws Without `options.fallback`: `RATE_KEY_MISSING` if `address` is missing, and `RATE_INVALID_CONFIG` if it is
 * not an address.
 */
export function ipKey(address: string | null | undefined, options?: IpKeyOptions): string {
  const prefixLength = validateIpv6Subnet(options?.ipv6Subnet);
  const parsedAddress = typeof address === "string" ? parseAddress(address) : undefined;
  if (typeof parsedAddress === "string") return parsedAddress;
  if (parsedAddress) return `${formatIpv6(maskGroups(parsedAddress, prefixLength))}/${prefixLength}`;
  if (options?.fallback !== undefined) return options.fallback;
  if (address === undefined || address === null || address === "") {
    throw new RateLimiterError("RATE_KEY_MISSING", "address is missing; it must be the client's IP address", {
      field: "address",
    });
  }
  throw createConfigError("address", 'must be one IPv4 or IPv6 address, such as "192.0.2.1" or "2001:db8::1"');
}

export function validateIpv6Subnet(prefixLength: unknown = 56): number {
  return validateInteger("ipv6Subnet", prefixLength, 1, 128);
}

/** Returns the RFC 5952 notation, in which "::" replaces the first longest run of two or more zero groups. */
function formatIpv6(groups: readonly number[]): string {
  let longestStart = 0;
  let longestLength = 0;
  for (let index = 0, length = 0; index < groups.length; index++) {
    length = groups[index] === 0 ? length + 1 : 0;
    if (length > longestLength) [longestStart, longestLength] = [index + 1 - length, length];
  }
  const hexGroups = groups.map((group) => group.toString(16));
  if (longestLength < 2) return hexGroups.join(":");
  return `${hexGroups.slice(0, longestStart).join(":")}::${hexGroups.slice(longestStart + longestLength).join(":")}`;
}

/**
 * Returns the address from which the outermost of `trustedProxies` received the request, if a proxy reported one.
 * Each proxy appends its peer to `X-Forwarded-For`, so the entries further left come from the client.
 */
export function getForwardedAddress(request: Request, trustedProxies: number): string | undefined {
  const forwardedFor = trustedProxies > 0 && request.headers.get("X-Forwarded-For");
  return forwardedFor ? forwardedFor.split(",").slice(-trustedProxies)[0] : undefined;
}
