import { MemoryStorage } from "../../src/standalone/index.ts";
import { createAtomicAdapter, createJsonAdapter, MemoryStorageSubclass } from "../support/adapters.ts";
import { openComponent } from "../support/component.ts";
import { createDeployment } from "../support/deployment.ts";
import { createStorageHost, describeContract, mockDateNow } from "./suite.ts";

describeContract("MemoryStorage", (clock) => createStorageHost(new MemoryStorage(), clock));

describeContract("MemoryStorage subclass", (clock) => createStorageHost(new MemoryStorageSubclass({ clock }), clock));

describeContract("get/set adapter", (clock) => createStorageHost(createJsonAdapter(), clock));

describeContract("atomic adapter", (clock) => createStorageHost(createAtomicAdapter(), clock));

describeContract("ConvexStorage", (clock) => {
  mockDateNow(clock);
  return createStorageHost(createDeployment().connect(), clock);
});

describeContract("component", (clock) => {
  mockDateNow(clock);
  const component = openComponent();
  async function check(request) {
    const {
      resetAt,
      window: _window,
      name: _name,
      nextUnitAt: _nextUnitAt,
      ...result
    } = await component.check(request);
    return { ...result, resetIn: resetAt - clock.time };
  }
  return {
    check,
    async hold(request) {
      const { holdId, ...result } = await check({ ...request, hold: true });
      return { ...result, refund: () => component.settle({ holdId }, 0) };
    },
    reset: component.reset,
  };
});
