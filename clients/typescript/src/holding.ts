// One request for a lease, a task or the seat, from its sending to its end (A1 to A3, A7).
//
// A lease ends here before it lapses in the room: it is timed from the first sending of the last
// message that the room confirmed, and counts as lost a margin early.

import { abortable, after, atMost, context, ignore, now, Scope, type Signal } from "./async.js";
import { Deposed, LeaseLost, NotFound, Refused } from "./errors.js";
import { CLOSE_SECONDS, type Session } from "./session.js";
import type { Entry, Fields, LeaseStatus, TaskStatus, Verdict } from "./wire.js";

// Shares of the lease's length.
const RENEW_AFTER = 1 / 3;
const USABLE = 0.9;
const FRESH = 0.6; // an older grant is renewed before it is used

export class Holding {
  /** Aborts with a `LeaseLost` once this is not held. */
  readonly signal: AbortSignal;
  token = 0;
  epoch?: number;
  length = 0;
  /** How the room ended it, if it has. */
  ending = "";
  /** The task, if the grant came by an ack. */
  task?: TaskStatus | null;
  readonly #scope = new Scope();
  #request = "";
  #confirmedAt = -Infinity;
  #renewAt = Infinity;
  #inUse = false;
  #stalled = false;
  #released = false;
  #stopRenewing = ignore;
  #stopExpiry = ignore;

  constructor(
    readonly session: Session,
    readonly kind: "lease" | "task" | "seat",
    public label: string,
    ...stops: Signal[]
  ) {
    this.signal = this.#scope.signal;
    for (const stop of [session.signal, ...stops]) {
      this.#scope.on(stop, () =>
        this.lose(stop?.reason?.message ?? "it was stopped", stop?.reason),
      );
    }
  }

  /** Sends the request. Whatever happens next, the caller must call `release`. */
  request(fields: Fields, forever: boolean): Promise<Verdict> {
    this.signal.throwIfAborted();
    const sentAt = now();
    const bind = (verdict: Verdict) => {
      if (!verdict.ok) return;
      this.#request = verdict.id;
      this.token = verdict.token ?? 0;
      this.epoch = verdict.epoch;
      this.length = verdict.lease_seconds ?? Number(fields.lease_seconds);
      if (verdict.task_id) this.label = `task ${verdict.task_id}`;
      this.#confirmedAt = sentAt;
      this.session.holdings.set(verdict.id, this);
      if (this.#released) void this.#giveBack(true);
      else if (this.token || verdict.code === "queued") this.#renewFrom(sentAt);
    };
    return abortable(this.session.ask(fields, bind, forever), this.signal);
  }

  /** Waits until the lease can be used (true), or the request has ended (false). */
  async granted(): Promise<boolean> {
    try {
      if (!this.token) {
        const path = `leases/${this.#request}`;
        const held = await this.session.gateway.until<LeaseStatus>(path, ["held"], this.signal);
        [this.token, this.length, this.task] = [held.token, held.lease_seconds, held.task];
        this.#confirmedAt = -Infinity; // nobody knows how long the grant was on its way
      }
      while (now() - this.#confirmedAt > this.length * FRESH) await this.#renew();
    } catch (error) {
      if (error instanceof NotFound || this.signal.aborted) return false;
      throw error;
    }
    this.#inUse = true;
    this.#confirm(this.#confirmedAt);
    return !this.signal.aborted;
  }

  /** Throws unless this is held. */
  check(): void {
    this.expire();
    this.signal.throwIfAborted();
  }

  /** Sends `fields` under this lease. Throws if it is lost, or the message is refused. */
  async send(fields: Fields, forever = false): Promise<Verdict> {
    this.check();
    const fenced = { token: this.token, epoch: this.epoch, ...fields };
    const verdict = await this.session.gateway.post(fenced, { signal: this.signal, forever });
    return this.accept(verdict, fenced.token);
  }

  accept(verdict: Verdict, token = this.token): Verdict {
    if (
      verdict.code === "stale_epoch" ||
      (verdict.code === "stale_token" && token === this.token)
    ) {
      this.lose(`the room refused ${verdict.id}`);
      this.check();
    }
    if (!verdict.ok) throw new Refused(verdict);
    return verdict;
  }

  /** The log shows that the request has ended. */
  ended(ending: string, entry: Entry): void {
    this.ending = ending;
    this.expire();
    const by = ending === "revoked" ? ` by ${entry.from}'s ${entry.type}` : "";
    const reason = by && entry.reason ? ` (${entry.reason})` : "";
    this.lose(`${ending}${by} at ${entry.id}${reason}`);
  }

  lose(why: string, cause?: unknown): void {
    const kind = this.kind === "seat" ? Deposed : LeaseLost;
    this.#stopRenewing();
    this.#stopExpiry();
    this.#scope.close();
    if (!this.signal.aborted) this.#scope.abort(new kind(`lost ${this.label}: ${why}`, { cause }));
  }

  /** Sends a task's last message, and renews until it is answered. */
  async report(fields: Fields): Promise<Verdict> {
    const verdict = await this.session.persist({ ...fields, token: this.token });
    if (verdict.ok) this.ending = "released";
    return verdict;
  }

  /** Gives it back, and waits a little to see that done. A second call does nothing. */
  async release(): Promise<void> {
    if (this.#released) return;
    this.#released = true;
    this.lose("it was given back");
    // An attempt is not charged, even for a lapse, unless this process failed to renew (T16).
    if (this.#request) await atMost(CLOSE_SECONDS, this.#giveBack(!this.#stalled));
  }

  async #giveBack(refund: boolean): Promise<void> {
    if (this.ending && !(this.ending === "lapsed" && this.kind === "task" && this.token)) return;
    const which = this.token ? { token: this.token } : { in_reply_to: this.#request };
    const message = this.epoch
      ? { type: "coordinator.resign", epoch: this.epoch }
      : { type: "lease.release", refund };
    await this.session.persist({ ...message, ...which }).catch(ignore);
  }

  #renewFrom(time: number): void {
    this.#stopRenewing();
    if (this.signal.aborted) return;
    this.#renewAt = time + this.length * RENEW_AFTER;
    const renew = () => this.#renew().catch(ignore);
    this.#stopRenewing = context.run({}, () => after(this.#renewAt - now(), renew));
  }

  /** Each renewal is a new message, so one that hangs holds up none after it. */
  async #renew(): Promise<void> {
    this.check();
    const sentAt = now();
    this.#renewFrom(sentAt);
    const renewal = { type: "lease.renew", in_reply_to: this.#request };
    const call = { signal: this.signal, forever: true, urgent: true };
    const verdict = await this.session.gateway.post(renewal, call);
    if (!verdict.ok) this.lose(`it had ended before its renewal, ${verdict.id}`);
    this.check();
    // A queue place's renewal says nothing of the lease that follows.
    if (verdict.token) this.#confirm(sentAt);
  }

  #confirm(sentAt: number): void {
    this.#confirmedAt = Math.max(this.#confirmedAt, sentAt);
    this.#stopExpiry();
    if (!this.#inUse || this.signal.aborted) return;
    const left = this.#confirmedAt + this.length * USABLE - now();
    this.#stopExpiry = after(left + 0.001, () => this.expire());
  }

  /** Counts it as lost if its time is up. A timer alone would miss a blocked event loop. */
  expire(): void {
    if (!this.#inUse || this.signal.aborted) return;
    if (now() < this.#confirmedAt + this.length * USABLE) return;
    this.#stalled = now() - this.#renewAt > (this.length * RENEW_AFTER) / 2;
    this.lose(
      this.#stalled
        ? `its ${this.length} s ran out while the event loop was blocked or the process suspended`
        : `the log confirmed no renewal within its ${this.length} s`,
    );
  }
}
