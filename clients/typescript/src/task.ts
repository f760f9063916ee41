// A task as its handler sees it.

import { context } from "./async.js";
import type { Attempt } from "./attempt.js";
import { GiveUp, type TaskFailed, tolerate, unlessNotFound, unsendable } from "./errors.js";
import {
  type Abortable,
  type Barrier,
  type Decision,
  type Passage,
  TaskHandle,
} from "./handles.js";
import type { Json } from "./json.js";
import { announcement, type LeaseHandle, type TaskOptions } from "./operations.js";
import type { Room } from "./room.js";
import { Steps } from "./steps.js";
import { Waits } from "./waits.js";
import { fitLabel, type Grant } from "./wire.js";

/** What it returns completes the task, and what it throws fails the attempt. */
export type Handler<Payload = unknown, Result = unknown> = (
  task: Task<Payload>,
) => Result | Promise<Result>;

/** As a method's parameter it fits a handler of any payload, and is `unknown` where none is named. */
export type AnyHandler = { handle(task: Task): unknown }["handle"];

/** Refuses each handler whose payload or result is not JSON. */
export type JsonHandlers<Handlers> = Handlers extends (task: Task<infer Payload>) => infer Result
  ? Json<Payload> & Json<Awaited<Result>>
  : { [Name in keyof Handlers]: JsonHandlers<Handlers[Name]> };

export interface StepOptions<Result> {
  /** If an earlier attempt may have had the effect, park the task for a person. */
  once?: boolean;
  /** Asked in that case instead: gives the result if the effect happened, and null if not. */
  reconcile?: (key: string) => Found<Result> | Promise<Found<Result>>;
}
type Found<Result> = Result | null | undefined | false;

/** JSON has no `undefined`. */
// biome-ignore lint/suspicious/noConfusingVoidType: an effect may return nothing
type Logged<Result> = Result extends undefined | void ? null : Result;

/** The `[]` makes the compiler read a list that is written out as a tuple. */
type Handles = Iterable<TaskHandle> | [];
type ResultOf<Handle> = Handle extends TaskHandle<infer Result> ? Result : never;
type Results<Tasks, Failure = never> = Tasks extends readonly unknown[]
  ? { -readonly [Index in keyof Tasks]: ResultOf<Tasks[Index]> | Failure }
  : (ResultOf<Tasks extends Iterable<infer Handle> ? Handle : never> | Failure)[];

/**
 * One attempt at a task. A task that waits gives up its worker, and later runs from the top: its
 * steps, spawns and waits then replay.
 */
export class Task<Payload = unknown> implements LeaseHandle {
  readonly room: Room;
  readonly id: string;
  readonly name: string | null;
  readonly parent: string | null;
  readonly payload: Payload;
  readonly meta: unknown;
  /** From 1. */
  readonly attempt: number;
  readonly resources: readonly string[];
  readonly requiredSteps: readonly string[];
  readonly token: number;
  readonly #attempt: Attempt;
  readonly #steps: Steps;
  readonly #waits: Waits;
  readonly #keys = new Set<string>();
  #emitted = 0;

  /** @internal */
  constructor(room: Room, attempt: Attempt, grant: Grant) {
    this.room = room;
    this.id = grant.task_id;
    this.name = grant.name ?? null;
    this.parent = grant.parent ?? null;
    this.payload = (grant.payload ?? null) as Payload;
    this.meta = grant.meta ?? null;
    this.attempt = grant.attempt ?? 1;
    this.resources = grant.resources ?? [];
    this.requiredSteps = grant.required_steps ?? [];
    this.token = attempt.holding.token;
    this.#attempt = attempt;
    this.#steps = new Steps(attempt);
    this.#waits = new Waits(attempt, this.#steps.branches);
  }

  get signal(): AbortSignal {
    this.#attempt.holding.expire();
    return this.#attempt.signal;
  }

  check(): void {
    this.#attempt.check();
  }

  /** An idempotency key for an outside service: the same on every attempt at this step. */
  key(step: string): string {
    return this.#attempt.key(step);
  }

  /** Logs the start, runs `effect(key)`, and logs its result. One that succeeded is not run again. */
  step<Result extends Json<Result>>(
    name: string,
    effect: (key: string) => Result | Promise<Result>,
    options: StepOptions<Result> = {},
  ): Promise<Logged<Result>> {
    this.#waits.wentOn();
    return this.#attempt.call(() => this.#steps.run(name, effect, options));
  }

  /** Submits a child. `key` tells it from its siblings, and gives the same child on replay. */
  spawn<Payload extends Json<Payload>, Result = unknown>(
    name: string,
    payload: Payload,
    options: TaskOptions & { key: string | number },
  ): Promise<TaskHandle<Result>> {
    return this.#attempt.call(() => this.#spawn(name, payload, options));
  }

  async #spawn(name: string, payload: unknown, options: TaskOptions & { key: string | number }) {
    const attempt = this.#attempt;
    const key = Number.isSafeInteger(options?.key) ? String(options.key) : options?.key;
    if (!key || typeof key !== "string")
      throw new GiveUp("a child's key is text or a whole number");
    if (this.#keys.has(key)) throw new GiveUp(`task ${this.id} spawns two children as ${key}`);
    if (!context.getStore()?.step) this.#keys.add(key); // an effect can run twice in one attempt
    const escaped = key.replaceAll("%", "%25").replaceAll("/", "%2F");
    const child = this.room.task(fitLabel(`${this.id}/${escaped}`));
    try {
      const known = await child.look(this.signal).catch(unlessNotFound);
      if (known && (known.parent !== this.id || known.name !== name)) {
        throw new GiveUp(`another task has the id ${child.id}: give this child another key`);
      }
      await this.#waits.reach(fitLabel(`spawn:${key}`), !known);
      if (known) return child;
      const fields = announcement(attempt.session.gateway, payload, options);
      await attempt.send({ ...fields, task_id: child.id, name, parent: this.id });
      return child;
    } catch (error) {
      this.#keys.delete(key);
      throw unsendable(error) ? new GiveUp(`child ${child.id} cannot be spawned: ${error}`) : error;
    }
  }

  /** Waits until all of `tasks` have finished. Then the first that failed throws `TaskFailed`. */
  gather<Tasks extends Handles>(
    tasks: Tasks,
    options?: Abortable & { returnExceptions?: false },
  ): Promise<Results<Tasks>>;
  /** With `returnExceptions`, each `TaskFailed` takes its task's place in the list. */
  gather<Tasks extends Handles>(
    tasks: Tasks,
    options: Abortable & { returnExceptions: boolean },
  ): Promise<Results<Tasks, TaskFailed>>;
  gather(tasks: Iterable<TaskHandle>, options: Abortable & { returnExceptions?: boolean } = {}) {
    const listed = [...tasks];
    if (!listed.every((task) => task instanceof TaskHandle)) {
      throw new GiveUp("gather takes tasks' handles, such as `await task.spawn()` gives");
    }
    return this.#attempt.call(() =>
      this.#waits.gather(listed, options.returnExceptions ?? false, options.signal),
    );
  }

  /** As `what.result()`, but it holds no worker, and ends the same way on replay. */
  waitFor<Result>(what: TaskHandle<Result>, options?: Abortable): Promise<Result>;
  waitFor(what: Decision, options?: Abortable): Promise<string>;
  waitFor(what: Barrier, options?: Abortable): Promise<Passage>;
  waitFor(what: TaskHandle | Decision | Barrier, { signal }: Abortable = {}) {
    if (!(what instanceof TaskHandle))
      return this.#attempt.call(() => this.#waits.waitFor(what, signal));
    return this.#attempt.call(() => this.gather([what], { signal }).then(([result]) => result));
  }

  /** Waits, without a worker, until `seconds` after this sleep was first reached. */
  sleep(name: string, seconds: number, { signal }: Abortable = {}): Promise<void> {
    return this.#attempt.call(() => this.#waits.sleep(name, seconds, signal));
  }

  /** Waits, without a worker, for the next signal called `name`, or throws `TimeoutError`. */
  receive<Value = unknown>(
    name: string,
    { withinSeconds, signal }: Abortable & { withinSeconds?: number } = {},
  ): Promise<Value> {
    return this.#attempt.call(() => this.#waits.receive(name, withinSeconds, signal));
  }

  /** Reports progress to readers of `updates()`. They get it once, however often it is replayed. */
  emit<Update extends Json<Update>>(update: Update): Promise<void> {
    return this.#attempt.call(() => this.#attempt.running.add(this.#emit(update)));
  }

  async #emit(update: unknown): Promise<void> {
    const inStep = context.getStore()?.step !== undefined;
    if (inStep) this.check();
    else this.#attempt.checkOpen();
    // An effect does not replay, so it would put the count out.
    const sequence = inStep ? undefined : ++this.#emitted;
    const fields = { type: "task.update", task_id: this.id, payload: update, sequence };
    await this.#attempt.send(fields).catch(tolerate("already_exists"));
  }
}
