// The client alone, against a real gateway. Each test has a room of its own.

import assert from "node:assert/strict";
import { once } from "node:events";
import { createServer, globalAgent, type IncomingMessage, request } from "node:http";
import { buffer } from "node:stream/consumers";
import { describe, it, mock } from "node:test";
import { setTimeout } from "node:timers/promises";
import { inspect } from "node:util";
import * as roomlog from "roomlog";
import { GiveUp, join, RetryLater, type Room, type Task, type TaskHandle } from "roomlog";

const protocol = Number(process.argv[2]);
let rooms = 0;
const warn = mock.method(console, "warn");
const warnings = (pattern: RegExp) =>
  warn.mock.calls.map((call) => String(call.arguments[0])).filter((text) => pattern.test(text));

/** `other` is another agent, and an operator. */
function test(
  name: string,
  since: number,
  body: (room: Room, other: Room) => Promise<void>,
  settings = {},
) {
  const roomName = `p${protocol}-${rooms++}`;
  if (since > protocol) return;
  it(name, { timeout: 100_000 }, async () => {
    await fetch(`${process.env.ROOMLOG_GATEWAY}/v1/rooms/${roomName}/messages`, {
      method: "POST",
      headers: { authorization: `Bearer ${process.env.OTHER_TOKEN}` },
      body: JSON.stringify({ type: "room.open", protocol, heartbeat_seconds: 1, ...settings }),
    });
    const [room, other] = [
      await join(roomName),
      await join(roomName, { token: process.env.OTHER_TOKEN }),
    ];
    await body(room, other).finally(() => Promise.all([room.leave(), other.leave()]));
  });
}

/** A proxy's URL. `fault` may give a status to answer with, in place of the gateway's `pass()`. */
async function proxy(fault: (body: string, pass: () => Promise<IncomingMessage>) => unknown) {
  const server = createServer(async (given, out) => {
    const body = await buffer(given);
    let passed: Promise<IncomingMessage> | undefined;
    const pass = () => {
      const { method, headers, url } = given;
      passed ??= new Promise((resolve) => {
        const onward = request(`${process.env.ROOMLOG_GATEWAY}${url}`, { method, headers });
        onward.on("response", resolve).on("error", () => out.destroy());
        onward.end(body);
        out.on("close", () => onward.destroy());
      });
      return passed;
    };
    const status = await fault(String(body), pass);
    if (typeof status === "number") return out.writeHead(status).end("<html>");
    const answer = await pass();
    return answer.pipe(out.writeHead(Number(answer.statusCode), answer.headers));
  });
  await once(server.unref().listen(0, "127.0.0.1"), "listening");
  return `http://127.0.0.1:${Object(server.address()).port}`;
}

async function reaches(task: TaskHandle, state: string) {
  for (; ; await setTimeout(50)) {
    const status = await task.status();
    if (status.state === state) return status;
  }
}

async function take<T>(count: number, items: AsyncIterable<T>) {
  const taken: T[] = [];
  for await (const item of items) if (taken.push(item) === count) break;
  return taken;
}

describe(`on protocol ${protocol}`, { concurrency: 6 }, () => {
  test("a retry replays steps, and a caught error", 1, async (room) => {
    const effects: string[] = [];
    const effect = (name: string, error?: Error) => () => {
      effects.push(name);
      return error ? Promise.reject(error) : undefined;
    };
    void room.work(async (task) => {
      const declined = Object.assign(new RangeError("no"), { status: 402 });
      const seen = [];
      for (const _ of [1, 2]) {
        await task.step("pay", effect("pay", declined)).catch((e) => seen.push([`${e}`, e.status]));
        if (seen.length === 1) seen.push(await task.step("__proto__", effect("between")));
      }
      await task.step("invoice", effect("invoice"));
      await task.step("send", effect("send", task.attempt === 1 ? new Error("down") : undefined));
      return seen;
    });
    const caught = ["RangeError: no", 402];
    assert.deepEqual(await (await room.announce()).result(), [caught, null, caught]);
    assert.deepEqual(effects, ["pay", "between", "pay", "invoice", "send", "send"]);
  });

  test("text that is cut in an emoji is mended, but not as a name", 2, async (room, other) => {
    const [cut, mended] = ["😀😀".slice(0, 3), "😀\ufffd"];
    void room.work(async (task) => {
      const kept = await task.step("cut", () => [cut]);
      return [task.payload, kept[0] === mended, cut];
    });
    const task = await room.announce({ cut }, { meta: { cut } });
    assert.deepEqual(await task.result(), [{ cut: mended }, true, mended]);
    await room.put("note", cut, { version: 0 });
    assert.equal((await room.get("note")).value, mended);

    const after = room.lastId;
    void other.handle({ ask: () => ({ type: "answer", cut }) }, { after });
    await room.send("ask", { cut });
    const said = await take(2, room.messages(["ask", "answer"], { after, includeOwn: true }));
    assert.deepEqual(
      said.map(({ fields }) => fields.cut),
      [mended, mended],
    );
    assert.equal(warnings(/surrogate/).length, 1);

    const refusal = { name: "GatewayError" };
    await assert.rejects(room.send("ask", {}, { idempotencyKey: cut }), refusal);
    await assert.rejects(room.put(cut, 1, { version: 0 }), refusal);
    await assert.rejects(room.announce({ [cut]: 1 }), refusal);
  });

  test("a replay that leaves its branch parks", 1, async (room) => {
    void room.work(async (task) => {
      const error = await task.step("pay", () => Promise.reject(new RangeError())).catch((e) => e);
      await task.step(error instanceof RangeError ? "invoice" : "other", () => 1);
      throw new Error("again");
    });
    const parked = await reaches(await room.announce(), "parked");
    assert.deepEqual(Object.keys(parked.steps), ["pay", "invoice"]);
  });

  test("a step in doubt is reconciled, or parks if it is once-only", 1, async (room) => {
    const doubtful = async (taskId: string) => {
      const task = await room.announce(null, { taskId });
      const { token } = await room.post({ type: "task.claim", task_id: taskId });
      await room.post({ type: "task.step", token, step: "pay", status: "started" });
      await room.post({ type: "lease.release", token });
      return { task, token };
    };
    const [known, unknown, late] = [
      await doubtful("known"),
      await doubtful("unknown"),
      await doubtful("late"),
    ];
    const result = { step: "pay", status: "succeeded", result: "kept" };
    await room.post({ type: "task.step", token: late.token, ...result });
    void room.work((task) => {
      const reconcile = task.id === "known" ? () => "found" : undefined;
      return task.step("pay", () => "paid twice", { once: true, reconcile });
    });
    assert.deepEqual([await known.task.result(), await late.task.result()], ["found", "kept"]);
    assert.match(`${(await reaches(unknown.task, "parked")).error}`, /pay was started by node/);
  });

  test("failures say why", 1, async (room) => {
    const handlers: Record<string, (task: Task) => unknown> = {
      "for good": () => Promise.reject(new GiveUp("for good \ud800")),
      "caused by no route": () => Promise.reject(new Error("no page", { cause: "no route" })),
      "a Map": () => ({ seen: new Map() }),
      "Infinity seconds": (task) => task.room.announce(null, { startWithinSeconds: Infinity }),
      "used twice": async (task) => [await task.step("a", () => 1), await task.step("a", () => 2)],
      evidence: () => 1,
    };
    void room.work((task) => handlers[task.id]?.(task));
    const failing = Object.keys(handlers).map(async (taskId) => {
      const task = await room.announce(null, {
        taskId,
        maxAttempts: 1,
        requiredSteps: ["evidence"],
      });
      await assert.rejects(task.result(), { name: "TaskFailed", error: new RegExp(taskId) });
    });
    await Promise.all(failing);
  });

  test("a wait for a parked task says why, and goes on", 1, async (room, other) => {
    const task = await room.announce(null, { taskId: "set-aside" });
    const result = task.result();
    await room.work(() => Promise.reject(new roomlog.Park("ask Ana")), { maxTasks: 1 });
    while (!warnings(/"set-aside" waits for a person: "ask Ana"/).length) await setTimeout(20);
    await other.post({ type: "task.retry", task_id: task.id });
    await room.work(() => "done", { maxTasks: 1 });
    assert.equal(await result, "done");
  });

  test("an attempt past its time limit is aborted, and fails", 1, async (room) => {
    void room.work((task) => once(task.signal, "abort"), { timeLimitSeconds: 0.1 });
    await assert.rejects((await room.announce(null, { maxAttempts: 1 })).result(), /time limit/);
  });

  test("a pool ends by its count, or when it is idle", 1, async (room) => {
    const tasks = await Promise.all([1, 2, 3, 4].map((n) => room.announce(n)));
    let arrived = 0;
    async function together() {
      for (arrived++; arrived < 3; ) await setTimeout(10);
    }
    assert.equal(await room.work(together, { concurrency: 9, maxTasks: 3 }), 3);
    assert.equal(await room.work(together, { idleSeconds: 0 }), 1);
    await Promise.all(tasks.map((task) => task.result()));
  });

  test("a task whose producer never acks holds up no other", 1, async (room) => {
    await room.post({ type: "task.announce", task_id: "orphan" });
    void room.work(() => "done");
    assert.equal(await (await room.announce()).result(), "done");
  });

  test("leases exclude, queue, fence and abort", 1, async (room, other) => {
    const revoked = room.lease("db", async (lease) => {
      await assert.rejects(other.lease("db/x", assert.fail as () => never), { code: "held" });
      await assert.rejects(
        other.lease("db", () => 0, { waitSeconds: 0.2 }),
        { code: "held" },
      );
      const signal = AbortSignal.timeout(300);
      await assert.rejects(
        other.lease("db", () => 0, { waitSeconds: 99, signal }),
        { name: "TimeoutError" },
      );
      assert.equal(await room.put("k", "mine", { version: 0, fence: lease }), 1);
      const next = other.lease("db", ({ token }) => token, { waitSeconds: 99 });
      await other.post({ type: "lease.revoke", resources: ["db"], reason: "stuck" });
      assert.ok((await next) > lease.token);
      await assert.rejects(room.put("k", "late", { version: 1, fence: lease }), roomlog.LeaseLost);
      await setTimeout(99_000, null, { signal: lease.signal });
    });
    await assert.rejects(revoked, { name: "LeaseLost", message: /revoked by other.*\(stuck\)/ });
    assert.deepEqual(await other.get("k"), { value: "mine", version: 1 });
  });

  test("records lose no update, and keep each number", 1, async (room, other) => {
    const add = (by: Room) => by.update<bigint>("a/b c", (old) => (old ?? 2n ** 63n) + 1n);
    await Promise.all([room, other, room, other].map(add));
    assert.deepEqual(await room.get("a/b c"), { value: 2n ** 63n + 4n, version: 4 });
    const numbers = [2 ** 53 - 1, 2n ** 53n, -(2n ** 63n), 2 ** 53, 1e20, 0.12345678901234568];
    const value = { numbers, '"12345678901234567890': "\\", 'b\\"': "12345678901234567890 $1" };
    await room.put("n", value, { version: 0 });
    assert.deepEqual((await room.get("n")).value, value);
    for (const bad of [Number.NaN, new Date(), () => 1]) {
      await assert.rejects(room.put<unknown>("bad", { bad }, { version: 0 }), TypeError);
    }
    await assert.rejects(room.send<object>("chat", new Map([["a", 1]])), /a Map/);
  });

  test("a leader's writes end with its seat", 1, async (room, other) => {
    const orders = other.messages("coordinator.directive");
    const former = await room.lead(async (leader) => {
      await leader.directive("first");
      return leader;
    });
    assert.equal(await other.lead(({ epoch }) => epoch), former.epoch + 1);
    await assert.rejects(former.announce(), roomlog.Deposed);
    assert.equal((await take(1, orders))[0]?.fields.payload, "first");
  });

  test("votes and barriers are safe to repeat", 1, async (room, other) => {
    const asked = { withinSeconds: 99, proposalId: "p" };
    await room.propose("Go?", ["node"], asked);
    const decision = await room.propose("Go?", ["node"], asked);
    await assert.rejects(room.propose("Stop?", ["node"], asked), { code: "already_exists" });
    for (const _ of [1, 2]) await decision.vote("no");
    await assert.rejects(decision.vote("yes"), { code: "already_voted" });
    assert.equal(await decision.result(), "no");
    await assert.rejects(room.decision("none").result(), roomlog.NotFound);
    const early = other.barrier("b").checkin(1);
    for (const _ of [1, 2]) await room.openBarrier("b", ["node", "other"], { withinSeconds: 99 });
    await room.barrier("b").checkin(2);
    assert.deepEqual(await early, { arrived: { node: 2, other: 1 }, dropped: [] });
  });

  test("messages go to whom they name, from any id", 1, async (room, other) => {
    const inbox = room.messages();
    const first = await other.send("chat", { n: 1 });
    await other.send("chat", { n: 2 }, { to: "nobody" });
    await room.send("chat", { n: 3 });
    await other.send("a,*", { n: 4 }, { to: ["node"] });
    const ns = async (count: number, from: typeof inbox) =>
      (await take(count, from)).map((m) => m.fields.n);
    assert.deepEqual(await ns(2, inbox), [1, 4]);
    assert.deepEqual(
      await ns(2, room.messages(["chat", "a,*"], { after: first, includeOwn: true })),
      [3, 4],
    );
    const signal = AbortSignal.timeout(500);
    await assert.rejects(take(1, room.messages([], { after: "msg_ffff", signal })), DOMException);
    await room.send("chat"); // an id from the future is not taken for a rewritten history
    const rest = take(1, room.messages("none"));
    await room.leave();
    assert.deepEqual(await rest, []);
    await assert.rejects(room.send("chat"), roomlog.LogUnreachable);
  });

  test("a bad join says what is wrong", 1, async (room) => {
    await assert.rejects(join(room.name, { token: "rl_wrong" }), { code: "unauthorized" });
    await assert.rejects(join(room.name, { url: "ws://127.0.0.1" }), /ROOMLOG_GATEWAY/);
    await assert.rejects(join("no/such"), /not a room's name: use letters/);
    await assert.rejects(join(room.name, { url: "localhost:8750" }), /must be http/);
    await assert.rejects(join(room.name, { url: "" }), { message: /^give `url`/ });
    const url = `${process.env.ROOMLOG_GATEWAY}/v1`;
    await assert.rejects(join(room.name, { url }), /v1 is not a gateway/);
    await assert.rejects(join(room.name, { token: "Bearer rl_x" }), /one word/);
    await assert.rejects(join(room.name, "worker-1" as never), /the token names the agent/);
    await assert.rejects(join({ token: "rl_x" } as never), { message: /and then options$/ });
  });

  test("a worker says that it lost a task", 2, async (room, other) => {
    await room.announce(null, { taskId: "taken-away" });
    const handler = async (task: Task) => {
      await other.post({ type: "lease.revoke", task_id: task.id });
      await setTimeout(60_000, null, { signal: task.signal });
    };
    await room.work(handler, { maxTasks: 1 });
    assert.equal(warnings(/roomlog: lost task taken-away: .*revoked/).length, 1);
  });

  test(
    "a lone handler says once that it leaves a named task waiting",
    2,
    async (room, other) => {
      await other.post({ type: "member.heartbeat", names: ["lone-served"] });
      await room.submit("lone-served");
      await room.submit("lone-early", null, { taskId: "early" });
      await room.work(() => 1, { idleSeconds: 0 });
      await room.task("early").cancel();
      const working = room.work(() => 1);
      await (await room.announce()).result();
      await room.submit("lone-late");
      while (!warnings(/lone-late/).length) await setTimeout(20);
      await room.submit("lone-later");
      for (const _ of [1, 2]) await (await room.announce()).result();
      await Promise.all([room.leave(), working]);
      const named = warnings(/"lone-/).map((text) => /work\(.*/.exec(text)?.[0]);
      assert.deepEqual(named, [
        'work({ "lone-early": handler })',
        'work({ "lone-late": handler })',
      ]);
    },
    { heartbeat_seconds: 60 },
  );

  test("announcing an id again with other options says that they are not used", 2, async (room) => {
    for (const priority of [1, 1, 2]) await room.announce(null, { taskId: "again", priority });
    assert.equal(warnings(/task "again" exists with another priority/).length, 1);
  });

  test("two spellings of a resource are one resource, as in Python", 1, async (room, other) => {
    const [composed, decomposed] = ["caf\u00e9", "cafe\u0301"];
    const second = () => other.lease(decomposed, () => 0);
    await assert.rejects(room.lease(composed, second), { code: "held" });
    const task = await room.announce(null, { resources: [decomposed] });
    assert.deepEqual((await task.status()).resources, [composed]);
  });

  test("a lone capability is a name, and not its letters", 1, async (room) => {
    await room.announce(null, { capabilities: ["gpu"] });
    assert.equal(await room.work(() => 1, { capabilities: "gpu" as never, idleSeconds: 0 }), 1);
  });

  test("a lost value parks the task that needs it", 2, async (room) => {
    const value_ref = { sha256: "0".repeat(64), size: 600_000 };
    await room.post({ type: "record.put", key: "lost", version: 0, value_ref });
    await assert.rejects(room.get("lost"), roomlog.ValueLost);
    void room.work(() => room.get("lost"));
    assert.equal((await reaches(await room.announce(), "parked")).attempts, 1);
  });

  test("what the credential does not allow is Forbidden", 2, async (room) => {
    await assert.rejects(room.post({ type: "lease.revoke", resources: ["db"] }), roomlog.Forbidden);
  });

  test(
    "a slow voter passes over a proposal that is forgotten",
    2,
    async (room, other) => {
      const proposals = room.proposals();
      const ask = (proposalId: string) =>
        other.propose("Go?", ["node"], { proposalId, withinSeconds: 99 });
      await ask("first");
      await proposals.next();
      const missed = await ask("missed");
      await room.decision("missed").vote("yes");
      while (await missed.status().catch(() => false)) await setTimeout(100);
      await ask("last");
      assert.equal((await proposals.next()).value?.id, "last");
    },
    { remember_seconds: 2 },
  );

  test("it passes over a proxy that has lost its gateway, or gives up", 2, async (room) => {
    const url = await proxy(() => 502);
    await assert.rejects(join(room.name, { url, timeoutSeconds: 0.5 }), { name: "LogUnreachable" });
    await (await join(room.name, { url: [url, `${process.env.ROOMLOG_GATEWAY}/`] })).leave();
  });

  test("it passes over a gateway that freezes after its headers", 2, async (room) => {
    const frozen = createServer((_, out) => out.flushHeaders());
    await once(frozen.unref().listen(0, "127.0.0.1"), "listening");
    const url = `http://127.0.0.1:${Object(frozen.address()).port}`;
    await (await join(room.name, { url: [url, `${process.env.ROOMLOG_GATEWAY}`] })).leave();
  });

  test("more calls than it sends at once all get their turn", 2, async (room) => {
    const ids = await Promise.all(Array.from({ length: 80 }, () => room.send("chat")));
    assert.equal(new Set(ids).size, 80);
  });

  test("any number of waits leaves connections for renewals", 2, async (room) => {
    const url = await proxy(() => {});
    const crowd = await join(room.name, { url });
    const [slow, quick] = [await crowd.announce(), await crowd.announce()];
    const bored = new AbortController();
    const { signal } = bored;
    const waits = Array.from({ length: 110 }, () => slow.result({ signal }).catch((e) => e.name));
    const last = quick.result();
    await crowd.send("chat");
    const open = Number(globalAgent.sockets[`${new URL(url).host}:`]?.length);
    const { token } = await room.post({ type: "task.claim", task_id: quick.id });
    await room.post({ type: "task.complete", token, result: "seen" });
    assert.equal(await last, "seen");
    bored.abort();
    assert.deepEqual(new Set(await Promise.all(waits)), new Set(["AbortError"]));
    await crowd.leave();
    assert.ok(open < 100, `${open} requests at once`);
  });

  test(
    "an outage that outlasts a message's key does not repeat it",
    2,
    async (room) => {
      let lostAt = 0;
      const url = await proxy(async (body, pass) => {
        if (!body.includes("chat")) return;
        if (!lostAt && (await pass()).statusCode === 201) lostAt = performance.now();
        return lostAt && performance.now() < lostAt + 4100 ? 502 : undefined;
      });
      const cutOff = await join(room.name, { url });
      const inbox = room.messages([], { includeOwn: true });
      await assert
        .rejects(cutOff.send("chat"), roomlog.OutcomeUnknown)
        .finally(() => cutOff.leave());
      await room.send("end");
      assert.deepEqual(
        (await take(2, inbox)).map(({ type }) => type),
        ["chat", "end"],
      );
    },
    { remember_seconds: 4 },
  );

  test("a result that cannot be sent ends its task", 2, async (room) => {
    const url = await proxy((body) => (body.includes("bulky") ? 413 : undefined));
    const worker = await join(room.name, { url });
    let deep: unknown[] = [];
    for (let depth = 0; depth < 100_000; depth++) deep = [deep];
    const working = worker.work({ large: () => "bulky", deep: () => deep }, { maxTasks: 2 });
    const tasks = [await room.submit("large"), await room.submit("deep")];
    await working.finally(() => worker.leave());
    for (const task of tasks) assert.match(`${(await task.status()).error}`, /cannot be sent/);
  });

  test("an update that is not awaited still comes before the result", 2, async (room) => {
    const url = await proxy((body) => body.includes("task.update") && setTimeout(300));
    const worker = await join(room.name, { url });
    void worker.work((task) => void task.emit("nearly"));
    const updates = await take(9, (await room.announce()).updates());
    await worker.leave();
    assert.equal(updates[0]?.payload, "nearly");
  });

  test("a handler that swallows its suspension cannot spin, or end its task", 2, async (room) => {
    let caught = 0;
    async function stubborn(task: Task) {
      while (caught < 10_000) {
        try {
          return await task.receive("go");
        } catch {
          caught++;
        }
      }
      return "spun";
    }
    const careless = (task: Task) =>
      task.receive("go").catch(() => task.step("wrong", () => "ran").catch(() => "caught"));
    void room.work({ stubborn, careless }, { leaseSeconds: 999 });
    for (const name of ["stubborn", "careless"]) {
      const run = await room.submit(name);
      await reaches(run, "waiting");
      await run.signal("go", "heard");
      assert.equal(await run.result(), "heard");
    }
    assert.ok(caught < 1000);
  });

  test("nothing that a user may print holds the token", 2, async (room) => {
    const wrong = await join(room.name, { token: "rl_secret" }).catch((error) => error);
    const handles = [room, room.task("t"), room.decision("d"), room.barrier("b"), wrong];
    assert.doesNotMatch(inspect(handles, { depth: 9, showHidden: true }), /rl_/);
  });

  test("an id that no URL can hold says so", 2, async (room) => {
    for (const id of ["", ".", "..", "\ud800"]) assert.throws(() => room.task(id), /another name/);
  });

  if (protocol === 1) {
    test("what needs protocol 2 says so", 1, async (room) => {
      const calls = [
        () => room.submit("named"),
        () => room.work({ named: () => 1 }),
        () => room.limit("api", () => 1),
        () => room.task("t").signal("go"),
      ];
      for (const call of calls) await assert.rejects(call, roomlog.NeedsUpgrade);
      await assert.rejects(room.post({ type: "task.clame" }), { name: "GatewayError" });
      const handlers: Record<string, (task: Task) => unknown> = {
        sleep: (task) => task.sleep("nap", 1),
        spawn: (task) => task.spawn("child", null, { key: 1 }),
        emit: (task) => task.emit("begun"),
        submit: () => room.submit("named"),
      };
      const thrown: string[] = [];
      void room.work(async (task) => {
        if (task.id === "later") throw new RetryLater(1);
        await Promise.resolve(handlers[task.id]?.(task)).catch((error) => {
          thrown.push(error.name);
          throw error;
        });
      });
      for (const taskId of [...Object.keys(handlers), "later"]) {
        const task = await room.announce(null, { taskId });
        await assert.rejects(task.result(), /needs protocol 2.*roomlog upgrade/);
        assert.equal((await task.status()).attempts, 1);
      }
      assert.deepEqual(thrown, Array(4).fill("NeedsUpgrade"));
    });
  }

  test("one slot runs a tree, and a wait gives up its leases", 2, async (room) => {
    const leaf = (task: Task<number>) => room.lease("db", () => task.payload, { waitSeconds: 99 });
    async function root(task: Task) {
      const spawn = (key: number) => task.spawn<number, number>("leaf", key, { key });
      const [left, right] = [await Promise.all([1, 2].map(spawn)), await spawn(3)];
      await task.emit("spawned");
      const both = () => Promise.all([task.gather(left), task.waitFor(right)]);
      return room.lease("db", both, { waitSeconds: 99 });
    }
    void room.work({ root, leaf });
    const run = await room.submit("root");
    assert.deepEqual(
      (await take(9, run.updates())).map(({ payload }) => payload),
      ["spawned"],
    );
    assert.deepEqual([await run.result(), (await run.status()).attempts], [[[1, 2], 3], 1]);
  });

  test("the winner of a race wins each replay", 2, async (room) => {
    async function race(task: Task) {
      const losers = new AbortController();
      const { signal } = losers;
      const first = await Promise.race([
        task.sleep("nap", 3600, { signal }),
        task.receive("go", { signal }),
      ]);
      losers.abort();
      await task.emit("raced");
      return [first, await task.receive("end")];
    }
    void room.work({ race });
    const run = await room.submit("race");
    await reaches(run, "waiting");
    await run.signal("go", "won");
    await take(1, run.updates());
    assert.deepEqual(Object((await reaches(run, "waiting")).waiting_for).until, null);
    await run.signal("end", 1);
    assert.deepEqual(await run.result(), ["won", 1]);
  });

  test("a signal reaches a handler that is busy in another branch", 2, async (room) => {
    async function busy(task: Task) {
      const received = task.receive("go");
      return task.step("long", async () => {
        await setTimeout(500);
        await room.task(task.id).signal("go", "heard");
        return received;
      });
    }
    void room.work({ busy });
    assert.equal(await (await room.submit("busy")).result(), "heard");
  });

  test("RetryLater costs no attempt", 2, async (room) => {
    let calls = 0;
    const call = () => (++calls < 3 ? Promise.reject(new RetryLater(0.4)) : calls);
    void room.work({ ask: (task) => task.step("call", call, { once: true }) });
    assert.equal(await (await room.submit("ask", null, { maxAttempts: 1 })).result(), 3);
  });

  test("a parent that fails of its child looks again", 2, async (room, other) => {
    let mended = false;
    void room.work({
      parent: async (task) => task.waitFor(await task.spawn("child", null, { key: "c" })),
      child: () => (mended ? "well" : Promise.reject(new GiveUp("ill"))),
    });
    const run = await room.submit("parent", null, { taskId: "p", maxAttempts: 1 });
    await assert.rejects(run.result(), /p\/c is dead: ill/);
    mended = true;
    for (const task_id of ["p/c", "p"]) await other.post({ type: "task.retry", task_id });
    assert.equal(await run.result(), "well");
  });

  test("a limit lets in so many at once", 2, async (room, other) => {
    await other.post({ type: "lease.limit", limit: "api", at_once: 1 });
    const second = () => other.limit("api", () => 0, { waitSeconds: 0 });
    await assert.rejects(room.limit("api", second), { code: "held" });
    assert.equal(await room.limit("api", () => "in"), "in");
  });
});
