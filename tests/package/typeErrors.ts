import { execa } from "execa";

/** Returns the compiler's output for the project in `directory`: an empty string if it type-checks. */
export async function getTypeErrors(directory: string) {
  const { all } = await execa("tsc", ["--project", directory, "--pretty", "false"], {
    all: true,
    preferLocal: true,
    reject: false,
  });
  return all;
}
