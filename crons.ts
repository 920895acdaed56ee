import { cronJobs } from "convex/server";
import { internal } from "./_generated/api.ts";

const crons = cronJobs();
crons.cron("purge expired documents", "17 3 * * *", internal.purge.run, {});

export default crons;
