// A full member of a room, on one WebSocket and with no SDK. It counts the words in tasks
// until the barrier "counted" opens, checks in there, and votes on the proposal "publish".
//
//   ROOMLOG_GATEWAY=http://127.0.0.1:8750 ROOMLOG_TOKEN=$(roomlog auth issue node-1) node agent.mjs
//
// Node 22 has a WebSocket of its own. Before that, install the package `ws` (Debian's node-ws).
import { randomUUID } from "node:crypto";
import { createRequire } from "node:module";

const WebSocket = globalThis.WebSocket ?? createRequire(import.meta.url)("ws");

if (!process.env.ROOMLOG_GATEWAY || !process.env.ROOMLOG_TOKEN) {
  console.error("set ROOMLOG_GATEWAY and ROOMLOG_TOKEN: see `roomlog serve` and `roomlog auth`");
  process.exit(2);
}

const gateways = process.env.ROOMLOG_GATEWAY.split(","); // several, if you run several
const room = process.env.ROOMLOG_ROOM ?? "words";
const wanted = "task.open,barrier.open,decision.propose,decision.committed,decision.failed";
const passing = /^(log_unreachable|outcome_unknown|shutting_down|too_slow|too_many_.*|rate_limited)$/;

let socket; // while connected
let place = { after: "msg_0" };
const unanswered = []; // in the order sent, which is the order of the answers

function connect() {
  const query = new URLSearchParams({ type: wanted, ...place });
  const url = `${gateways[0].replace(/^http/, "ws")}/v1/rooms/${room}/stream?${query}`;
  const next = new WebSocket(url, ["roomlog.v1", `bearer.${process.env.ROOMLOG_TOKEN}`]);
  const silence = setTimeout(moveOn, 40_000); // a gateway speaks at least every 15 s

  function moveOn() {
    clearTimeout(silence);
    socket = null;
    next.onmessage = next.onclose = next.onerror = () => {};
    next.close();
    gateways.push(gateways.shift());
    setTimeout(connect, 500);
  }

  next.onclose = next.onerror = moveOn;
  next.onmessage = ({ data }) => {
    silence.refresh();
    const { hello, messages, answer, goodbye, ...page } = JSON.parse(data);
    if (hello) {
      socket = next;
      for (const { body } of unanswered) socket.send(body); // safe, since each has a key
    } else if (messages) {
      place = { after: page.next, ...(page.fingerprint && { fingerprint: page.fingerprint }) };
      messages.filter((message) => message.verdict.ok && !message.verdict.duplicate).forEach(hear);
    } else if (passing.test((answer ?? goodbye).code)) {
      moveOn();
    } else if (answer?.id) {
      unanswered.shift().resolve(answer);
    } else {
      console.error((answer ?? goodbye).detail);
      process.exit(1);
    }
  };
}

/** Resolves to the verdict, however many connections that takes. */
function post(message) {
  const body = JSON.stringify({ ...message, idempotency_key: randomUUID() });
  socket?.send(body);
  return new Promise((resolve) => unanswered.push({ body, resolve }));
}

// One thing at a time, in the log's order.
let work = post({ type: "member.join", capabilities: ["count", "node"] });
const later = (job) => (work = work.then(job));
let claimPlanned = false;

function hear({ type, phase, proposal_id, verdict }) {
  if (type === "barrier.open" && phase === "counted") {
    later(() => post({ type: "barrier.checkin", phase }));
  } else if (type === "decision.propose" && proposal_id === "publish") {
    later(() => post({ type: "decision.vote", proposal_id, choice: "yes" }));
  }
  for (const event of verdict.events ?? []) {
    if (event.type === "task.open" && !claimPlanned) {
      claimPlanned = true;
      later(takeTasks);
    } else if (event.proposal_id === "publish" && event.type !== "decision.locked") {
      later(() => leave(event.choice ?? "undecided"));
    }
  }
}

async function takeTasks() {
  claimPlanned = false;
  for (let grant; (grant = await post({ type: "task.claim", lease_seconds: 30 })).token; ) {
    await countWords(grant);
  }
}

// No task here outlasts its lease. A longer one would post lease.renew every 10 s.
async function countWords({ token, task_id, payload, steps }) {
  const log = async (type, fields) => (await post({ type, token, ...fields })).ok;
  let words = steps?.count?.result;
  if (steps?.count?.status !== "succeeded") {
    if (!(await log("task.step", { step: "count", status: "started" }))) return;
    words = payload.text.split(/\s+/).filter(Boolean).length;
    if (!(await log("task.step", { step: "count", status: "succeeded", result: words }))) return;
  }
  if (await log("task.complete", { result: words })) {
    console.log(`${JSON.stringify(task_id)}: ${words} words`);
  }
}

async function leave(choice) {
  console.log(`publish: ${choice}`);
  await post({ type: "member.leave" });
  process.exit(0);
}

connect();
