// A handler's waits, and the steps that make them end the same way on replay (section 14).

import { setImmediate } from "node:timers/promises";
import { checkSeconds, context, Pending, type Signal, scoped } from "./async.js";
import type { Attempt } from "./attempt.js";
import { type Branches, Counter } from "./branches.js";
import {
  BarrierAborted,
  chainOf,
  DecisionFailed,
  describe,
  GiveUp,
  TaskFailed,
  TimeoutError,
  tolerate,
} from "./errors.js";
import { type Barrier, Decision, type TaskHandle } from "./handles.js";
import { copy } from "./json.js";
import { type Entry, FINISHED, fitLabel, type Step, type TaskStatus } from "./wire.js";

export class Waits {
  readonly #counts = new Counter();
  readonly #errors = new Map<string, Error>(); // given to the handler, by step
  readonly #notActedOn = new Set<string>(); // failed tasks, since the last step, spawn or wait
  readonly #replays = new Pending();

  constructor(
    private readonly attempt: Attempt,
    private readonly branches: Branches,
  ) {
    // The outcomes that an attempt fails of are dropped, so that the next one looks again.
    attempt.onFailure.push(async (error) => {
      for (const [step, given] of this.#errors) {
        const failedOfIt = chainOf(error).has(given) || this.#notActedOn.has(step);
        if (failedOfIt) await attempt.log(step, "failed", describe(given));
      }
    });
  }

  /** The handler has reached a step, a spawn or a wait, so what it has seen binds it. */
  wentOn(): void {
    this.#notActedOn.clear();
  }

  /** The handler is at a spawn or a wait, which keeps it on its branch like a step. */
  async reach(name: string, isNew: boolean): Promise<void> {
    this.attempt.checkOpen();
    await this.attempt.session.needProtocol2("a child or a durable wait");
    this.wentOn();
    await this.branches.reach(name, isNew);
    await this.branches.goOnTo(name);
  }

  async sleep(name: string, seconds: number, signal: Signal): Promise<void> {
    checkSeconds({ seconds: seconds ?? Number.NaN });
    const step = this.#name("sleep", name);
    if (await this.#enter(step, signal)) return;
    await this.attempt.sleepUntil(await this.#timer(step, seconds), signal);
    await this.#log(step, signal, "succeeded");
  }

  async receive(name: string, withinSeconds: number | undefined, signal: Signal) {
    checkSeconds({ withinSeconds });
    const { attempt } = this;
    const { gateway } = attempt.session;
    const step = this.#name("signal", name);
    let outcome = await this.#enter(step, signal);
    while (!outcome) {
      signal?.throwIfAborted();
      const after = gateway.lastId;
      const receive = { type: "task.receive", task_id: attempt.id, signal: name, step };
      const answer = await attempt.send(receive).catch(tolerate("no_signal"));
      outcome = answer instanceof Error ? undefined : answer.steps?.[step];
      if (outcome) {
        attempt.steps.set(step, outcome);
        break;
      }
      const until = withinSeconds == null ? undefined : await this.#timer(step, withinSeconds);
      if (until && until <= gateway.time()) {
        outcome = await this.#log(step, signal, "failed", { state: "timed_out" });
      } else {
        const want = { signals: [name], until };
        await attempt.wait(want, signal, (over) => this.#signalled(after, until, over));
      }
    }
    if (outcome.status === "succeeded") return copy(outcome.result);
    throw this.#give(step, new TimeoutError(`task ${attempt.id} got no signal ${name} in time`));
  }

  /** Returns once the task may have been sent a signal, or at `until`. */
  #signalled(after: string, until: number | undefined, signal: AbortSignal): Promise<void> {
    const { gateway } = this.attempt.session;
    return scoped([signal], async (scope) => {
      const done = () => scope.abort(scope);
      if (until) scope.after((until - gateway.time()) / 1000, done);
      const hear = (entry?: Entry) => (!entry || entry.task_id === this.attempt.id) && done();
      const news = { after, type: "task.signal" };
      await gateway.watch(news, { signal: scope.signal }, hear).catch((error) => {
        if (error !== scope) throw error;
      });
    });
  }

  async gather(tasks: TaskHandle[], returnExceptions: boolean, signal: Signal) {
    const { attempt } = this;
    if (tasks.some(({ id }) => id === attempt.id || id === attempt.grant.parent)) {
      throw new GiveUp(`task ${attempt.id} cannot wait for itself, or a task that it is part of`);
    }
    let listed = tasks.map((task) => ({ task, step: this.#name("task", task.id) }));
    if (!listed[0]) return [];
    const done = fitLabel(`done:${listed[0].step}`);
    const replay = await this.#enter(done, signal);
    const failed = listed.findIndex(({ step }) => this.#outcome(step)?.status === "failed");
    // Those after the first failure may have been retried since.
    if (failed >= 0 && !returnExceptions) listed = listed.slice(0, failed + 1);
    const unknown = listed.filter(({ step }) => !this.#outcome(step)).map(({ task }) => task);
    const ending = this.#ends(unknown, signal);
    const ends = await (replay ? this.#replays.add(ending) : ending);
    const results: unknown[] = [];
    for (const { task, step } of listed) {
      let outcome: Pick<Step, "status" | "result"> | undefined = this.#outcome(step);
      if (!outcome) {
        const { state, error, result, parent } = ends.get(task.id) as TaskStatus;
        if (state !== "completed")
          outcome = await this.#log(step, signal, "failed", { state, error });
        // A child's success is final, and is remembered for as long as its parent needs it.
        else if (parent === attempt.id) outcome = { status: "succeeded", result };
        else outcome = await this.#log(step, signal, "succeeded", result);
      }
      if (outcome.status === "succeeded") {
        results.push(outcome.result ?? null);
        continue;
      }
      const { state, error = null } = outcome.result as TaskStatus;
      results.push(this.#give(step, new TaskFailed(task.id, state, error)));
      this.#notActedOn.add(step);
      if (!returnExceptions) break;
    }
    if (!replay) await this.#log(done, signal, "succeeded");
    if (!returnExceptions && results.at(-1) instanceof TaskFailed) throw results.at(-1);
    return results;
  }

  async #ends(tasks: TaskHandle[], signal: Signal): Promise<Map<string, TaskStatus>> {
    const ends = new Map<string, TaskStatus>();
    for (const [index, task] of tasks.entries()) {
      this.attempt.checkOpen();
      let status = await task.look(signal);
      if (!FINISHED.includes(status.state)) {
        const want = { tasks: tasks.slice(index).map(({ id }) => id) };
        status = await this.attempt.wait(want, signal, (over) => task.until(FINISHED, over));
      }
      ends.set(task.id, status);
    }
    return ends;
  }

  async waitFor(what: Decision | Barrier, signal: Signal): Promise<unknown> {
    const vote = what instanceof Decision;
    const [kind, name] = vote ? ["decision", what.id] : ["barrier", what.phase];
    const [good, bad] = vote ? ["committed", "failed"] : ["released", "aborted"];
    const step = this.#name(kind, name);
    let outcome = await this.#enter(step, signal);
    if (!outcome) {
      let status: Record<string, unknown> = await what.look(signal);
      if (status.state !== good && status.state !== bad) {
        const ended = async (over: AbortSignal): Promise<typeof status> =>
          what.until([good, bad], over);
        status = await this.attempt.wait({ [`${kind}s`]: [name] }, signal, ended);
      }
      const result = vote ? status.choice : { arrived: status.arrived, dropped: status.missing };
      outcome = await (status.state === good
        ? this.#log(step, signal, "succeeded", result)
        : this.#log(step, signal, "failed", { state: bad }));
    }
    if (outcome.status === "succeeded") return copy(outcome.result);
    const text = vote ? `proposal ${name} failed` : `barrier ${name} was aborted`;
    throw this.#give(step, new (vote ? DecisionFailed : BarrierAborted)(text));
  }

  #name(kind: string, name: string): string {
    return fitLabel(`${kind}:${this.#counts.add(`${kind}:${name}`)}:${name}`);
  }

  /** The outcome that an earlier attempt logged, if one did. */
  async #enter(step: string, signal: Signal): Promise<Step | undefined> {
    const inside = context.getStore()?.step;
    if (inside) throw new GiveUp(`step ${inside} cannot wait: wait in the handler, between steps`);
    await this.reach(step, false);
    // In a race, the branch that won before replays first, and aborts this one in time.
    while (!this.#outcome(step)) {
      await setImmediate();
      if (!this.#replays.size) break;
      await this.#replays.settled();
    }
    signal?.throwIfAborted();
    return this.#outcome(step);
  }

  #outcome(name: string): Step | undefined {
    const step = this.attempt.steps.get(name);
    const failed = step?.status === "failed" && "state" in Object(step.result);
    return failed || step?.status === "succeeded" ? step : undefined;
  }

  async #log(step: string, signal: Signal, status: Step["status"], result?: unknown) {
    this.attempt.checkOpen();
    signal?.throwIfAborted();
    await this.attempt.log(step, status, result);
    return this.attempt.steps.get(step) as Step;
  }

  /** When the timer of `step` ends: as it was first logged. */
  async #timer(step: string, seconds: number): Promise<number> {
    const name = fitLabel(`timer:${step}`);
    const until = this.attempt.session.gateway.timeIn(seconds);
    const timer = this.#outcome(name) ?? (await this.#log(name, undefined, "succeeded", until));
    return Date.parse(String(timer.result)) + 1; // a Date drops the microseconds
  }

  #give(step: string, error: Error): Error {
    this.#errors.set(step, error);
    return error;
  }
}
