import { useRateLimit } from "convex-rate-limiter/react";
import { useConvexConnectionState, useMutation } from "convex/react";
import { useState, type ReactNode } from "react";
import { api } from "../convex/_generated/api.js";
import { Card } from "./Card.tsx";
import { QuotaBar } from "./QuotaBar.tsx";
import { clockOptions } from "./serverClock.tsx";

const MESSAGES = {
  idle: "The password is “open sesame”.",
  ok: "Signed in. That used no attempt.",
  failed: "Wrong password. It is “open sesame”.",
  limited: "Locked. The password was not checked.",
};

export function Login(): ReactNode {
  const quota = useRateLimit(api.login.attempts, {}, clockOptions);
  const signIn = useMutation(api.login.signIn);
  const [password, setPassword] = useState("");
  const [status, setStatus] = useState<keyof typeof MESSAGES>("idle");
  const { isWebSocketConnected } = useConvexConnectionState();
  if (status === "limited" && quota.allowed) setStatus("idle");

  return (
    <Card
      title="Login"
      description="Three wrong passwords within 30 seconds lock the account for 30 seconds. Later locks last a minute."
    >
      <QuotaBar quota={quota} unit="attempts" />
      <form
        className="controls"
        onSubmit={(event) => {
          event.preventDefault();
          void signIn({ password }).then((outcome) => setStatus(outcome.status));
        }}
      >
        <label>
          Password
          <input
            type="password"
            autoComplete="off"
            value={password}
            onChange={(event) => setPassword(event.target.value)}
          />
        </label>
        <button className="primary">Sign in</button>
      </form>
      <output className={status === "limited" ? "refused" : ""}>
        {isWebSocketConnected ? MESSAGES[status] : "Connection lost. An attempt is sent after reconnecting."}
      </output>
    </Card>
  );
}
