import { useConvexConnectionState } from "convex/react";
import type { ReactNode } from "react";
import { Algorithms } from "./Algorithms.tsx";
import { Billing } from "./Billing.tsx";
import { Chat } from "./Chat.tsx";
import { Login } from "./Login.tsx";
import { ServerClockProvider } from "./serverClock.tsx";
import { Support } from "./Support.tsx";
import { Usage } from "./Usage.tsx";

export function App(): ReactNode {
  return (
    <main>
      <header>
        <p className="product">
          convex-rate-limiter <ConnectionStatus />
        </p>
        <h1>Quotas you can watch</h1>
        <p>The server decides and the browser counts down, with no polling. Open a second tab and it follows.</p>
      </header>
      <ServerClockProvider>
        <Algorithms />
        <section aria-labelledby="product">
          <header>
            <h2 id="product">A metered AI product</h2>
          </header>
          <div className="cards">
            <Chat />
            <Billing />
            <Usage />
            <Login />
            <Support />
          </div>
        </section>
      </ServerClockProvider>
    </main>
  );
}

function ConnectionStatus(): ReactNode {
  const { isWebSocketConnected } = useConvexConnectionState();
  return <output className={isWebSocketConnected ? "live" : ""}>{isWebSocketConnected ? "Live" : "Connecting"}</output>;
}
