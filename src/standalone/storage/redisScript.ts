// The Lua script of `RedisStorage`, and the format of its values. The script contains no rate limiting logic.
import { fromDeltas, toDeltas } from "../../core/algorithms/cumulativeLog.ts";
import { createCorruptStateError, mapLogs, type StoredState } from "./adapterStore.ts";

/**
 * Compares and sets a batch of keys. A value is a version, a space and JSON. Every write has a new version.
 *
 * ARGV is the command's sequence number and the timeout, then an action, the expected version and the new value for
 * each key after the first. The action is a TTL in ms (a write), "release" (a write that keeps the TTL), "verify",
 * "lease" or "delete". The reply for a key is 1 (done), 0 (leased to another client) or, on a conflict, "=" and its value.
 *
 * A "lease", or a write that conflicts, leases the key: it sets a version, `@<expiry>:<sequence>`, that no other client can read before
 * the expiry. So the retry succeeds, and a client with a short round trip cannot starve one with a long round trip.
 *
 * KEYS[1] stores the client's last sequence number. It rejects a command that a Redis client resends after a
 * reconnect, whose conflict would otherwise make the caller apply its changes twice.
 */
export const SCRIPT = `
local values, sequence, timeout = redis.call('MGET', unpack(KEYS)), ARGV[1], tonumber(ARGV[2])
if values[1] and tonumber(values[1]) >= tonumber(sequence) then
  return redis.error_reply('DUPLICATE the command was resent, and was not executed again')
end
local replies, hasWritten, now = {}, false, nil
for index = 2, #KEYS do
  local key, value, action, version = KEYS[index], values[index], ARGV[3 * index - 3], ARGV[3 * index - 2]
  local reply = 1
  if action == 'delete' then
    hasWritten = redis.call('DEL', key)
  elseif (value and string.match(value, '^[^ ]+')) ~= (version ~= '' and version) then
    if not now then
      local time = redis.call('TIME')
      now = time[1] * 1000 + math.floor(time[2] / 1000)
    end
    local jsonStart = value and string.find(value, ' ', 1, true)
    if jsonStart and tonumber(string.match(value, '^@(%d+)') or 0) > now then
      reply = 0
    else
      if jsonStart and action ~= 'verify' then
        value = string.format('@%.0f:%s%s', now + timeout / 4, sequence, string.sub(value, jsonStart))
        redis.call('SET', key, value, 'KEEPTTL')
      end
      reply = '=' .. (value or '')
    end
  elseif action == 'release' then
    redis.call('SET', key, ARGV[3 * index - 1], 'KEEPTTL')
  elseif action ~= 'verify' then
    hasWritten = redis.call('SET', key, ARGV[3 * index - 1], 'PX', action)
  end
  replies[index - 1] = reply
end
if hasWritten then redis.call('SET', KEYS[1], sequence, 'PX', 2 * timeout) end
return replies
`;

/** The fields of a state that Redis stores. The others are derived from the key and the limit. */
export type RedisState = Pick<StoredState, "algorithm" | "state" | "generation">;

/** An absent key has an empty `version` and a null `state`. */
export type VersionedState = { version: string; state: RedisState | null };

export const ABSENT: VersionedState = { version: "", state: null };

/** Delta-encodes the logs, which makes them about a quarter as long. */
export function encodeValue(version: string, { algorithm, state, generation }: RedisState): string {
  return `${version} ${JSON.stringify([algorithm, mapLogs(state, toDeltas), generation])}`;
}

/** Does not validate the counter, which `AdapterStore` does for every store. */
export function decodeValue(value: string): VersionedState {
  if (value === "") return ABSENT;
  const versionEnd = value.indexOf(" ");
  try {
    const [algorithm, counter, generation] = JSON.parse(value.slice(versionEnd + 1));
    const state = { algorithm, state: mapLogs(counter, fromDeltas), generation: generation ?? undefined };
    if (versionEnd > 0) return { version: value.slice(0, versionEnd), state };
  } catch {
    // The parser's error would quote the value.
  }
  throw createCorruptStateError();
}
