// One process's place in a room: presence, news of its leases, and leaving (A3, A7).

import { randomUUID } from "node:crypto";
import { abortable, atMost, context, ignore, now, Pending, Scope, sleep } from "./async.js";
import { LogUnreachable, NeedsUpgrade } from "./errors.js";
import type { Gateway } from "./gateway.js";
import type { Holding } from "./holding.js";
import type { Entry, Fields, State, Verdict } from "./wire.js";

/** How long holders get to stop, and a release to be answered. Then the lease is left to lapse. */
export const CLOSE_SECONDS = 3;
const CLOCK_SECONDS = 300; // how often the log's clock is read again, since this one drifts

export class Session {
  readonly id = randomUUID();
  /** Aborts when the room is being left, or cannot be used any more. */
  readonly signal: AbortSignal;
  /** By request, until the log shows their end. */
  readonly holdings = new Map<string, Holding>();
  readonly holders = new Pending();
  readonly pools = new Set<{ capabilities: string[]; names: string[] }>();
  campaigns = 0;
  readonly #scope: Scope;
  readonly #left = new LogUnreachable("this agent has left the room");
  readonly #sending = new Pending();
  #leaving?: Promise<void>;
  // The log can tell of a request before its verdict comes, so news is kept while any is asked for.
  #asking = 0;
  readonly #endings = new Map<string, [string, Entry]>();
  readonly #grants = new Set<string>();

  constructor(
    readonly gateway: Gateway,
    readonly room: string,
    readonly agent: string,
    readonly capabilities: string[],
    public state: State,
  ) {
    this.#scope = new Scope(gateway.life.signal);
    this.signal = this.#scope.signal;
    const news = { after: state.last_id, to: agent, type: "lease.*,request.*" };
    context.run({}, () => {
      const watching = gateway.watch(news, { urgent: true }, (e) => e && this.#hear(e));
      watching.catch((error) => gateway.life.abort(error));
      this.#beat().catch(ignore);
    });
  }

  /** Throws `error`, unless it only says that the room was left. */
  unlessLeft(error: unknown): void {
    if (error !== this.#left) throw error;
  }

  async protocol(): Promise<number> {
    if (this.state.protocol === 1) this.state = await this.gateway.state(); // it can be upgraded
    return this.state.protocol;
  }

  async needProtocol2(what: string): Promise<void> {
    if ((await this.protocol()) > 1) return;
    const advice = "move the room with `roomlog upgrade`";
    throw new NeedsUpgrade(`${what} needs protocol 2, and this room is on 1: ${advice}`);
  }

  /** Sends what must be sent even if its caller has gone. Leaving waits a little for it. */
  persist(fields: Fields): Promise<Verdict> {
    return this.#sending.add(context.run({}, () => this.gateway.post(fields, { forever: true })));
  }

  /** Asks for a lease. `bind` gets the verdict whether or not the caller still waits. */
  ask(fields: Fields, bind: (verdict: Verdict) => void, forever: boolean): Promise<Verdict> {
    this.signal.throwIfAborted();
    this.#asking++;
    const asked = this.gateway.post({ ...fields, session: this.id }, { forever });
    const bound = asked.then((verdict) => {
      bind(verdict);
      return verdict;
    });
    return this.#sending.add(
      bound.finally(() => {
        this.#asking--;
        this.#review();
      }),
    );
  }

  #hear(entry: Entry): void {
    for (const { type, request, holder } of entry.verdict.events ?? []) {
      if (holder !== this.agent || !request) continue;
      if (type !== "lease.granted") this.#endings.set(request, [type.split(".")[1] ?? "", entry]);
      else if (request === entry.id && entry.session === this.id) this.#grants.add(request);
    }
    this.#review();
  }

  #review(): void {
    for (const [request, [ending, entry]] of this.#endings) {
      this.holdings.get(request)?.ended(ending, entry);
      this.#grants.delete(request);
      if (this.holdings.delete(request) || !this.#asking) this.#endings.delete(request);
    }
    for (const request of this.#grants) {
      const wanted = this.holdings.has(request);
      if (wanted || !this.#asking) this.#grants.delete(request);
      // Its call timed out, or was answered by the refusal of another copy.
      if (!wanted && !this.#asking) {
        void this.persist({ type: "lease.release", in_reply_to: request, refund: true });
      }
    }
  }

  heartbeat(candidate = this.campaigns ? true : undefined): Promise<void> {
    const pools = [...this.pools];
    const offered = new Set([...this.capabilities, ...pools.flatMap((pool) => pool.capabilities)]);
    const names = [...new Set(pools.flatMap((pool) => pool.names))].slice(0, 1000);
    const fields = {
      type: "member.heartbeat",
      capabilities: [...offered].slice(0, 64),
      names: this.state.protocol > 1 ? names : undefined,
      candidate,
    };
    return this.gateway.post(fields, { signal: this.signal }).then(ignore, ignore);
  }

  /** Any message shows that the agent is live, so it beats only when idle. */
  async #beat(): Promise<void> {
    const period = this.state.heartbeat_seconds;
    for (let clockSetAt = now(); ; await sleep(period / 4, this.signal)) {
      const silence = now() - this.gateway.lastPostAt;
      if (silence > period * (this.campaigns ? 0.7 : 1.7)) await atMost(period, this.heartbeat());
      if (now() - clockSetAt > CLOCK_SECONDS && now() - this.gateway.lastPostAt < 0.5) {
        clockSetAt = now();
        this.gateway.state().catch(ignore);
      }
    }
  }

  leave(): Promise<void> {
    this.#leaving ??= this.#leave();
    return this.#leaving;
  }

  async #leave(): Promise<void> {
    const { life } = this.gateway;
    this.#scope.abort(this.#left);
    await atMost(CLOSE_SECONDS, this.holders.settled());
    for (const holding of this.holdings.values()) void holding.release();
    const goodbye = this.#sending.settled().then(() => this.persist({ type: "member.leave" }));
    await atMost(CLOSE_SECONDS, abortable(goodbye, life.signal));
    life.abort(this.#left);
  }
}
