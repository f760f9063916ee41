// Getting a lease or the seat, and running a function under it.

import { context, now, type Signal, scoped, sleep } from "./async.js";
import { NotFound, OutcomeUnknown, Refused } from "./errors.js";
import { Holding } from "./holding.js";
import type { Session } from "./session.js";
import type { Fields } from "./wire.js";

const UNUSABLE_GRANTS = 3; // that may end before they can be used, before the call gives up

/** Runs `body` and then releases. A lease that was lost meanwhile throws, whatever `body` gave. */
export function under<T>(holding: Holding, body: () => T | Promise<T>): Promise<T> {
  const around = context.getStore();
  const run = async () => {
    around?.attempt?.leases.add(holding);
    try {
      holding.check();
      const result = await context.run({ ...around, lease: around?.lease ?? holding }, body);
      holding.check();
      return result;
    } catch (error) {
      // Node's own functions wrap a signal's reason in an AbortError.
      const aborted = holding.signal.aborted && (error as Error)?.cause === holding.signal.reason;
      throw aborted ? holding.signal.reason : error;
    } finally {
      await holding.release();
      around?.attempt?.leases.delete(holding);
    }
  };
  return holding.session.holders.add(run());
}

/** Runs `ask` until it gives a usable lease. `signal`, or the end of the attempt, withdraws it. */
function obtain(
  session: Session,
  kind: "lease" | "seat",
  label: string,
  signal: Signal,
  ask: (holding: Holding) => Promise<boolean>,
): Promise<Holding> {
  const attempt = context.getStore()?.attempt?.signal;
  return scoped([session.signal, attempt, signal], async (wanted) => {
    for (let unusable = 1; ; ) {
      wanted.signal.throwIfAborted();
      const holding = new Holding(session, kind, label, attempt, wanted.signal);
      let usable = false;
      try {
        usable = (await ask(holding)) && (await holding.granted());
        if (usable) return holding;
      } catch (error) {
        throw wanted.signal.aborted ? wanted.signal.reason : error;
      } finally {
        if (!usable) void holding.release();
      }
      const hopeless =
        holding.ending === "revoked" || (holding.token && ++unusable > UNUSABLE_GRANTS);
      if (kind === "lease" && hopeless && !wanted.signal.aborted) holding.check();
    }
  });
}

export function acquire(session: Session, fields: Fields, waitSeconds: number, signal: Signal) {
  const deadline = now() + waitSeconds;
  const { attempt, lease } = context.getStore() ?? {};
  // A task's token gives a limit its priority, and a lease's passes the waiters that it blocks.
  const around = fields.limit ? attempt?.holding : (lease ?? attempt?.holding);
  const label = fields.limit ? `its place in ${fields.limit}` : `the lease on ${fields.resources}`;
  return obtain(session, "lease", label, signal, async (holding) => {
    const token = around?.session === session && !around.signal.aborted ? around.token : undefined;
    // After a place has timed out, the last try has no wait, and names who is in the way.
    const wait_seconds = Math.max(0, deadline - now());
    const message = { type: "lease.acquire", ...fields, wait_seconds, token };
    const verdict = await holding.request(message, false);
    if (verdict.code === "stale_token") around?.lose(`the room refused ${verdict.id}`);
    else if (!verdict.ok) throw new Refused(verdict);
    return verdict.ok;
  });
}

/** Waits until the seat is vacant and bids for it, until a bid wins (C2, C3). */
export function elect(session: Session, signal: Signal): Promise<Holding> {
  const { gateway, state } = session;
  let standing = false;
  return obtain(session, "seat", "the coordinator's seat", signal, async (holding) => {
    if (!standing) await session.heartbeat();
    const { coordinator } = await gateway.state({ signal: holding.signal, forever: true });
    try {
      standing = true;
      if (coordinator.request) {
        await gateway.until(`leases/${coordinator.request}`, ["ended"], holding.signal);
      }
      const bid = { type: "coordinator.heartbeat", epoch: coordinator.epoch + 1 };
      const verdict = await holding.request(bid, true);
      standing = verdict.code !== "not_eligible"; // a process of the same name may have withdrawn
      // The turn comes sooner if a candidate ahead falls silent.
      if (!verdict.ok) await sleep(Math.min(state.heartbeat_seconds / 4, 1), holding.signal);
      return verdict.ok;
    } catch (error) {
      if (error instanceof NotFound || error instanceof OutcomeUnknown) return false;
      throw error;
    }
  });
}
