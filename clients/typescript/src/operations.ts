// What a member and a coordinator can both do.

import { randomUUID } from "node:crypto";
import { isDeepStrictEqual } from "node:util";
import { checkSeconds, sleep } from "./async.js";
import { LeaseLost, Refused, tolerate } from "./errors.js";
import { type Gateway, pathOf } from "./gateway.js";
import { Barrier, Decision, type Send, TaskHandle } from "./handles.js";
import type { Holding } from "./holding.js";
import { copy, type Json } from "./json.js";
import type { Session } from "./session.js";
import { type Fields, RESERVED, resourceNames } from "./wire.js";

/** What a `Lease`, a `Task` and a `Leader` share. */
export interface LeaseHandle {
  /** Fences outside writes: it is higher than that of every earlier holder. */
  readonly token: number;
  /** Aborts when the holder must stop. Pass it to whatever the holder waits for. */
  readonly signal: AbortSignal;
  /** Throws unless this is still held. It does no I/O, and sees through a blocked event loop. */
  check(): void;
}

export interface Lease extends LeaseHandle {
  readonly resources: readonly string[];
  readonly mode: "exclusive" | "shared";
}

export interface TaskOptions {
  /** From -1000 to 1000. Higher runs first. */
  priority?: number;
  /** JSON that the task and its descendants carry. */
  meta?: unknown;
  capabilities?: readonly string[];
  requiredSteps?: readonly string[];
  resources?: readonly string[];
  maxAttempts?: number;
  startAt?: Date;
  /** It expires unless a worker starts it this soon, counted from `startAt` if that is given. */
  startWithinSeconds?: number;
  /** Tasks that must complete first. */
  dependsOn?: readonly (string | TaskHandle)[];
  /** Tasks that only have to end first. */
  after?: readonly (string | TaskHandle)[];
  inReplyTo?: string;
}

/** @internal */
export function announcement(gateway: Gateway, payload: unknown, options: TaskOptions): Fields {
  const { startAt, startWithinSeconds } = options;
  checkSeconds({ startWithinSeconds });
  const ids = (tasks: TaskOptions["after"]) =>
    tasks?.map((t) => (typeof t === "string" ? t : t.id));
  const delay = Math.max(0, ((startAt?.getTime() ?? 0) - gateway.time()) / 1000);
  return {
    type: "task.announce",
    ack: "auto",
    payload,
    priority: options.priority,
    meta: options.meta,
    capabilities: options.capabilities,
    required_steps: options.requiredSteps,
    resources: options.resources && resourceNames(options.resources),
    max_attempts: options.maxAttempts,
    start_at: startAt?.toISOString(),
    expires_at: startWithinSeconds == null ? undefined : gateway.timeIn(delay + startWithinSeconds),
    depends_on: ids(options.dependsOn),
    after: ids(options.after),
    in_reply_to: options.inReplyTo,
  };
}

const sameSet = (a: readonly string[], b: readonly string[]) =>
  isDeepStrictEqual(new Set(a), new Set(b));

type OfferOptions = TaskOptions & { taskId?: string };

export class Operations {
  readonly #session: Session;
  readonly #gateway: Gateway;
  readonly #send: Send;

  /** @internal */
  constructor(session: Session, seat?: Holding) {
    this.#session = session;
    this.#gateway = session.gateway;
    this.#send = async (fields) => {
      const verdict = await (seat ? seat.send(fields) : session.gateway.post(fields));
      if (!verdict.ok) throw new Refused(verdict);
      return verdict;
    };
  }

  /** Offers a task with no name. Announcing the same `taskId` and payload again is harmless. */
  announce<Payload extends Json<Payload>, Result = unknown>(
    payload?: Payload,
    options: OfferOptions = {},
  ) {
    return this.#offer<Result>(undefined, payload, options);
  }

  /** Offers a task to the workers that have a handler called `name`, in any language. */
  submit<Payload extends Json<Payload>, Result = unknown>(
    name: string,
    payload?: Payload,
    options: OfferOptions = {},
  ) {
    return this.#offer<Result>(name, payload, options);
  }

  async #offer<Result>(name: string | undefined, payload: unknown, options: OfferOptions) {
    const task = this.task<Result>(options.taskId ?? `t-${randomUUID()}`);
    const fields = announcement(this.#gateway, payload, options);
    const { differs } = await this.#send({ ...fields, task_id: task.id, name });
    if (differs?.length) {
      const kept = `another ${differs.join(", ")}, which it keeps; use a new id to change that`;
      console.warn(`roomlog: task ${JSON.stringify(task.id)} exists with ${kept}`);
    }
    return task;
  }

  /** A task that anyone announced. */
  task<Result = unknown>(taskId: string): TaskHandle<Result> {
    return new TaskHandle(this.#gateway, this.#send, taskId);
  }

  /** Sends a message of your own `type`, to everyone unless `to` says, and returns its id. */
  async send<Own extends object & Json<Own>>(
    type: string,
    fields?: Own,
    options: {
      to?: string | readonly string[];
      inReplyTo?: string;
      maxHops?: number;
      idempotencyKey?: string;
      /** The message counts only while this is held. */
      fence?: LeaseHandle;
    } = {},
  ): Promise<string> {
    if (RESERVED.test(type)) throw new RangeError(`${type} is in a family of the protocol's`);
    const own = copy(fields ?? {}) as Fields; // spreading a Map or a Date would send nothing of it
    if ("type" in own) throw new RangeError("`fields` cannot have a `type` of its own");
    const { to, inReplyTo: in_reply_to, maxHops: max_hops, idempotencyKey } = options;
    const given = Object.entries({ to, in_reply_to, max_hops, idempotency_key: idempotencyKey });
    const envelope = Object.fromEntries(given.filter(([, value]) => value !== undefined));
    return (await this.#fenced({ type, ...own, ...envelope }, options.fence)).id;
  }

  /** The newest value and its version. One that was never written is null, at version 0. */
  async get<Value = unknown>(key: string): Promise<{ value: Value | null; version: number }> {
    type Found = { value: Value | null; version: number };
    const { value, version } = await this.#gateway.get<Found>(pathOf("records", key));
    return { value, version };
  }

  /** Writes `value` if `key` is still at `version`, and returns the new one. Null deletes. */
  async put<Value extends Json<Value>>(
    key: string,
    value: Value,
    options: { version: number; fence?: LeaseHandle },
  ) {
    const { version, fence } = options;
    if ((fence as Lease)?.mode === "shared") throw new RangeError("a shared lease cannot write");
    return Number((await this.#fenced({ type: "record.put", key, value, version }, fence)).version);
  }

  /** Writes `change(value)`, reading and calling it again whenever another writer is first. */
  async update<Value extends Json<Value>>(
    key: string,
    change: (value: Value | null) => Value | Promise<Value>,
  ): Promise<{ value: Value; version: number }> {
    for (let pause = 0.005; ; pause = Math.min(2 * pause, 0.25)) {
      const old = await this.get<Value>(key);
      const value = await change(old.value);
      const version = await this.put<unknown>(key, value, old).catch(tolerate("version_conflict"));
      if (typeof version === "number") return { value, version };
      await sleep(pause * Math.random(), this.#session.signal);
    }
  }

  /** Puts a question to a vote. Asking the same again under one `proposalId` rejoins that vote. */
  async propose<Payload extends Json<Payload>>(
    question: string,
    voters: readonly string[],
    settings: {
      withinSeconds: number;
      options?: readonly string[];
      quorum?: number;
      proposalId?: string;
      commit?: "auto" | "proposer";
      payload?: Payload;
    },
  ): Promise<Decision> {
    const { options = ["yes", "no"], commit = "auto", quorum, payload } = settings;
    const decision = this.decision(settings.proposalId ?? `p-${randomUUID()}`);
    const asked = { proposal_id: decision.id, question, voters, options, quorum, commit, payload };
    await this.#open({ type: "decision.propose", ...asked }, settings.withinSeconds, async () => {
      const old = await decision.status();
      const same = old.question === question && isDeepStrictEqual(old.payload, copy(payload));
      const sameRules = sameSet(old.options, options) && old.quorum === (quorum ?? old.quorum);
      return same && sameRules && sameSet(old.voters, voters);
    });
    return decision;
  }

  /** A proposal that anyone made. */
  decision(proposalId: string): Decision {
    return new Decision(this.#gateway, this.#send, proposalId, this.#session.agent);
  }

  /** Waits for all of `roster`. At the deadline a `quorum` goes on, or else a person rules. */
  async openBarrier(
    phase: string,
    roster: readonly string[],
    { withinSeconds, quorum }: { withinSeconds: number; quorum?: number },
  ): Promise<Barrier> {
    const barrier = this.barrier(phase);
    await this.#open({ type: "barrier.open", phase, roster, quorum }, withinSeconds, async () => {
      const old = await barrier.status();
      const oldQuorum = old.fallback === "quorum" ? old.quorum : undefined;
      return sameSet(old.roster, roster) && oldQuorum === quorum;
    });
    return barrier;
  }

  /** A barrier that anyone has opened, or will. */
  barrier(phase: string): Barrier {
    return new Barrier(this.#gateway, this.#send, phase);
  }

  async #open(fields: Fields, withinSeconds: number, isSame: () => Promise<boolean>) {
    checkSeconds({ withinSeconds: withinSeconds ?? Number.NaN });
    const dated = { ...fields, expires_at: this.#gateway.timeIn(withinSeconds) };
    const answer = await this.#send(dated).catch(tolerate("already_exists"));
    if (answer instanceof Refused && !(await isSame())) throw answer;
  }

  async #fenced(fields: Fields, fence?: LeaseHandle) {
    if (!fence) return this.#send(fields);
    fence.check();
    const answer = await this.#send({ ...fields, token: fence.token }).catch(
      tolerate("stale_token"),
    );
    if (answer instanceof Refused) throw new LeaseLost(`the room refused a ${fields.type}'s token`);
    return answer;
  }
}

/** The coordinator. It writes as a `Room` does, but once the seat is lost that throws `Deposed`. */
export class Leader extends Operations implements LeaseHandle {
  readonly token: number;
  readonly epoch: number;
  readonly #seat: Holding;

  /** @internal */
  constructor(seat: Holding) {
    super(seat.session, seat);
    this.#seat = seat;
    this.token = seat.token;
    this.epoch = Number(seat.epoch);
  }

  get signal(): AbortSignal {
    this.#seat.expire();
    return this.#seat.signal;
  }

  check(): void {
    this.#seat.check();
  }

  /** Gives an order to everyone who reads `coordinator.directive`, and returns its id. */
  async directive<Payload extends Json<Payload>>(payload: Payload): Promise<string> {
    return (await this.#seat.send({ type: "coordinator.directive", payload })).id;
  }
}
