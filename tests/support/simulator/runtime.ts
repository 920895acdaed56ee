// Executes one attempt of a Convex function by implementing the system calls of the `convex` library.
// Validators, actions, filters and child components are not modelled.
import { AsyncLocalStorage } from "node:async_hooks";
import { convexToJson, jsonToConvex, type Value } from "convex/values";
import { getTableName, type Bound, type Doc, type Store } from "./store.ts";
import { Transaction } from "./transaction.ts";

export type Modules = Record<string, any>;
export type Job = { at: number; path: string; args: unknown; isHandle?: boolean };
export type Environment = { modules: Modules; getStaleSnapshot(): Store; now: number; random: () => number };

/** Convex's limits for one transaction. Each write also takes an index range. */
const LIMITS = { bytesRead: 16 << 20, bytesWritten: 16 << 20, docsRead: 32_000, docsWritten: 4096, ranges: 4096 };

/** The handle of `"billing:notify"` is `"function://billing:notify"`. */
const HANDLE_PREFIX = "function://";

const decodeValue = (json: any): Value | undefined => (json?.$undefined === null ? undefined : jsonToConvex(json));
const getFunctionPath = ({ name, functionHandle, reference }: any): string =>
  name ??
  functionHandle?.slice(HANDLE_PREFIX.length) ??
  reference.replace("_reference/function/", "").replace(/\/(?=[^/:]+$)/, ":");

export function findFunction(modules: Modules, path: string): any {
  const [module = "", name = "default"] = path.split(":");
  return modules[module.replace(/\.js$/, "")]?.[name];
}

/** The function call, top-level or nested, that makes a system call. `queue` runs its asynchronous ones in order. */
const callFrames = new AsyncLocalStorage<{ tx: Transaction; queue: Promise<unknown> }>();

export class Execution {
  readonly scheduledJobs: Job[] = [];
  private readonly tx: Transaction;
  private readonly environment: Environment;
  private readonly streams: Iterator<Doc>[] = [];

  constructor(tx: Transaction, environment: Environment) {
    this.tx = tx;
    this.environment = environment;
  }

  async run(path: string, args: unknown): Promise<any> {
    const originals = { now: Date.now, random: Math.random };
    Object.assign(globalThis, {
      Convex: {
        syscall: (op: string, json: string) => JSON.stringify(this.syscall(op, JSON.parse(json)) ?? null),
        asyncSyscall: async (op: string, json: string) => {
          const frame = callFrames.getStore()!;
          const result = frame.queue.then(() => this.syscall(op, JSON.parse(json)));
          frame.queue = result.catch(() => {});
          return JSON.stringify((await result) ?? null);
        },
      },
    });
    Date.now = () => this.environment.now;
    Math.random = this.environment.random;
    try {
      const value = jsonToConvex(await this.invoke(this.tx, path, convexToJson(args as Value)));
      for (const [name, limit] of Object.entries(LIMITS)) {
        if (this.tx.usage[name as keyof typeof LIMITS] > limit)
          throw new Error(`${path} exceeded the transaction limit ${name} (${limit})`);
      }
      return value;
    } finally {
      Date.now = originals.now;
      Math.random = originals.random;
    }
  }

  private async invoke(tx: Transaction, path: string, json: unknown): Promise<any> {
    const fn = findFunction(this.environment.modules, path);
    if (!fn) throw new Error(`function ${path} does not exist`);
    tx.usage.calls++;
    try {
      const frame = { tx, queue: Promise.resolve() };
      return JSON.parse(await callFrames.run(frame, fn.invokeMutation ?? fn.invokeQuery, JSON.stringify([json])));
    } catch (error: any) {
      if (typeof error.data === "string") error.data = JSON.parse(error.data);
      throw error;
    }
  }

  /** A nested call that throws is rolled back alone. */
  private async runNestedCall(tx: Transaction, call: any): Promise<unknown> {
    const { scheduledJobs } = this;
    const savepoint = { writes: new Map(tx.writes), jobCount: scheduledJobs.length };
    // A stale snapshot has only committed documents, and adds nothing to the caller's read set.
    const nestedTx =
      call.udfType === "snapshotQuery" ? new Transaction(this.environment.getStaleSnapshot(), tx.usage) : tx;
    try {
      return await this.invoke(nestedTx, getFunctionPath(call), call.args);
    } catch (error) {
      tx.writes = savepoint.writes;
      scheduledJobs.length = savepoint.jobCount;
      throw error;
    }
  }

  private *streamQuery(tx: Transaction, { source, operators }: any): Generator<Doc> {
    const index = tx.store.indexes.get(source.indexName ?? `${source.tableName}.by_creation_time`)!;
    const range: any[] = source.range ?? [];
    const prefix = range.filter(({ type }) => type === "Eq").map(({ value }) => decodeValue(value));
    const getBound = (side: string): Bound => {
      const constraint = range.find(({ type }) => type.startsWith(side));
      return constraint
        ? { key: [...prefix, decodeValue(constraint.value)], inclusive: constraint.type.endsWith("e") }
        : { key: prefix, inclusive: true };
    };
    if (operators.some(({ filter }: any) => filter)) throw new Error("not modelled: filters");
    let remainingCount = Math.min(...operators.map(({ limit }: any) => limit));
    for (const doc of tx.scan({ index, lower: getBound("Gt"), upper: getBound("Lt") }, source.order === "desc")) {
      yield doc;
      if (--remainingCount === 0) return;
    }
  }

  private syscall(op: string, args: any): unknown {
    const { tx } = callFrames.getStore()!;
    const getExistingDocument = (): Doc => {
      const doc = tx.find(args.id);
      if (!doc) throw new Error(`${op} on a missing document`);
      return doc;
    };
    switch (op) {
      case "1.0/queryStream":
        return { queryId: this.streams.push(this.streamQuery(tx, args.query)) - 1 };
      case "1.0/queryStreamNext": {
        const { value, done } = this.streams[args.queryId]!.next();
        return { value: done ? null : convexToJson(value), done };
      }
      case "1.0/queryCleanup":
        return null;
      case "1.0/db/normalizeId":
        return { id: getTableName(args.idString) === args.table ? args.idString : null };
      case "1.0/get":
        return convexToJson(tx.get(args.id));
      case "1.0/insert": {
        const serial = tx.store.nextId++;
        const _id = `${String(serial).padStart(31 - args.table.length, "0")};${args.table}`;
        tx.put(_id, {
          ...(jsonToConvex(args.value) as object),
          _id,
          _creationTime: Date.now() + (serial % 1000) / 1000,
        });
        return { _id };
      }
      case "1.0/shallowMerge": {
        const patch = Object.entries(args.value).map(([field, value]) => [field, decodeValue(value)]);
        return tx.put(args.id, { ...getExistingDocument(), ...Object.fromEntries(patch) });
      }
      case "1.0/replace": {
        const { _id, _creationTime } = getExistingDocument();
        return tx.put(_id, { ...(jsonToConvex(args.value) as object), _id, _creationTime });
      }
      case "1.0/remove":
        return tx.put(getExistingDocument()._id, null);
      case "1.0/schedule": {
        const job = { at: args.ts * 1000, path: getFunctionPath(args), args: jsonToConvex(args.args) };
        this.scheduledJobs.push({ ...job, isHandle: "functionHandle" in args });
        return `${tx.store.nextId++};_scheduled_functions`;
      }
      case "1.0/createFunctionHandle":
        return HANDLE_PREFIX + getFunctionPath(args);
      case "1.0/runUdf":
        return this.runNestedCall(tx, args);
      default:
        throw new Error(`not modelled: ${op}`);
    }
  }
}
