export { nextChangeAt, quotaAt, type Quota, type Snapshot } from "./core/snapshot.ts";
