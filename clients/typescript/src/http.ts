// One HTTP exchange. Node's `fetch` would take about three times the CPU.

import http, { type IncomingMessage } from "node:http";
import https from "node:https";
import { now, type Signal, scoped } from "./async.js";
import { parse } from "./json.js";
import type { Fields } from "./wire.js";

const BODY_SECONDS = 120;

/** `status` is 0 if no answer came. `why` is for a reply that has no `answer`. */
export interface Reply {
  status: number;
  answer?: Fields;
  why: string;
}

/** A POST if there is a `body`. The answer must begin within `seconds`, and not pause for longer. */
export function exchange(
  url: string,
  token: string,
  body: string | undefined,
  seconds: number,
  signals: Signal[],
): Promise<Reply> {
  return scoped(signals, async (scope) => {
    let heardAt = now();
    let lastLook: NodeJS.Immediate | undefined;
    let endedFor: string | undefined; // once the answer has begun, Node says only "aborted"
    try {
      scope.signal.throwIfAborted();
      const response = await new Promise<IncomingMessage>((resolve, reject) => {
        const method = body ? "POST" : "GET";
        const headers = { authorization: `Bearer ${token}`, "content-type": "application/json" };
        const request = (url.startsWith("https") ? https : http).request(url, { method, headers });
        request.on("response", resolve).on("error", reject).end(body);
        const end = (why: string) => {
          endedFor ??= why;
          request.destroy(new Error(why));
        };
        scope.on(scope.signal, () => end("it was given up"));
        const endIfSilent = () => {
          const since = heardAt;
          const left = since + seconds - now();
          if (left > 0) return scope.after(left, endIfSilent);
          // An event loop that was blocked runs its timers before it reads what came meanwhile.
          lastLook = setImmediate(() => (heardAt > since ? endIfSilent() : end("it is silent")));
        };
        endIfSilent();
        scope.after(seconds + BODY_SECONDS, () => end("its answer stalled"));
      });
      heardAt = now();
      const status = response.statusCode ?? 0;
      let text = "";
      for await (const chunk of response.setEncoding("utf8")) {
        heardAt = now();
        text += chunk;
      }
      const isJson = response.headers["content-type"]?.includes("json");
      const why = `${new URL(url).origin} answered with HTTP ${status}, and not as a gateway`;
      return { status, answer: isJson ? (parse(text) as Fields) : undefined, why };
    } catch (error) {
      return { status: 0, why: endedFor ?? (Object(error).message || String(Object(error).code)) };
    } finally {
      clearImmediate(lastLook);
    }
  });
}
