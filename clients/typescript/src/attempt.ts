// One attempt at a task: its handler, then the end of its steps, then one last message (A9).

import {
  abortable,
  after,
  atMost,
  context,
  ignore,
  Pending,
  Scope,
  type Signal,
  scoped,
  sleep,
} from "./async.js";
import {
  chainOf,
  describe,
  GiveUp,
  LeaseLost,
  NeedsUpgrade,
  Park,
  Refused,
  RetryLater,
  Suspended,
  TimeoutError,
  unsendable,
  ValueLost,
} from "./errors.js";
import type { Holding } from "./holding.js";
import { CLOSE_SECONDS, type Session } from "./session.js";
import { type Fields, fitText, type Grant, type Step, sha256 } from "./wire.js";

const QUIET_SECONDS = 0.25; // a handler that only waits for this long is suspended
const MAX_LISTED = 1000; // in each list of a `task.wait`
const OVERFLOW_SECONDS = 30; // a task that waits for more than that looks again this often
const MAX_LATE_CALLS = 100; // by a handler that has been told to stop

/** What would end one wait. `tasks` must all finish, and the first of them has not. */
export interface Want {
  until?: number;
  tasks?: string[];
  signals?: string[];
  decisions?: string[];
  barriers?: string[];
}

export class Attempt {
  readonly session: Session;
  readonly id: string;
  /** Aborts when the handler must stop: by a loss, a suspension, the time limit or its worker. */
  readonly signal: AbortSignal;
  /** As the room has them. Only the holder writes steps, so the grant and its own log are all. */
  readonly steps: Map<string, Step>;
  readonly running = new Pending();
  readonly leases = new Set<Holding>();
  /** Called with the handler's error, to mend the log before the attempt fails. */
  readonly onFailure: ((error: unknown) => Promise<void>)[] = [];
  readonly #scope: Scope;
  readonly #wants = new Set<Want>();
  #last?: Fields; // set by a suspension or the time limit
  #closed = false;
  #busy = 0;
  #lateCalls = 0;
  #abandon = ignore;
  readonly #abandoned = new Promise<void>((resolve) => {
    this.#abandon = resolve;
  });
  #stopTimer = ignore;

  constructor(
    readonly holding: Holding,
    readonly grant: Grant,
    private readonly stop: AbortSignal,
  ) {
    this.session = holding.session;
    this.id = grant.task_id;
    this.steps = new Map(Object.entries(grant.steps ?? {}));
    this.#scope = new Scope(holding.signal);
    this.#scope.on(stop, () => this.#scope.abort(new Suspended("its worker is stopping")));
    this.signal = this.#scope.signal;
  }

  check(): void {
    if (!this.signal.aborted) this.holding.check();
    this.signal.throwIfAborted();
  }

  /** Throws unless a step, a spawn or a wait may start. */
  checkOpen(): void {
    this.check();
    if (this.#closed) throw new Suspended(`the handler of task ${this.id} has ended`);
  }

  /** Runs one of the handler's calls. A stop rejects them all, also those not yet awaited. */
  call<T>(start: () => Promise<unknown>): Promise<T> {
    // A loop that catches each error and calls again would never let the event loop run.
    if (this.signal.aborted && ++this.#lateCalls > MAX_LATE_CALLS) {
      this.#abandon();
      return new Promise(ignore);
    }
    const promise = start();
    promise.catch(ignore);
    return promise as Promise<T>;
  }

  key(step: string): string {
    const room = this.session.state.room_id ?? this.session.room;
    return sha256(JSON.stringify([room, this.id, step])).slice(0, 32);
  }

  send(fields: Fields) {
    return this.holding.send(fields, true).catch((error) => {
      const full = error instanceof Refused && error.code === "limit_exceeded";
      const most = full && this.steps.size >= 10_000;
      throw most ? new GiveUp(`task ${this.id} has too many steps: spawn children`) : error;
    });
  }

  async log(step: string, status: Step["status"], result?: unknown): Promise<void> {
    const fields = { type: "task.step", task_id: this.id, step, status, result };
    if (status === "succeeded") {
      // A result is sent even after the lease has gone: the room keeps it for the next holder.
      const sent = this.session.persist({ ...fields, token: this.holding.token });
      const verdict = await this.busy(abortable(sent, this.holding.signal));
      if (verdict.code !== "already_succeeded") this.holding.accept(verdict);
    } else {
      await this.send(fields);
    }
    this.steps.set(step, { status, by: this.session.agent, result });
  }

  /** The task is not suspended while `work` is under way. */
  busy<T>(work: Promise<T>): Promise<T> {
    this.#count(1);
    return work.finally(() => this.#count(-1));
  }

  /** Waits for `over`, unless the task is suspended first. Then `want` wakes it. */
  wait<T>(want: Want, signal: Signal, over: (signal: AbortSignal) => Promise<T>): Promise<T> {
    return scoped([this.signal, signal], async (scope) => {
      this.#wants.add(want);
      this.#count(0);
      try {
        const result = await context.run({}, over, scope.signal);
        this.checkOpen();
        return result;
      } finally {
        this.#wants.delete(want);
        this.#count(0);
      }
    });
  }

  /** Waits until that time on the log's clock, without a worker if it is far off. */
  async sleepUntil(until: number, signal?: Signal): Promise<void> {
    const left = () => (until - this.session.gateway.time()) / 1000;
    if (left() > 0) await this.wait({ until }, signal, (over) => sleep(left(), over));
  }

  #count(change: number): void {
    this.#busy += change;
    this.#stopTimer();
    if (this.#wants.size && !this.#busy && !this.#closed) {
      this.#stopTimer = after(QUIET_SECONDS, () => this.#suspend());
    }
  }

  /** One message covers every wait. It may wake the task too early, but never too late. */
  #suspend(): void {
    const wants = [...this.#wants];
    const sets = wants.flatMap((want) => (want.tasks ? [want.tasks] : []));
    // No set of tasks has finished before a part of it has, so the part can stand for it.
    const share = sets.length > 1 ? 1 : MAX_LISTED;
    const wait: Fields = { type: "task.wait", quorum: sets.length > 1 ? 1 : undefined };
    let until = Math.min(...wants.map((want) => want.until ?? Infinity));
    for (const kind of ["tasks", "signals", "decisions", "barriers"] as const) {
      const names = [...new Set(wants.flatMap((want) => want[kind]?.slice(0, share) ?? []))];
      if (names.length) wait[kind] = names.slice(0, MAX_LISTED);
      if (names.length > MAX_LISTED) {
        until = Math.min(until, this.session.gateway.time() + OVERFLOW_SECONDS * 1000);
      }
    }
    if (until < Infinity) wait.until = new Date(until).toISOString();
    this.#interrupt(new Suspended(`task ${this.id} waits, and gives up its worker`), wait);
  }

  #interrupt(reason: Error, last: Fields): void {
    if (!this.signal.aborted) this.#last = last;
    this.#scope.abort(reason);
  }

  /** Runs the handler and reports. If it reports nothing, the caller's release hands it back. */
  async run(handler: () => unknown, timeLimitSeconds: number): Promise<void> {
    this.#scope.after(timeLimitSeconds, () => {
      const error = `it ran past its time limit of ${timeLimitSeconds} s`;
      this.#interrupt(new TimeoutError(error), { type: "task.fail", error });
    });
    const handled = context.run({ attempt: this }, () => this.#handle(handler));
    const outcome = await abortable(handled, this.signal).catch(ignore);
    if (!outcome && this.signal.reason instanceof LeaseLost && !this.session.signal.aborted) {
      console.warn(`roomlog: ${this.signal.reason.message}`);
    }
    this.#scope.abort(new Suspended(`the handler of task ${this.id} has ended`));
    this.#scope.close();
    // Code cannot be stopped from outside, so what ignores its signal is waited for only so long.
    const stops = [this.stop, this.session.signal];
    const givenUp = this.#abandoned.then(() => this.running.settled());
    await atMost(this.holding.length, Promise.race([handled, givenUp]), ...stops);
    if (stops.some((stop) => stop.aborted)) await atMost(CLOSE_SECONDS / 2, handled);
    await Promise.all([...this.leases].map((lease) => lease.release()));
    const last = outcome ?? (this.holding.signal.aborted ? undefined : this.#last);
    if (!last) return;
    const reported = this.#report(last);
    await atMost(Infinity, reported, this.holding.signal);
    await atMost(CLOSE_SECONDS, reported);
  }

  /** The last message that the handler's end calls for, once its steps have ended too. */
  async #handle(handler: () => unknown): Promise<Fields | undefined> {
    let thrown: { error: unknown } | undefined;
    let result: unknown;
    try {
      result = await handler();
    } catch (error) {
      thrown = { error };
    }
    this.#closed = true;
    this.#stopTimer();
    await this.running.settled();
    // What a handler returns or throws once it is told to stop is how it gave up.
    if (this.signal.aborted) return undefined;
    if (!thrown) return { type: "task.complete", result };
    let { error } = thrown;
    try {
      this.check();
      if (error instanceof RetryLater) {
        await this.session.needProtocol2("RetryLater");
        return { type: "task.wait", seconds: error.seconds };
      }
      for (const mend of this.onFailure) await mend(error);
    } catch (other) {
      if (this.signal.aborted) return undefined;
      if (other instanceof Park || other instanceof NeedsUpgrade) error = other;
    }
    const causes = [...chainOf(error)].map(describe).join(", caused by ");
    const fail = { type: "task.fail", error: fitText(causes) };
    if (error instanceof Park || error instanceof ValueLost) {
      return { ...fail, error: fitText(error.message), park: true };
    }
    if (error instanceof GiveUp || error instanceof NeedsUpgrade) {
      return { ...fail, error: fitText(error.message), retry: false };
    }
    console.warn(`roomlog: task ${JSON.stringify(this.id)} failed:`, error);
    return fail;
  }

  async #report(last: Fields): Promise<void> {
    let failure: Fields;
    try {
      const verdict = await this.holding.report({ ...last, task_id: this.id });
      if (verdict.ok || verdict.code === "stale_token") return;
      failure = { error: fitText(verdict.detail ?? verdict.code) };
    } catch (error) {
      // Handing it back at no cost would repeat the work for ever.
      const text = fitText(`its ${last.type} cannot be sent: ${describe(error)}`);
      failure = { error: text, retry: !unsendable(error) };
    }
    await this.holding.report({ type: "task.fail", task_id: this.id, ...failure });
  }
}
