// HTTP to one room: fail-over, resends under one key (A5) and reading on from an id (A6).

import { randomUUID } from "node:crypto";
import { abortable, context, now, Scope, Semaphore, type Signal, scoped, sleep } from "./async.js";
import {
  Forbidden,
  GatewayError,
  HistoryChanged,
  LogUnreachable,
  NeedsUpgrade,
  NotFound,
  OutcomeUnknown,
  Trimmed,
  ValueLost,
} from "./errors.js";
import { exchange } from "./http.js";
import { stringify } from "./json.js";
import type { Entry, Fields, Page, State, Verdict } from "./wire.js";

const ANSWER_SECONDS = 3; // then the next gateway is asked, and given twice as long
const MAX_ANSWER_SECONDS = 120;
// A gateway limits each credential's connections, and renewals must always find one.
const CALLS_AT_ONCE = 32;
const POLLS_AT_ONCE = 64;
const POLL_SECONDS = 10;
const LIFE_SECONDS = 45; // how long a copy that is held up on the way can still take effect
const KEY_SECONDS = LIFE_SECONDS + 55; // the room keeps a key for at most 60 s past that (J3)
const HARMLESS_TWICE = /^(lease\.renew|task\.announce|member\.)/;
// The fields whose text may be mended. A name may not be, or two names could become one.
const DATA = ["payload", "result", "value", "meta"];

export interface Call {
  signal?: Signal;
  /** Ride out any outage, instead of throwing after the join's `timeoutSeconds`. */
  forever?: boolean;
  /** It does not queue behind other requests. */
  urgent?: boolean;
  onResend?: () => void;
}
export type Query = Record<string, string | number | null | undefined>;

const position = (id: string) => Number.parseInt(id.slice(4), 16);

/** The error for an answer that asking again would not change. */
function errorOf(status: number, answer: Fields | undefined, why: string): Error {
  const code = String(answer?.code ?? (status === 413 ? "too_large" : status));
  if (code === "not_found") return new NotFound(why);
  if (code === "forbidden") return new Forbidden(code, why);
  if (code === "value_lost") return new ValueLost(code, why);
  if (code === "trimmed") return new Trimmed(position(String(answer?.first)), why);
  if (answer?.needs_protocol) return new NeedsUpgrade(why);
  return new GatewayError(code, why);
}

export function pathOf(kind: string, id: string): string {
  if (typeof id !== "string" || /^\.{0,2}$|\p{Surrogate}/u.test(id)) {
    throw new RangeError(`${JSON.stringify(id)} cannot be part of a URL: choose another name`);
  }
  return `${kind}/${encodeURIComponent(id)}`;
}

export class Gateway {
  /** Aborted once nothing more may be sent, with the reason. */
  readonly life = new Scope();
  lastId = "msg_0";
  lastPostAt = 0;
  readonly #token: string; // out of sight of `console.log`
  readonly #calls = new Semaphore(CALLS_AT_ONCE);
  readonly #polls = new Semaphore(POLLS_AT_ONCE);
  #rememberSeconds = Infinity;
  #current = 0;
  #warned = false; // of this outage
  #moved = new Scope(); // ends the long polls at a gateway that has been given up
  #clockOffset = -Infinity;

  constructor(
    private readonly urls: string[],
    token: string,
    private readonly room: string,
    private readonly timeoutSeconds: number,
  ) {
    this.#token = token;
  }

  /** The log's clock in milliseconds, never ahead of it: this machine's may be wrong. */
  time(): number {
    return now() * 1000 + this.#clockOffset;
  }

  timeIn(seconds: number): string {
    if (seconds === Infinity) throw new RangeError("a deadline cannot be Infinity seconds away");
    return new Date(this.time() + seconds * 1000).toISOString();
  }

  /** The name that the credential gives. */
  async agent(): Promise<string> {
    return (await this.#request<{ agent: string }>("", {})).agent;
  }

  get<T>(path: string, query: Query = {}, call: Call = {}): Promise<T> {
    const given = Object.entries(query).filter(([, value]) => value != null);
    const search = new URLSearchParams(given.map(([k, v]): [string, string] => [k, String(v)]));
    return this.#request(`/${this.room}/${path}?${search}`, call, Number(query.wait ?? 0));
  }

  /** The state, without the tables that can be large. */
  async state(call: Call = {}, omit = "tasks,records,barriers,decisions"): Promise<State> {
    const state = await this.get<State>("state", { omit }, call);
    // Just after a post the last stamp is fresh, so it may also set the clock back.
    if (now() - this.lastPostAt < 1) this.#clockOffset = -Infinity;
    this.#saw(state.last_id, state.ts);
    this.#rememberSeconds = state.remember_seconds;
    return state;
  }

  /** Waits until the task, lease, decision or barrier at `path` is in one of `states`. */
  async until<T extends { state: string }>(path: string, states: string[], signal: Signal) {
    for (let wait = 0; ; wait = this.#pollSeconds()) {
      const query = { wait, until: states.join() };
      const found = await this.get<T>(path, query, { signal, forever: true }).catch((error) => {
        // A barrier may be waited for before it is opened.
        if (!(error instanceof NotFound && path.startsWith("barriers/"))) throw error;
      });
      if (found && states.includes(found.state)) return found;
    }
  }

  /** The pages after `query.after`, with no gap and no repeat, for ever. */
  async *pages(path: string, query: Query, call: Call): AsyncGenerator<Page> {
    // The first page comes at once, for its fingerprint.
    for (let place: Query = {}; ; ) {
      const asked = { ...query, ...place, limit: 1000 };
      const page = await this.get<Page>(path, asked, { ...call, forever: true });
      // Without a fingerprint, `next` may be only the id that was asked for.
      if (page.fingerprint) this.#saw(page.next, page.messages.at(-1)?.ts);
      place = { after: page.next, fingerprint: page.fingerprint, wait: this.#pollSeconds() };
      yield page;
    }
  }

  /** For a reader that only wants news: if a compaction overtakes it, it goes on from the end. */
  async watch(query: Query, call: Call, hear: (entry?: Entry) => void): Promise<void> {
    for (const asked: Query = { ...query, values: "refs" }; ; ) {
      try {
        for await (const page of this.pages("messages", asked, call)) {
          for (const entry of page.messages) hear(entry);
        }
      } catch (error) {
        if (!(error instanceof Trimmed)) throw error;
        asked.after = (await this.state({ ...call, forever: true })).last_id;
        hear();
      }
    }
  }

  /** The verdict on `fields`, however many copies and gateways that takes. */
  async post(fields: Fields, call: Call = {}): Promise<Verdict> {
    const keyed = fields.idempotency_key == null && !HARMLESS_TWICE.test(String(fields.type));
    // A date lets the room forget the key soon.
    const dated = keyed && fields.expires_at == null;
    // No copy may outlive its key, which a room with a short memory forgets sooner.
    const life = Math.max(2, Math.min(LIFE_SECONDS, this.#rememberSeconds / 2));
    const kept = Math.min(KEY_SECONDS, this.#rememberSeconds * 0.9);
    for (;;) {
      const message = { ...fields };
      if (keyed) message.idempotency_key = randomUUID();
      if (dated) message.expires_at = this.timeIn(life);
      const [sentAt, seen] = [now(), position(this.lastId)];
      const path = `/${this.room}/messages`;
      let copies = 1;
      const counted = { ...call, onResend: () => copies++ };
      const verdict = await this.#request<Verdict>(path, counted, 0, stringify(message, DATA));
      if (!verdict.duplicate && position(verdict.id) <= seen) {
        this.#fail(`the log of room ${this.room} has gone back to ${verdict.id}`);
      }
      this.#saw(verdict.id);
      this.lastPostAt = Math.max(this.lastPostAt, sentAt);
      if (!dated || verdict.code !== "expired") return verdict;
      await this.state(call); // sets the clock
      // The key of an applied copy may be forgotten by now. What a token fences is safe to repeat.
      const fenced = fields.token != null && /^(task|lease)\./.test(String(fields.type));
      if (copies > 1 && now() - sentAt > kept && !fenced) {
        throw new OutcomeUnknown(
          `the outage was too long to learn what became of a ${fields.type}`,
        );
      }
    }
  }

  /** In a crowd of waits the polls are short, so that each soon has its turn. */
  #pollSeconds(): number {
    return this.#polls.free > POLLS_AT_ONCE / 2 ? POLL_SECONDS : 1;
  }

  #saw(id: string, ts?: string): void {
    if (position(id) > position(this.lastId)) this.lastId = id;
    if (ts) this.#clockOffset = Math.max(this.#clockOffset, Date.parse(ts) - now() * 1000);
  }

  #fail(why: string): never {
    this.life.abort(new HistoryChanged(why));
    throw this.life.signal.reason;
  }

  #request<T>(path: string, call: Call, wait = 0, body?: string): Promise<T> {
    const request = scoped([this.life.signal, call.signal], async ({ signal }) => {
      let deadline: number | undefined; // from its first turn
      let patience = ANSWER_SECONDS + (body?.length ?? 0) / 1e6;
      const ask = async () => {
        const [current, began] = [this.#current, now()];
        deadline ??= began + (call.forever ? Infinity : this.timeoutSeconds);
        const url = `${this.urls[current]}/v1/rooms${path}`;
        const seconds = wait + Math.max(0.1, Math.min(patience, deadline - began));
        const stops = [signal, wait ? this.#moved.signal : undefined];
        const reply = await exchange(url, this.#token, body, seconds, stops);
        if (now() - began >= seconds) patience = Math.min(2 * patience, MAX_ANSWER_SECONDS);
        return { ...reply, current, deadline };
      };
      for (let tries = 0; ; tries++) {
        const asked = call.urgent ? ask() : (wait ? this.#polls : this.#calls).inTurn(ask);
        const reply = await abortable(asked, signal);
        const { status, answer, current } = reply;
        if (answer?.code === "history_changed") {
          if (path.includes("&fingerprint=")) this.#fail(String(answer.detail));
          throw new HistoryChanged(String(answer.detail)); // only of an id that the caller gave
        }
        if (answer && (status < 300 || status === 409)) {
          this.#warned = false;
          return answer as T;
        }
        const why = String(answer?.detail ?? reply.why);
        if (answer?.code === "not_found" && !path) {
          const advice = "give the address that `roomlog serve` prints, with no /v1 after it";
          throw new GatewayError("not_found", `${this.urls[current]} is not a gateway: ${advice}`);
        }
        if (status >= 300 && status < 500 && status !== 408 && status !== 429) {
          throw errorOf(status, answer, why);
        }
        if (status !== 429) this.#moveOn(current);
        const backoff = tries < this.urls.length - 1 ? 0 : Math.min(0.05 * 2 ** tries, 1);
        const pause = (status === 429 ? 1 : backoff) * (0.5 + Math.random());
        if (now() + pause >= reply.deadline) {
          const url = this.urls[current];
          const text = `no gateway answered within ${this.timeoutSeconds} s (${url}: ${why})`;
          throw body ? new OutcomeUnknown(text) : new LogUnreachable(text);
        }
        if (backoff === 1 && !this.#warned) {
          this.#warned = true;
          console.warn(`roomlog: still trying ${this.urls[current]}: ${why}`);
        }
        await sleep(pause, signal);
        call.onResend?.();
      }
    });
    return context.getStore()?.attempt?.busy(request) ?? request;
  }

  #moveOn(from: number): void {
    if (this.urls.length === 1 || this.#current !== from) return;
    this.#current = (from + 1) % this.urls.length;
    this.#moved.abort();
    this.#moved = new Scope();
  }
}
