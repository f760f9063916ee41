// Every role of `roomlog conformance --agent ... --gateway`, on the client's public API.

import { setTimeout } from "node:timers/promises";
import {
  BarrierAborted,
  DecisionFailed,
  HistoryChanged,
  join,
  type LeaseHandle,
  LeaseLost,
  Refused,
  type Task,
} from "roomlog";

const say = (op: string, fields = {}) => console.log(JSON.stringify({ op, ...fields }));

function suppress(...kinds: (new (...args: never[]) => Error)[]) {
  return (error: unknown) => {
    if (!kinds.some((kind) => error instanceof kind)) throw error;
  };
}

async function toil(held: LeaseHandle, seconds = Infinity, what = {}) {
  const end = performance.now() + seconds * 1000;
  do {
    held.check();
    say("work", what);
    await setTimeout(50);
  } while (performance.now() < end);
}

function step(task: Task<{ seconds: number }>, name: string) {
  return task.step(name, (key) => toil(task, task.payload.seconds, { step: name, key }));
}

const roles: Record<string, () => Promise<unknown>> = {
  async worker() {
    const working = room.work(async (task: Task<{ seconds: number }>) => {
      for (const name of task.requiredSteps) await step(task, name);
    });
    const obeying = room.handle(
      { "coordinator.directive": ({ id }) => say("obey", { id }) },
      { after: "msg_0" },
    );
    await Promise.all([working, obeying]);
  },

  async holder() {
    for (;;) await room.lease("conduct", toil, { waitSeconds: 600 }).catch(suppress(LeaseLost));
  },

  async leader() {
    for (;;) await room.lead(toil).catch(suppress(LeaseLost));
  },

  async voter() {
    for await (const decision of room.proposals()) {
      const [first = ""] = (await decision.status()).options;
      await decision.vote(first).catch(suppress(Refused));
      const act = (choice: string) => say("act", { proposal_id: decision.id, choice });
      await decision.result().then(act, suppress(DecisionFailed));
    }
  },

  async proposer() {
    const decision = await room.propose("Go ahead?", ["ann", "bob", "cy"], {
      withinSeconds: 600,
      proposalId: "plan",
      commit: "proposer",
    });
    const act = (choice: string) => say("act", { proposal_id: decision.id, choice });
    await decision.commit().then(act, suppress(DecisionFailed));
  },

  async member() {
    const pass = () => say("pass", { phase: "ready" });
    await room.barrier("ready").checkin().then(pass, suppress(Refused, BarrierAborted));
  },

  replier: () => room.handle({ ping: () => ({ type: "ping" }) }, { after: "msg_0" }),

  workflow: () =>
    room.work({
      async flow(task: Task<{ seconds: number; sleep_seconds: number; keys: string[] }>) {
        await step(task, "first");
        await task.sleep("nap", task.payload.sleep_seconds);
        const signal = await task.receive("go");
        const children = [];
        for (const key of task.payload.keys)
          children.push(await task.spawn("part", signal, { key }));
        const parts = await task.gather(children);
        await step(task, "second");
        return { signal, parts };
      },
    }),
};

const room = await join();
let stopping = false;
process.on("SIGTERM", () => {
  stopping = true;
  void room.leave();
});
await roles[process.env.ROOMLOG_ROLE ?? ""]?.().catch((error) => {
  if (!stopping) suppress(HistoryChanged)(error);
});
