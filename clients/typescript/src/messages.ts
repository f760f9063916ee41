// Applied messages, in order and once each (A4 to A6).

import { Scope, type Signal } from "./async.js";
import type { Query } from "./gateway.js";
import type { Session } from "./session.js";
import { type Entry, RESERVED } from "./wire.js";

/** A delivered message. `fields` is the whole JSON object that was sent. */
export interface Message {
  id: string;
  sender: string;
  ts: string;
  type: string;
  fields: Record<string, unknown>;
}

/** @internal The applied entries that pass the gateway's filter, until the room is left. */
export async function* applied(session: Session, query: Query, signal: Signal) {
  const scope = new Scope(session.signal, signal);
  try {
    for await (const page of session.gateway.pages("messages", query, { signal: scope.signal })) {
      for (const entry of page.messages) {
        scope.signal.throwIfAborted();
        if (entry.verdict.ok && !entry.verdict.duplicate) yield entry;
      }
    }
  } catch (error) {
    session.unlessLeft(error);
  } finally {
    scope.close();
  }
}

/** @internal */
export async function* messages(
  session: Session,
  types: readonly string[],
  after: string,
  includeOwn: boolean,
  signal: Signal,
): AsyncGenerator<Message, void> {
  const filters = types.length > 0 && types.length <= 64 && !/[,*]/.test(types.join(""));
  const values = types.some((type) => RESERVED.test(type)) ? "full" : "refs";
  const isForMe = ({ from, to }: Entry) =>
    (from === session.agent && includeOwn) ||
    (to ? [to].flat().includes(session.agent) : from !== session.agent);
  const query = { after, values, type: filters ? types.join() : undefined };
  for await (const entry of applied(session, query, signal)) {
    const { id, from, ts, verdict: _, ...fields } = entry;
    const named = types.includes(entry.type);
    if (RESERVED.test(entry.type) ? named : (named || !types.length) && isForMe(entry)) {
      yield { id, sender: from, ts, type: entry.type, fields };
    }
  }
}
