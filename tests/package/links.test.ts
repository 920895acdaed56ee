import { existsSync, globSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import MarkdownIt from "markdown-it";
import { expect, test } from "vitest";

const parseMarkdown = (markdown) => new MarkdownIt().parse(markdown, {});

/** Returns the anchors that GitHub generates for the headings in `markdown`. */
function listAnchors(markdown) {
  const tokens = parseMarkdown(markdown);
  const slugs = tokens
    .filter((_, index) => tokens[index - 1]?.type === "heading_open")
    .map(({ children }) => children.map(({ content }) => content).join(""))
    .map((text) =>
      text
        .toLowerCase()
        .replaceAll(/[^\p{L}\p{N} _-]/gu, "")
        .replaceAll(" ", "-"),
    );
  return slugs.map((slug, index) => {
    const duplicateCount = slugs.slice(0, index).filter((other) => other === slug).length;
    return duplicateCount === 0 ? slug : `${slug}-${duplicateCount}`;
  });
}

/** Returns the relative links and images in `markdown`, the content of `pagePath`, whose file or anchor is missing. */
function listBrokenLinks(pagePath, markdown) {
  return parseMarkdown(markdown)
    .flatMap(({ children }) => children ?? [])
    .map((token) => token.attrGet("href") ?? token.attrGet("src"))
    .filter((link) => link !== null && !URL.canParse(link))
    .filter((link) => {
      const [path, anchor] = decodeURI(link).split("#");
      const target = join(dirname(pagePath), path);
      if (!existsSync(target)) return true;
      return anchor !== undefined && !listAnchors(path ? readFileSync(target, "utf8") : markdown).includes(anchor);
    });
}

const pagePaths = globSync("**/*.md", { exclude: ["**/node_modules/**", "dist/**"] });

test.for(pagePaths)("every relative link and anchor in %s resolves", (pagePath) => {
  expect(listBrokenLinks(pagePath, readFileSync(pagePath, "utf8"))).toEqual([]);
});

test("listBrokenLinks reports a missing file, image or anchor, and no valid link", () => {
  const brokenLinks = ["missing.md", "#missing", "../CONTRIBUTING.md#missing", "#limiterwatchname-2"];
  const validLinks = ["../example", "../CONTRIBUTING.md#tests", "#limiterwatchname-1", "https://example.com/missing"];
  const links = [...brokenLinks, ...validLinks].map((link) => `[text](${link})`).join(" ");
  const markdown = `${"## `limiter.watch(name)`\n\n".repeat(2)}${links} ![text](missing.png)`;

  expect(listBrokenLinks("docs/page.md", markdown)).toEqual([...brokenLinks, "missing.png"]);
});
