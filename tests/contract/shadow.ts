import { expect, test } from "vitest";
import { runSequentially } from "../support/collections.ts";

const request = { name: "api", key: "key", limit: 10, window: "1h" };

export function defineShadowTests(openHost) {
  /** `checkRepeatedly` formats each result as its `remaining` or `refused`, followed by `!` for `wouldRefuse`. */
  async function openShadowHost() {
    const { check } = await openHost();
    const formatResult = ({ allowed, remaining, wouldRefuse }) =>
      `${allowed ? remaining : "refused"}${wouldRefuse ? "!" : ""}`;
    const checkRepeatedly = async (count, options) =>
      (await runSequentially(count, () => check({ ...request, ...options }))).map(formatResult).join(" ");
    return { checkRepeatedly };
  }

  test("a shadow limit allows every request, and keeps its usage when it is enforced", async () => {
    const { checkRepeatedly } = await openShadowHost();
    expect(await checkRepeatedly(4, { limit: 2, shadow: true })).toBe("1 0 0! 0!");
    expect(await checkRepeatedly(2, { limit: 3 })).toBe("0 refused");
  });

  test.for([
    ["the base limit", []],
    ["an enforced rule with the same conditions", [{ limit: 4 }]],
  ])("a shadow rule only adds wouldRefuse to the result of %s", async ([, enforcedRules]) => {
    const { checkRepeatedly } = await openShadowHost();
    const rules = [{ shadow: true, priority: 9, limit: 2 }, ...enforcedRules];
    expect(await checkRepeatedly(5, { limit: 4, rules })).toBe("3 2 1! 0! refused");
  });

  test("a shadow rule does not count a request that the enforced limit refuses", async () => {
    const { checkRepeatedly } = await openShadowHost();
    const rules = [{ shadow: true, limit: 2 }];
    expect(await checkRepeatedly(3, { limit: 1, rules })).toBe("0 refused refused");
    expect(await checkRepeatedly(2, { limit: 5, rules })).toBe("3 2!");
  });

  test("a shadow rule with the id of an enforced rule has its own counter", async () => {
    const { checkRepeatedly } = await openShadowHost();
    const rules = [
      { id: "export", limit: 1, conditions: [{ field: "path", operator: "eq", value: "/export" }] },
      { id: "export", limit: 1, shadow: true },
    ];
    expect(await checkRepeatedly(2, { rules, context: { path: "/search" } })).toBe("9 8!");
    expect(await checkRepeatedly(2, { rules, context: { path: "/export" } })).toBe("0! refused");
  });

  test("a shadow block rule reports wouldRefuse", async () => {
    const { checkRepeatedly } = await openShadowHost();
    expect(await checkRepeatedly(1, { rules: [{ shadow: true, block: true }] })).toBe("9!");
  });

  test.for([
    [1, "10 10!"],
    [-1, "10 10"],
  ])("beside a bypass rule, a shadow rule of priority %d gives %s", async ([priority, expected]) => {
    const { checkRepeatedly } = await openShadowHost();
    const rules = [{ bypass: true }, { id: "trial", shadow: true, limit: 1, priority }];
    expect(await checkRepeatedly(2, { rules })).toBe(expected);
  });
}
