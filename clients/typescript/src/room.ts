// Joining a room, and what only a member does in it.

import { atMost, checkSeconds, context } from "./async.js";
import { Refused, Trimmed, unlessNotFound } from "./errors.js";
import { Gateway } from "./gateway.js";
import type { Abortable, Decision } from "./handles.js";
import { copy } from "./json.js";
import { acquire, elect, under } from "./leases.js";
import { applied, type Message, messages } from "./messages.js";
import { Leader, type Lease, Operations } from "./operations.js";
import { Session } from "./session.js";
import type { AnyHandler, JsonHandlers } from "./task.js";
import {
  type DecisionStatus,
  type Fields,
  MAX_SECONDS,
  resourceNames,
  type Verdict,
} from "./wire.js";
import { type WorkOptions, work } from "./worker.js";

export interface JoinOptions {
  /** One gateway or several, as a list or with commas. By default, `ROOMLOG_GATEWAY`. */
  url?: string | readonly string[];
  /** From `roomlog auth issue`. It names the agent. By default, `ROOMLOG_TOKEN`. */
  token?: string;
  capabilities?: readonly string[];
  /** How long one call rides out an outage: 30 by default. Workers and waits always do. */
  timeoutSeconds?: number;
}

interface LeaseOptions extends Abortable {
  leaseSeconds?: number;
  waitSeconds?: number;
}

/** Joins `room` (by default `ROOMLOG_ROOM`, or else `main`), opening it if it is new. */
export async function join(room?: string, options: JoinOptions = {}): Promise<Room> {
  const { env } = process;
  const { url = env.ROOMLOG_GATEWAY ?? "", token = env.ROOMLOG_TOKEN ?? "" } = options;
  const { capabilities = [], timeoutSeconds = 30 } = options;
  const name = room ?? (env.ROOMLOG_ROOM || "main");
  if (typeof options !== "object") {
    throw new TypeError("join takes a room's name and options: the token names the agent");
  }
  const urls = [url].flat().flatMap((each) => each.split(","));
  if (
    !urls.length ||
    !urls.every((each) => /^\s*https?:\/\/[^@]+$/.test(each) && URL.canParse(each))
  ) {
    // The URL is not shown, since it may hold a token.
    const fault = urls.join("") ? "a URL must be http(s)://HOST:PORT, with no token in it: " : "";
    throw new RangeError(
      `${fault}give \`url\` or set ROOMLOG_GATEWAY, as in http://127.0.0.1:8750`,
    );
  }
  if (!/^[!-~]+$/.test(token.trim())) {
    const fault = token.trim() ? "a token is one word, with no `Bearer`: " : "";
    const advice = "give `token` or set ROOMLOG_TOKEN: `roomlog auth issue NAME` prints one";
    throw new RangeError(fault + advice);
  }
  if (typeof name !== "string") throw new TypeError("join takes a room's name, and then options");
  if (!/^[\w-]+$/.test(name)) {
    throw new RangeError(
      `${JSON.stringify(name)} is not a room's name: use letters, digits, _ and -`,
    );
  }
  checkSeconds({ timeoutSeconds });
  const bases = urls.map((each) => each.trim().replace(/\/+$/, ""));
  const gateway = new Gateway(bases, token.trim(), name, timeoutSeconds);
  const agent = await gateway.agent();
  await gateway.post({ type: "member.join", capabilities });
  return new Room(new Session(gateway, name, agent, [...capabilities], await gateway.state()));
}

/** One agent's place in one room. It keeps the process alive until `leave` is called. */
export class Room extends Operations {
  readonly name: string;
  readonly agent: string;
  readonly #session: Session;

  /** @internal */
  constructor(session: Session) {
    super(session);
    this.#session = session;
    this.name = session.room;
    this.agent = session.agent;
  }

  /** The id of the last entry that this agent knows of. */
  get lastId(): string {
    return this.#session.gateway.lastId;
  }

  /** Stops all that this agent holds, gives it back, and leaves. */
  leave(): Promise<void> {
    return this.#session.leave();
  }

  /**
   * Runs a handler on each task that this agent is granted, and returns how many it started.
   * One function takes the tasks of `announce`, and an object those submitted under its keys.
   */
  work<Handlers extends AnyHandler | Record<string, AnyHandler>>(
    handlers: Handlers & JsonHandlers<Handlers>,
    options: WorkOptions = {},
  ): Promise<number> {
    return context.run({}, () => work(this, this.#session, handlers, options));
  }

  /** Runs `body` under a lease on all of `resources`. Throws `LeaseLost` if that was lost. */
  lease<T>(
    resources: string | readonly string[],
    body: (lease: Lease) => T | Promise<T>,
    options: LeaseOptions & { mode?: Lease["mode"]; note?: string } = {},
  ): Promise<T> {
    const { mode = "exclusive", note, waitSeconds = 0 } = options;
    const fields = { resources: resourceNames(resources), mode, note };
    return this.#hold(fields, body, { ...options, waitSeconds });
  }

  /** Runs `body` within the limit called `name`. By default it waits as long as that takes. */
  limit<T>(
    name: string,
    body: (lease: Lease) => T | Promise<T>,
    options: LeaseOptions & { priority?: number } = {},
  ): Promise<T> {
    return this.#hold({ limit: name, mode: "shared", priority: options.priority }, body, options);
  }

  async #hold<T>(
    fields: Fields & Pick<Lease, "mode"> & { resources?: string[] },
    body: (lease: Lease) => T | Promise<T>,
    { leaseSeconds = 30, waitSeconds = MAX_SECONDS, signal }: LeaseOptions,
  ): Promise<T> {
    checkSeconds({ leaseSeconds, waitSeconds });
    const asked = { ...fields, lease_seconds: leaseSeconds };
    const holding = await acquire(this.#session, asked, Math.min(waitSeconds, MAX_SECONDS), signal);
    const { resources = [], mode } = fields;
    const lease = {
      resources,
      mode,
      token: holding.token,
      get signal() {
        holding.expire();
        return holding.signal;
      },
      check: () => holding.check(),
    };
    return under(holding, () => body(lease));
  }

  /** Waits to be elected, runs `body` and resigns. Throws `Deposed` if the seat was lost. */
  async lead<T>(body: (leader: Leader) => T | Promise<T>, { signal }: Abortable = {}): Promise<T> {
    const session = this.#session;
    session.campaigns++;
    try {
      const seat = await elect(session, signal);
      return await under(seat, () => body(new Leader(seat)));
    } finally {
      if (!--session.campaigns) await atMost(1, session.heartbeat(false));
    }
  }

  /** Each open proposal that awaits this agent's vote, from before it joined too. */
  async *proposals({ signal }: Abortable = {}): AsyncGenerator<Decision, void> {
    const [session, call] = [this.#session, { signal, forever: true }];
    const awaits = ({ state, voters, votes }: DecisionStatus) =>
      state === "open" && voters.includes(this.agent) && !Object.hasOwn(votes, this.agent);
    // If a compaction overtakes it, it starts from the state again.
    for (;;) {
      try {
        const { decisions, last_id } = await session.gateway.state(call, "tasks,records,barriers");
        for (const old of Object.values(decisions).filter(awaits)) {
          yield this.decision(old.proposal_id);
        }
        const query = { after: last_id, type: "decision.propose", to: this.agent };
        for await (const entry of applied(session, query, signal)) {
          const decision = this.decision(String(entry.proposal_id));
          const status = await decision.look(signal).catch(unlessNotFound); // it may be forgotten
          if (status && awaits(status)) yield decision;
        }
        return;
      } catch (error) {
        if (!(error instanceof Trimmed)) return session.unlessLeft(error);
      }
    }
  }

  /**
   * The applied messages of `types` after the id `after`, which is `lastId` by default.
   * With no `types`, every application message. Those are delivered if they are addressed to this
   * agent, or sent by another to everyone. `includeOwn` adds all that this agent sent.
   */
  messages(
    types: string | readonly string[] = [],
    options: Abortable & { after?: string; includeOwn?: boolean } = {},
  ): AsyncGenerator<Message, void> {
    const { after = this.lastId, includeOwn = false, signal } = options;
    return messages(this.#session, [types].flat(), after, includeOwn, signal);
  }

  /** Calls `handlers[type]` on each message, in order. One may return a reply, with a `type`. */
  async handle(
    handlers: Record<string, (message: Message) => unknown>,
    options: Abortable & { after?: string } = {},
  ): Promise<void> {
    if (!Object.keys(handlers).length) throw new RangeError("there are no handlers");
    for await (const message of this.messages(Object.keys(handlers), options)) {
      try {
        const reply = await handlers[message.type]?.(message);
        if (reply == null) continue;
        // One key for the reply, so that all processes with this name answer once.
        const envelope = { in_reply_to: message.id, idempotency_key: `reply-${message.id}` };
        const own = copy(reply) as Fields;
        const verdict = await this.post({ to: message.sender, ...own, ...envelope });
        const expected = ["hops_exhausted", "idempotency_conflict"].includes(verdict.code);
        if (!verdict.ok && !expected) throw new Refused(verdict);
      } catch (error) {
        if (!this.#session.signal.aborted)
          console.warn(`roomlog: no answer to ${message.id}:`, error);
      }
    }
  }

  /** Appends any message and returns its verdict, applied or not. No grant in it is renewed. */
  post(message: Record<string, unknown>): Promise<Verdict> {
    return this.#session.gateway.post(message);
  }
}
