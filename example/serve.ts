// Serves the page, the app's functions and its HTTP actions from one loopback port, with no account.
import { join } from "node:path";
import { toNodeHandler } from "srvx/node";
import { createServer, type Connect, type ViteDevServer } from "vite";
import { WebSocketServer } from "ws";
import { handleHttpRequest, isAllowedOrigin } from "./local/http.ts";
import { handleSyncConnection } from "./local/sync.ts";

const httpHandler = toNodeHandler(handleHttpRequest) as Connect.SimpleHandleFunction;

function configureServer({ httpServer, middlewares }: ViteDevServer): () => void {
  const webSocketServer = new WebSocketServer({ noServer: true });
  httpServer!.on("upgrade", (request, socket, head) => {
    if (!request.url.endsWith("/sync")) return;
    if (isAllowedOrigin(request.headers.origin))
      webSocketServer.handleUpgrade(request, socket, head, handleSyncConnection);
    else socket.destroy();
  });
  // Vite calls the returned function after it mounts its static files, and before it mounts the page.
  return () =>
    middlewares.use((request, response, next) =>
      request.url!.startsWith("/index.html") ? next() : httpHandler(request, response),
    );
}

const vite = await createServer({
  root: join(import.meta.dirname, "page"),
  appType: "mpa",
  logLevel: "warn",
  plugins: [{ name: "local-backend", configureServer }],
  server: { host: "127.0.0.1", port: Number(process.env.PORT ?? 3000), open: process.stdout.isTTY },
});
await vite.listen();

const [url] = vite.resolvedUrls!.local;
const helloUrl = new URL("/api/hello", url).href;
console.log(`Listening on ${url}

Open that in a browser to watch the quotas, or try the HTTP route.

Five requests a minute are allowed, and the sixth gets a 429 with Retry-After:
  for i in 1 2 3 4 5 6; do curl -i ${helloUrl}; echo; done

Each name has a counter of its own:
  curl -i '${helloUrl}?name=other'`);
