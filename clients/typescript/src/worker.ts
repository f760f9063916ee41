// A worker pool: claims tasks, runs a handler on each once it is granted, and drains (A1, A7).

import { atMost, checkSeconds, ignore, now, Pending, Scope, sleep } from "./async.js";
import { Attempt } from "./attempt.js";
import { OutcomeUnknown, ValueLost } from "./errors.js";
import { Holding } from "./holding.js";
import type { Room } from "./room.js";
import type { Session } from "./session.js";
import { type AnyHandler, Task } from "./task.js";
import type { Entry, Grant, TaskStatus, Verdict } from "./wire.js";

export interface WorkOptions {
  /** How many tasks run at once: 1 by default. */
  concurrency?: number;
  /** By default, those given to `join`. */
  capabilities?: readonly string[];
  /** 30 by default. */
  leaseSeconds?: number;
  /** An attempt that runs longer is aborted, and fails: 3,600 by default. */
  timeLimitSeconds?: number;
  /** Return once this many tasks have been run. */
  maxTasks?: number;
  /** Return once there has been no task for this long. */
  idleSeconds?: number;
  /** Once it aborts, take no more tasks, and return when the running ones have ended. */
  stop?: AbortSignal;
  /** This long after `stop`, abort those and hand them back with their attempt refunded. */
  graceSeconds?: number;
}

const NEWS = "task.open,lease.released,lease.lapsed,lease.revoked,request.*";

/** @internal */
export async function work(
  room: Room,
  session: Session,
  handlers: AnyHandler | Record<string, AnyHandler>,
  options: WorkOptions,
): Promise<number> {
  const { concurrency = 1, leaseSeconds = 30, timeLimitSeconds = 3600, stop } = options;
  const { maxTasks = Infinity, idleSeconds = Infinity, graceSeconds = Infinity } = options;
  checkSeconds({ leaseSeconds, timeLimitSeconds, idleSeconds, graceSeconds });
  if (!(Number.isInteger(concurrency) && concurrency >= 1 && maxTasks >= 1)) {
    throw new RangeError("concurrency and maxTasks must be whole numbers, 1 or more");
  }
  const byName = new Map(
    typeof handlers === "function" ? [["", handlers]] : Object.entries(handlers),
  );
  if (Array.isArray(handlers) || !byName.size || [...byName.values()].some((h) => !h?.call)) {
    throw new TypeError("work takes a function, or an object of functions by the tasks' names");
  }
  const { gateway } = session;
  const names = typeof handlers === "function" ? [] : [...byName.keys()];
  if (names.length) await session.needProtocol2("a pool of named handlers");
  const pool = { names, capabilities: [options.capabilities ?? session.capabilities].flat() };
  const claim = {
    type: "task.claim",
    lease_seconds: leaseSeconds,
    capabilities: pool.capabilities,
    names: names.length ? names : undefined,
  };

  const claiming = new Scope(session.signal, stop);
  const call = { signal: claiming.signal, forever: true };
  const running = new Scope();
  running.on(stop, () => running.after(graceSeconds, () => running.abort()));
  const slots = new Pending();
  let [busy, ungranted, started, idleSince] = [0, 0, 0, now()];
  let failure: unknown;
  let byId: string[] = [];
  let wake = ignore;
  let served: string[] = []; // the names that live workers take
  let namedTasks: "unchecked" | "checked" | "ignored" = names.length ? "ignored" : "unchecked";

  function fail(error: unknown): void {
    if (error instanceof OutcomeUnknown || error instanceof ValueLost) return; // the pool goes on
    if (!claiming.signal.aborted) failure = error;
    claiming.abort();
  }

  function hear(entry?: Entry): void {
    const frees = entry?.verdict.events?.some((e) => e.type === "task.open" || e.resources);
    if (frees ?? true) wake();
    const isNew = typeof entry?.name === "string" && !served.includes(entry.name);
    if (isNew && namedTasks === "checked") namedTasks = "unchecked";
  }

  async function openTasks(): Promise<TaskStatus[]> {
    return (await gateway.get<{ tasks: TaskStatus[] }>("tasks", { state: "open" }, call)).tasks;
  }

  /** `submit("f")` beside `work(f)`, where `work({ f })` was meant, would wait in silence. */
  async function warnOfNamedTasks(): Promise<void> {
    namedTasks = "checked";
    const members = Object.values((await gateway.state(call)).members).filter(({ live }) => live);
    served = [...members, ...session.pools].flatMap((each) => each.names ?? []);
    const task = (await openTasks()).find(({ name }) => name && !served.includes(name));
    if (!task) return;
    namedTasks = "ignored";
    const name = JSON.stringify(task.name);
    console.warn(
      `roomlog: a task called ${name} is open, but a lone handler takes only tasks with no name: ` +
        `pass it by name, as in work({ ${name}: handler })`,
    );
  }

  async function serve(holding: Holding, verdict: Verdict, wanted: Scope): Promise<void> {
    try {
      const granted = await holding.granted().catch(fail);
      ungranted--;
      wanted.close();
      if (granted) {
        const grant = (
          holding.task ? { ...holding.task, attempt: holding.task.attempts } : verdict
        ) as Grant;
        const attempt = new Attempt(holding, grant, running.signal);
        const task = new Task<never>(room, attempt, grant);
        started++;
        await attempt.run(() => byName.get(grant.name ?? "")?.(task), timeLimitSeconds);
        idleSince = now();
      } else if (!holding.token && session.state.protocol === 1) {
        // There, a task whose producer never acks stays first in line (section 15).
        byId = (await openTasks())
          .map((task) => task.task_id)
          .filter((id) => id !== verdict.task_id);
      }
    } catch (error) {
      fail(error);
    } finally {
      await holding.release();
      busy--;
      wake();
    }
  }

  /** Whether there may be more to claim at once. */
  async function claimOne(): Promise<boolean> {
    const wanted = new Scope(claiming.signal); // until the handler starts
    const holding = new Holding(session, "task", "a claim", wanted.signal);
    const task_id = byId.shift();
    const verdict = await holding.request({ ...claim, task_id }, true).catch(fail);
    if (verdict?.ok) {
      busy++;
      ungranted++;
      void slots.add(session.holders.add(serve(holding, verdict, wanted)));
    } else {
      if (verdict?.code === "limit_exceeded") console.warn(`roomlog: no claim: ${verdict.detail}`);
      wanted.close();
      void holding.release();
    }
    return !verdict || verdict.ok || task_id !== undefined;
  }

  session.pools.add(pool);
  void session.heartbeat();
  gateway.watch({ after: gateway.lastId, type: NEWS }, { ...call, urgent: true }, hear).catch(fail);
  for (let misses = 0; !claiming.signal.aborted && started < maxTasks; ) {
    const news = new Promise<void>((resolve) => {
      wake = resolve;
    });
    // The right of way ends with no event, so it also asks now and then (T17).
    let patience = 3 * session.state.heartbeat_seconds;
    if (busy < concurrency && started + ungranted < maxTasks) {
      misses = (await claimOne()) ? 0 : misses + 1;
      if (!misses) continue;
      if (namedTasks === "unchecked") await warnOfNamedTasks().catch(fail);
      const idleLeft = busy ? Infinity : idleSince + idleSeconds - now();
      if (idleLeft <= 0) break;
      patience = Math.min(patience, idleLeft);
      // In a room that is busy with other workers' tasks, each miss is an entry in the log.
      await sleep(Math.min(0.01 * 2 ** misses, 1) * Math.random(), claiming.signal).catch(ignore);
    }
    await atMost(patience, news, claiming.signal);
  }
  claiming.abort();
  await slots.settled();
  for (const scope of [claiming, running]) scope.close();
  session.pools.delete(pool);
  await atMost(1, session.heartbeat());
  if (session.signal.aborted) session.unlessLeft(session.signal.reason);
  else if (failure) throw failure;
  return started;
}
