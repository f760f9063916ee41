// A task, a decision and a barrier, as anyone who waits for one sees it.

import { BarrierAborted, DecisionFailed, Refused, TaskFailed, tolerate } from "./errors.js";
import { type Gateway, pathOf } from "./gateway.js";
import type { Json } from "./json.js";
import type { BarrierStatus, DecisionStatus, Fields, TaskStatus, Verdict } from "./wire.js";
import { FINISHED } from "./wire.js";

/** Posts a message, and throws if it is refused. A leader's adds its epoch and token. */
export type Send = (fields: Fields) => Promise<Verdict>;

export interface Abortable {
  /** Gives up the wait, which then throws the signal's reason. */
  signal?: AbortSignal;
}

/** What a handler gave to `emit`. Pass its `id` to `updates` as `after` to go on from it. */
export interface Update<Payload = unknown> {
  id: string;
  ts: string;
  payload: Payload;
}

/** A released barrier: who `arrived`, each with its payload, and who was `dropped`. */
export interface Passage {
  arrived: Record<string, unknown>;
  dropped: string[];
}

class Handle<Status extends { state: string }> {
  /** @internal */
  constructor(
    /** @internal */ protected readonly gateway: Gateway,
    /** @internal */ protected readonly send: Send,
    /** @internal */ protected readonly path: string,
  ) {}

  /** How it stands. Throws `NotFound` if the room does not know it. */
  status(): Promise<Status> {
    return this.gateway.get(this.path);
  }

  /** @internal As `status`, but it rides out any outage. */
  look(signal?: AbortSignal): Promise<Status> {
    return this.gateway.get(this.path, {}, { signal, forever: true });
  }

  /** @internal */
  until(states: string[], signal?: AbortSignal): Promise<Status> {
    return this.gateway.until<Status>(this.path, states, signal);
  }
}

export class TaskHandle<Result = unknown> extends Handle<TaskStatus> {
  readonly id: string;

  /** @internal */
  constructor(gateway: Gateway, send: Send, id: string) {
    super(gateway, send, pathOf("tasks", id));
    this.id = id;
  }

  /** Waits for the result. Throws `TaskFailed` if the task dies, expires or is cancelled. */
  async result({ signal }: Abortable = {}): Promise<Result> {
    let status = await this.until([...FINISHED, "parked"], signal);
    if (!FINISHED.includes(status.state)) {
      const [id, why] = [this.id, status.error].map((text) => JSON.stringify(text));
      console.warn(`roomlog: task ${id} waits for a person: ${why}`);
      status = await this.until(FINISHED, signal);
    }
    const { state, result, error } = status;
    if (state !== "completed") throw new TaskFailed(this.id, state, error);
    return result as Result;
  }

  /** Leaves `payload` for the task's `receive(name)`. Signals are kept in order until then. */
  async signal<Payload extends Json<Payload>>(name: string, payload?: Payload): Promise<void> {
    await this.send({ type: "task.signal", task_id: this.id, signal: name, payload });
  }

  /**
   * Each thing that the task emits, from its start or after that update's id, until it ends.
   * Throws `Trimmed` if a compaction may have taken some.
   */
  async *updates<Payload = unknown>(
    options: Abortable & { after?: string } = {},
  ): AsyncGenerator<Update<Payload>, void> {
    const { after, signal } = options;
    const path = pathOf("updates", this.id);
    for await (const page of this.gateway.pages(path, { after }, { signal })) {
      for (const { id, ts, payload = null } of page.messages) {
        yield { id, ts, payload: payload as Payload };
      }
      if (!page.more && FINISHED.includes(page.state ?? "")) return;
    }
  }

  /** Stops the task and its descendants, and interrupts their workers. */
  async cancel(reason?: string): Promise<void> {
    await this.send({ type: "task.cancel", task_id: this.id, reason });
  }
}

export class Decision extends Handle<DecisionStatus> {
  readonly id: string;
  readonly #agent: string;

  /** @internal */
  constructor(gateway: Gateway, send: Send, id: string, agent: string) {
    super(gateway, send, pathOf("decisions", id));
    this.id = id;
    this.#agent = agent;
  }

  /** Casting the same vote again, as a restarted agent may, is harmless. */
  async vote(choice: string): Promise<void> {
    const vote = { type: "decision.vote", proposal_id: this.id, choice };
    const answer = await this.send(vote).catch(tolerate("already_voted"));
    if (answer instanceof Refused && (await this.status()).votes[this.#agent] !== choice) {
      throw answer;
    }
  }

  /** Waits for a quorum, makes its choice final and returns it. For `commit: "proposer"`. */
  async commit({ signal }: Abortable = {}): Promise<string> {
    if ((await this.until(["locked", "committed", "failed"], signal)).state === "locked") {
      const commit = { type: "decision.commit", proposal_id: this.id };
      await this.send(commit).catch(tolerate("already_decided"));
    }
    return this.result({ signal });
  }

  /** Waits for the committed choice. Throws `DecisionFailed` if there is none in time. */
  async result({ signal }: Abortable = {}): Promise<string> {
    const { choice } = await this.until(["committed", "failed"], signal);
    if (choice === null) throw new DecisionFailed(`proposal ${this.id} failed`);
    return choice;
  }
}

export class Barrier extends Handle<BarrierStatus> {
  readonly phase: string;

  /** @internal */
  constructor(gateway: Gateway, send: Send, phase: string) {
    super(gateway, send, pathOf("barriers", phase));
    this.phase = phase;
  }

  /**
   * Waits for the barrier to open, checks in, and waits for it to release.
   * Throws `Refused`, with the code `dropped`, if it has released without this agent.
   */
  async checkin<Payload extends Json<Payload>>(
    payload?: Payload,
    { signal }: Abortable = {},
  ): Promise<Passage> {
    await this.until(["open", "escalated", "released", "aborted"], signal);
    await this.send({ type: "barrier.checkin", phase: this.phase, payload });
    return this.result({ signal });
  }

  /** Waits for the release without checking in. An escalated barrier waits for a person. */
  async result({ signal }: Abortable = {}): Promise<Passage> {
    const { state, arrived, missing } = await this.until(["released", "aborted"], signal);
    if (state === "aborted") throw new BarrierAborted(`barrier ${this.phase} was aborted`);
    return { arrived, dropped: missing };
  }
}
