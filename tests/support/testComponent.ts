// The component for convex-test, whose own clock never steps back and gains 1 ms per call on a frozen one.
import component from "../../src/test.ts";

const mapValues = (object, transform) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, transform(value)]));

/** Returns the component's modules, with functions that read the `Date` that is global at this call. */
export function createComponentModules() {
  const TestDate = Date;
  const withTestDate = (convexFunction) =>
    Object.assign(() => {}, convexFunction, {
      _handler(ctx, args) {
        globalThis.Date = TestDate;
        return convexFunction._handler(ctx, args);
      },
    });
  return mapValues(
    component.modules,
    (importModule) => async () =>
      mapValues(await importModule(), (value) => (value.exportArgs instanceof Function ? withTestDate(value) : value)),
  );
}

/** An entry for the `components` of `defineTestApp`. */
export const testComponent = {
  register: (t, name) => t.registerComponent(name, component.schema, createComponentModules()),
};
