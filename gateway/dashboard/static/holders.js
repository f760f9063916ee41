// Who is in the room, and who holds or waits for which resources.

import * as actions from "./actions.js";
import { h } from "./dom.js";
import { brief, duration, number, plural } from "./format.js";
import { agent, badge, empty, panel, some, timeLeft } from "./parts.js";

export function members(view) {
  const { state, members: all } = view.snapshot;
  const seat = state.coordinator;
  const held = new Map();
  for (const { holder } of state.leases) held.set(holder, (held.get(holder) ?? 0) + 1);
  const rank = ([name, member]) => (name === seat.holder ? 0 : member.left ? 2 : 1);
  const found = [...all]
    .filter(([name, member]) => view.matches(name, ...member.capabilities))
    .sort((a, b) => rank(a) - rank(b) || b[1].live - a[1].live || (a[0] < b[0] ? -1 : 1));

  function row([name, member]) {
    const silent = member.silent_seconds + (view.now - view.snapshot.takenAt) / 1000;
    const holds = held.has(name) && `holds ${number(held.get(name))}`;
    return h(
      "li.line.member",
      { key: name, class: member.live ? "live" : "away" },
      agent(name),
      h(
        "span.text.sub",
        brief([member.candidate && "candidate", ...member.capabilities].filter(Boolean).join(", ")),
      ),
      name === seat.holder && [badge("coordinator", "seat"), actions.revoke(view, seat)],
      holds && h("span.sub", holds),
      !member.live &&
        badge(member.left ? "left" : `silent ${duration(silent)}`, holds ? "warn" : null),
    );
  }

  return panel(
    "members",
    "Members",
    null,
    found.length
      ? some(view, "members", found, row, 9)
      : empty(all.size ? "No match." : "Nobody has spoken yet."),
  );
}

// Which paths overlap is the room's business. A waiter is shown under a lease that has one of the
// very paths that it wants, or that its verdict named as being in its way.
function waitsFor(view, lease) {
  const paths = new Set(lease.resources);
  return (place) =>
    [...place.resources, ...view.trail.inTheWayOf(place.request)].some((path) => paths.has(path));
}

export function leases(view) {
  const { state } = view.snapshot;
  const fits = (lease) => view.matches(lease.holder, lease.note, lease.task_id, ...lease.resources);
  const all = state.leases.filter((lease) => lease.resources.length > 0);
  const [held, queue] = [all.filter(fits), state.queue.filter(fits)];
  const placed = new Set();

  const waiter = (place) =>
    h(
      "li.line.waiter",
      { key: place.request },
      agent(place.holder),
      h("span.text.sub", { title: place.note }, `waits for ${brief(place.resources.join(", "))}`),
      actions.revoke(view, place),
    );

  function row(lease) {
    const behind = queue.filter((place) => !placed.has(place)).filter(waitsFor(view, lease));
    for (const place of behind) placed.add(place);
    const names = brief(lease.resources.join(", "), 400);
    return h(
      "li.item.lease",
      { key: lease.request },
      h(
        "div.line",
        h("code.text.path", { title: names }, names),
        lease.mode === "shared" && badge("shared"),
        lease.state !== "held" && badge(lease.state),
        timeLeft(view, lease.request, lease, lease.lease_seconds),
      ),
      h(
        "div.line.sub",
        agent(lease.holder),
        h("span.text", { title: lease.note }, brief(lease.note ?? lease.task_id)),
        actions.revoke(view, lease),
      ),
      behind.length > 0 && h("div.queue", some(view, `queue ${lease.request}`, behind, waiter, 3)),
    );
  }

  const rows = some(view, "leases", held, row, 4);
  const others = queue.filter((place) => !placed.has(place));
  return panel(
    "leases",
    "Leases",
    all.length > 0 &&
      h("span.note", `${number(all.length)} held, ${number(state.queue.length)} queued`),
    rows,
    others.length > 0 &&
      h("div.queue", h("h3", "Also queued"), some(view, "queue", others, waiter, 3)),
    held.length + queue.length === 0 &&
      (all.length
        ? empty("No match.")
        : empty("No resource is held. Take one with ", h("code", "roomlog lock"), ".")),
  );
}

export function records(view) {
  const all = Object.entries(view.snapshot.state.records).filter(
    ([, record]) => record.value !== null,
  );
  const row = ([key, record]) =>
    h(
      "li.item",
      { key },
      h("div.line", h("b.text", key), agent(record.by), badge(`v${record.version}`)),
      h("div.line.sub", h("code.text", brief(record.value, 200))),
    );
  const found = all.filter(([key, record]) => view.matches(key, record.by));
  return (
    found.length > 0 &&
    panel(
      "records",
      "Records",
      h("span.note", plural(all.length, "key")),
      some(view, "records", found, row, 3),
    )
  );
}
