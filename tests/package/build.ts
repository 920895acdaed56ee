import { build } from "tsdown";

export async function setup() {
  await build();
}
