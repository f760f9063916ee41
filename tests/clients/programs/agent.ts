// An agent that a Python test sets to work. It reports on standard output, a line at a time.

import { once } from "node:events";
import { setTimeout } from "node:timers/promises";
import { join, type Task, Trimmed } from "roomlog";

const forever = (signal: AbortSignal) => setTimeout(2 ** 30, null, { signal });
const room = await join(undefined, { timeoutSeconds: Number(process.env.TIMEOUT_SECONDS ?? 30) });
const stop = new AbortController();
process.on("SIGTERM", () => {
  stop.abort();
  console.log("draining");
});

/** Says that it runs, and hangs if the payload names this step. */
function step(task: Task<{ hang?: string }>, name: string) {
  return task.step(name, async (key) => {
    console.log(`${task.id} ${name} ${key}`);
    if (task.payload.hang === name) await forever(task.signal);
    return { by: room.agent, key };
  });
}

const handlers = {
  async child(task: Task<{ hang?: string }>) {
    return [await step(task, "one"), await step(task, "two"), await step(task, "three")];
  },

  async flow(task: Task<{ hang?: string }>) {
    const one = await step(task, "one");
    await task.emit("begun");
    const caught = await task
      .step("pay", () => Promise.reject(new Error("declined in Node")))
      .catch(String);
    await task.sleep("nap", 0.1);
    const go = await task.receive("go");
    const late = await task.receive("never", { withinSeconds: 0 }).catch((error) => error.name);
    const kids = [
      await task.spawn("leaf", 1, { key: "a/%" }),
      await task.spawn("leaf", 0, { key: "é".repeat(300) }),
    ];
    const ends = await task.gather(kids, { returnExceptions: true });
    const choice = await task.waitFor(room.decision("plan"));
    const passage = await task.waitFor(room.barrier("ready"));
    const two = await step(task, "two");
    await task.emit("done");
    return { one, caught, go, late, ends: ends.map(String), choice, passage, two };
  },

  async echo(task: Task) {
    const seen = await task.step("copy", () => task.payload);
    const kinds = Object.values(Object(seen)).map((value) => typeof value);
    return { seen, kinds, sum: 2n ** 64n - 1n };
  },

  async gated(task: Task) {
    await task.step("wait", async () => {
      const opened = once(process, "SIGUSR2", { signal: task.signal });
      console.log(`${task.id} waits`);
      await opened;
    });
    return room.agent;
  },

  crowd: (task: Task<number>) =>
    Promise.all(Array.from({ length: task.payload }, (_, n) => task.receive(`s${n}`))),

  /** Says what reading the whole log, and the updates of the task `payload`, comes to. */
  async lookBack(task: Task<string>) {
    const first = (items: AsyncGenerator) =>
      items.next().then(
        ({ done }) => (done ? "none" : "some"),
        (error) => (error instanceof Trimmed ? error.first : `${error}`),
      );
    const updates = room.task(task.payload).updates();
    return [await first(room.messages([], { after: "msg_0" })), await first(updates)];
  },

  async block(task: Task) {
    Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 2000);
    console.log(`${task.id} aborted: ${task.signal.aborted}`);
    await task.step("late", () => console.log("an effect ran"));
  },

  async hold(task: Task) {
    const aborted = once(task.signal, "abort"); // before the test, which reads the line, freezes it
    console.log(`${task.id} holds`);
    await aborted;
    console.log(`${task.id} ${task.signal.reason}`);
  },
};

async function vote() {
  for await (const decision of room.proposals()) await decision.vote("yes");
}
if (process.env.VOTES) void vote();

const started = await room.work(handlers, {
  stop: stop.signal,
  ...JSON.parse(process.argv[2] ?? "{}"),
});
await room.leave();
console.log(`started ${started}`);
