/** `Map.prototype.getOrInsertComputed`, which the Convex runtime may lack. */
export function getOrCreate<K, V>(map: Map<K, V>, key: K, create: () => V): V {
  return map.get(key) ?? map.set(key, create()).get(key)!;
}
