// Serves the function API that `ConvexHttpClient` calls, and the app's HTTP actions.
import type { JSONValue } from "convex/values";
import { backend, runFunction, type FunctionType } from "./backend.ts";

export async function handleHttpRequest(request: Request): Promise<Response> {
  const { method, headers } = request;
  if (!isAllowedOrigin(headers.get("Origin"))) return new Response("Origin must be a loopback host", { status: 403 });

  const { pathname, search } = new URL(request.url);
  const functionType = /^\/api\/(query|mutation|action)$/.exec(pathname)?.[1] as FunctionType | undefined;
  if (functionType && method === "POST") {
    const { path, args } = (await request.json()) as { path: string; args: [JSONValue] };
    const result = await runFunction(functionType, path, args[0]);
    return Response.json({ status: "value" in result ? "success" : "error", ...result });
  }
  const body = method === "POST" ? await request.arrayBuffer() : undefined;
  return backend.fetch(pathname + search, { method, headers, body });
}

/** A browser lets any site send a POST or open a WebSocket to loopback. Other clients send no `Origin` header. */
export function isAllowedOrigin(origin: string | null | undefined): boolean {
  return !origin || ["localhost", "127.0.0.1"].includes(URL.parse(origin)?.hostname ?? "");
}
