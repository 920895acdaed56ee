import MarkdownIt from "markdown-it";

const PATH_COMMENT = /^\/\/ ([\w./-]+\.tsx?)\n/;

/**
 * Returns the TypeScript samples in `markdown` as file contents, by path. Each sample keeps its line numbers, so a
 * compiler error gives the line in the page.
 */
export function extractSampleFiles(markdown: string) {
  const files: Record<string, string> = {};
  for (const { type, info, content, map } of new MarkdownIt().parse(markdown, {})) {
    const extension = type === "fence" && /^(tsx?|typescript)\b/.exec(info)?.[1]?.replace("typescript", "ts");
    if (!extension) continue;

    const firstLine = map![0] + 2;
    // Convex does not bundle a file with two dots in its name, so a sample without a path may import Node modules.
    const path = PATH_COMMENT.exec(content)?.[1] ?? `convex/line${firstLine}.sample.${extension}`;
    const previousContent = files[path] ?? "";
    files[path] = previousContent + "\n".repeat(firstLine - previousContent.split("\n").length) + content;
  }
  return files;
}
