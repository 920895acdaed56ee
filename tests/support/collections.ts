export const createArray = (length, createItem) => Array.from({ length }, (_, index) => createItem(index));

/** Calls `operation(index)` `count` times, awaiting each call, and returns the results. */
export async function runSequentially(count, operation) {
  const results = [];
  for (let index = 0; index < count; index++) results.push(await operation(index));
  return results;
}

export const countAllowed = (results) => results.filter(({ allowed }) => allowed).length;

export const sum = (values) => values.reduce((total, value) => total + value, 0);
