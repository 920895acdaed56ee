import { execa } from "execa";
import { chromium } from "playwright-core";
import { afterAll, describe, expect, onTestFinished, test } from "vitest";
import { startExample } from "../package/startExample.ts";

const { stdout: executablePath } = await execa("which", ["chromium"]);
const browser = await chromium.launch({ executablePath, args: ["--disable-quic"] });
afterAll(() => browser.close());

/** The default prompt and the mock model's reply. */
const CALL_COST = 204;

/** Opens the page at `url`, and fails the test if it logs an error. `beforeLoad` receives the empty page. */
async function openTab(url, { clockOffsetMs = 0, beforeLoad = async (_page) => {}, ...options } = {}) {
  const page = await browser.newPage(options);
  const [sentMessages, errors] = [[], []];
  page.on("pageerror", (error) => errors.push(error));
  page.on("console", (message) => message.type() === "error" && errors.push(message.text()));
  page.on("websocket", (socket) => {
    if (socket.url().endsWith("/sync")) socket.on("framesent", ({ payload }) => sentMessages.push(payload));
  });
  onTestFinished(async () => {
    await page.close();
    expect(errors).toEqual([]);
  });
  if (clockOffsetMs) await page.clock.setSystemTime(Date.now() + clockOffsetMs);
  await beforeLoad(page);
  await page.goto(url);
  await expect.poll(() => page.getByText("Ready").count()).toBe(5);

  function getCard(name) {
    const root = page.getByRole("article", { name, exact: true });
    return {
      root,
      getButton: (label) => root.getByRole("button", { name: label }),
      getText: () => root.innerText(),
      getRemaining: async () => Number(await root.getByRole("meter").getAttribute("aria-valuenow")),
    };
  }
  return { page, sentMessages, errors, getCard };
}

/** Submits `prompt`, and waits until the card's text matches `expectedText`. */
async function submitPrompt(chat, prompt, expectedText) {
  await chat.root.getByLabel("Prompt").fill(prompt);
  await chat.getButton("Ask").click();
  await expect.poll(chat.getText).toMatch(expectedText);
}

/** Consumes the free plan's 500 tokens with a prompt of 480. */
function exhaustBudget(chat) {
  return submitPrompt(chat, "word".repeat(480), /\b0 of 500 tokens left[^]*Truncated[^]*Charged 500 tokens/);
}

/** Returns the number of timeline marks that lie inside the track and overlap no other mark. */
function countDistinctMarks(card) {
  return card.root.locator(".track").evaluate((track) => {
    const bounds = track.getBoundingClientRect();
    const marks = [...track.querySelectorAll("i")].map((mark) => mark.getBoundingClientRect());
    const isOverlapping = (a, b) => a !== b && Math.abs(a.x - b.x) < a.width && Math.abs(a.y - b.y) < a.height;
    return marks.filter(
      (mark) =>
        mark.left >= bounds.left && mark.right <= bounds.right && !marks.some((other) => isOverlapping(mark, other)),
    ).length;
  });
}

describe("algorithm cards", () => {
  test("a sixth request is refused in two tabs, and the quota resets without polling", async () => {
    const url = await startExample();
    const tabs = [await openTab(url), await openTab(url)];
    const cards = tabs.map((tab) => tab.getCard("Fixed window"));

    await cards[0].getButton("Send").click({ clickCount: 6 });
    await expect.poll(cards[1].getText).toMatch(/0 of 5 requests left\s+Wait \d+ s[^]*5 allowed\s+1 refused/);
    await expect.poll(() => countDistinctMarks(cards[0])).toBe(6);
    const countMessages = () =>
      tabs.map(({ sentMessages }) => sentMessages.filter((message) => message.includes("requests:")).length);
    const initialCounts = countMessages();

    for (const card of cards) await expect.poll(card.getRemaining).toBe(5);
    expect(countMessages()).toEqual(initialCounts);
  });

  test.for([30_000, 3_600_000, -3_600_000])(
    "a burst is drawn and the bucket refills when the browser's clock is off by %d ms",
    async (clockOffsetMs) => {
      const bucket = (await openTab(await startExample(), { clockOffsetMs })).getCard("Token bucket");

      await bucket.getButton("Burst").click();

      await expect.poll(bucket.getRemaining).toBeOneOf([1, 2, 3, 4]);
      expect(await bucket.getText()).toMatch(/5 allowed\s+3 refused/);
      expect(await countDistinctMarks(bucket)).toBe(8);
    },
  );

  test("Send to all three consumes one request of each algorithm", async () => {
    const { page, getCard } = await openTab(await startExample());

    await page.getByRole("button", { name: "Send to all three" }).click();

    for (const name of ["Fixed window", "Sliding window", "Token bucket"]) {
      await expect.poll(getCard(name).getText).toMatch(/1 allowed\s+0 refused/);
    }
  });
});

describe("login card", () => {
  test("three wrong passwords lock out the right one, until support unlocks the account", async () => {
    const { page, getCard } = await openTab(await startExample());
    const [login, support] = [getCard("Login"), getCard("Support")];
    const password = login.root.getByLabel("Password");

    await password.fill("wrong");
    for (let index = 0; index < 3; index++) await page.keyboard.press("Enter");
    await expect.poll(login.getText).toMatch(/0 of 3 attempts left\s+Locked for \d+ s[^]*Wrong password/);

    await password.fill("open sesame");
    await page.keyboard.press("Enter");
    await expect.poll(login.getText).toContain("Locked. The password was not checked.");

    await expect.poll(support.getText).toMatch(/demo · login\s+Locked after 3 wrong passwords/);
    await support.getButton("Unlock").click();
    await expect.poll(support.getText).toContain("No key is throttled");
    await expect.poll(login.getText).not.toContain("Locked");

    await password.press("Enter");
    await expect.poll(login.getText).toMatch(/3 of 3 attempts left[^]*Signed in/);
  });
});

describe("chat card", () => {
  test("repeated clicks on Ask make one call, which holds an estimate, settles and appears in the chart", async () => {
    const { getCard } = await openTab(await startExample(), { timezoneId: "Asia/Kathmandu" });
    const [chat, usage] = [getCard("Chat"), getCard("Usage")];
    // The page records each value, because polling could miss the hold.
    const remainingValues = await chat.root.getByRole("meter").evaluateHandle((meter) => {
      const values = [];
      const observer = new MutationObserver(() => values.push(Number(meter.ariaValueNow)));
      observer.observe(meter, { attributeFilter: ["aria-valuenow"] });
      return values;
    });

    await chat.getButton("Ask").dblclick();
    await chat.getButton("Ask").press("Enter");

    await expect.poll(chat.getText).toContain(`Charged ${CALL_COST} tokens`);
    await expect.poll(usage.getText).toContain(`${CALL_COST} tokens in the last 12 hours`);
    expect(await usage.root.getByRole("img").count()).toBe(12);
    expect(await usage.root.getByRole("img", { name: `:00: ${CALL_COST} tokens` }).count()).toBe(1);
    expect(await remainingValues.jsonValue()).toEqual([500 - 307, 500 - CALL_COST]);
  });

  test("Stop ends the reply, and charges less than a whole one", async () => {
    const chat = (await openTab(await startExample())).getCard("Chat");

    await chat.getButton("Ask").click();
    await chat.root.getByText("I am a mock").waitFor();
    await chat.getButton("Stop").click();

    await expect.poll(chat.getText).toContain("Stopped. Charged");
    const chargedTokens = Number(/Charged (\d+)/.exec(await chat.getText())[1]);
    expect(chargedTokens).toSatisfy((tokenCount) => tokenCount > 7 && tokenCount < CALL_COST);
    expect(await chat.getRemaining()).toBe(500 - chargedTokens);
  });

  test("a blank prompt shows the server's error and consumes nothing", async () => {
    const { getCard, errors } = await openTab(await startExample());
    const chat = getCard("Chat");

    await submitPrompt(chat, " ", /must not be blank/);

    expect(await chat.getRemaining()).toBe(500);
    // Convex's client logs each failed mutation.
    expect(errors.splice(0)).toEqual([expect.stringContaining("chat:ask")]);
  });

  test("a refusal states its cause and the prompt's cost", async () => {
    const chat = (await openTab(await startExample())).getCard("Chat");

    await submitPrompt(chat, "x".repeat(6000), /Refused: the prompt costs 1,500 tokens.* had 500 left\. Shorten it/);
    expect(await chat.getText()).toMatch(/500 of 500 tokens left\s+Cost exceeds the limit/);

    await exhaustBudget(chat);
    await submitPrompt(chat, "12345678", /Refused: the prompt costs 2 tokens.* had 0 left\. Wait for the reset/);
    expect(await chat.getText()).not.toContain("Charged");
  });

  test("a reply whose connection is lost is charged once, and appears after reconnecting", async () => {
    let isOnline = true;
    let shouldDisconnect = true;
    const beforeLoad = (page) =>
      page.routeWebSocket(/\/sync$/, (socket) => {
        if (!isOnline) return socket.close();
        const server = socket.connectToServer();
        // The server receives the request, and the browser does not receive the response.
        socket.onMessage((message) => {
          server.send(message);
          if (!shouldDisconnect || !message.includes("chat:ask")) return;
          [isOnline, shouldDisconnect] = [false, false];
          void socket.close();
        });
      });
    const url = await startExample();
    const chat = (await openTab(url, { beforeLoad })).getCard("Chat");
    const otherChat = (await openTab(url)).getCard("Chat");

    await chat.getButton("Ask").click();
    await expect.poll(chat.getText).toContain("Connection lost");
    await expect.poll(otherChat.getText).toContain("Charged");
    isOnline = true;

    await expect.poll(chat.getText).toContain(`Charged ${CALL_COST} tokens`);
    expect(await chat.getRemaining()).toBe(500 - CALL_COST);
  });
});

describe("billing and support cards", () => {
  test("an alert appears at 80% of the budget, and a larger plan keeps the usage and removes the alert", async () => {
    const url = await startExample();
    const [{ getCard }, otherTab] = [await openTab(url), await openTab(url)];
    const chat = getCard("Chat");

    await submitPrompt(chat, "word".repeat(203), /Charged 400 tokens/);
    await expect.poll(chat.getText).toContain("you have used 80% of your plan’s 500 tokens");

    await otherTab.page.getByRole("radio", { name: "Free" }).press("ArrowRight");
    await expect.poll(chat.getText).toContain("1,600 of 2,000 tokens left");
    expect(await chat.getText()).not.toContain("alert");
  });

  test("purchased credits pay for a call after the budget is exhausted", async () => {
    const { getCard } = await openTab(await startExample());
    const [chat, billing] = [getCard("Chat"), getCard("Plan and credits")];
    await exhaustBudget(chat);

    await billing.getButton("Buy 500 credits").click();
    await expect.poll(billing.getText).toMatch(/Credits\s+500/);
    await submitPrompt(chat, "word".repeat(103), /Charged 300 tokens/);

    await expect.poll(billing.getText).toMatch(/Credits\s+200/);
    expect(await chat.getRemaining()).toBe(200);
  });

  test("support lists an exhausted budget with its cause, and a raise doubles the limit", async () => {
    const { getCard } = await openTab(await startExample());
    const [chat, support] = [getCard("Chat"), getCard("Support")];
    await exhaustBudget(chat);
    await expect.poll(support.getText).toMatch(/acme · tokens\s+Used 500 of 500 tokens on the free plan\. Ends at \d/);

    await support.getButton("Raise").click();

    await expect.poll(chat.getText).toContain("500 of 1,000 tokens left");
    await expect.poll(support.getText).toMatch(/No key is throttled[^]*doubled for another/);
  });
});

test("on a 320 px screen, the page does not scroll sideways and each control is at least 44 px", async () => {
  const { page } = await openTab(await startExample(), { viewport: { width: 320, height: 640 } });

  const sizes = await page
    .locator("button, input")
    .evaluateAll((controls) => controls.flatMap((control) => [control.offsetWidth, control.offsetHeight]));

  expect(Math.min(...sizes)).toBe(44);
  expect(await page.evaluate(() => document.documentElement.scrollWidth)).toBe(320);
});
