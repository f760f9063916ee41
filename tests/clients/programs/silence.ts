// What counts as a gateway's silence. It blocks the event loop, so it has a process of its own.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, type ServerResponse } from "node:http";
import { it } from "node:test";
import { setTimeout } from "node:timers/promises";
import { join } from "roomlog";

const REFUSAL = JSON.stringify({ ok: false, code: "unauthorized", detail: "heard in full" });
const block = () => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 3100);

/** Joins through a server that sends its headers at once, and leaves the body to `rest`. */
async function attempt(rest: (out: ServerResponse) => unknown, timeoutSeconds?: number) {
  let requests = 0;
  const server = createServer((_, out) => {
    out.writeHead(401, { "content-type": "application/json" }).flushHeaders();
    if (requests++) out.end(REFUSAL);
    else rest(out);
  });
  await once(server.unref().listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${Object(server.address()).port}`;
  const error = await join("main", { url, token: "none", timeoutSeconds }).catch((e) => e);
  server.close().closeAllConnections();
  return { requests, why: String(error.message) };
}

it("an answer that came while the event loop was blocked is read", async () => {
  const { requests, why } = await attempt(async (out) => {
    await setTimeout(100);
    setImmediate(() => out.end(REFUSAL, block));
  });
  assert.match(why, /heard in full/);
  assert.equal(requests, 1);
});

it("an answer may take long if it keeps coming, and leaves no timer behind", async () => {
  const { requests, why } = await attempt(async (out) => {
    for (let n = 0; n < 7; n++) out.write(await setTimeout(500, " "));
    out.end(REFUSAL);
  });
  assert.match(why, /heard in full/);
  assert.equal(requests, 1);
  assert.ok(!process.getActiveResourcesInfo().includes("Timeout"));
});

it("an answer that stops midway is called silent", async () => {
  assert.match((await attempt(() => {}, 0.5)).why, /it is silent/);
});
