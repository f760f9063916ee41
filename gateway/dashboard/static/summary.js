// The room in four figures.

import { awaitsVoteOf } from "./agreements.js";
import { h } from "./dom.js";
import { number, plural } from "./format.js";
import { button, timeLeft } from "./parts.js";

/** Counts of what will not move until a person acts, by noun. */
export function needs({ state, columns }, me) {
  return Object.entries({
    task: columns.stuck.length,
    vote: Object.values(state.decisions).filter((each) => awaitsVoteOf(me.agent, each)).length,
    barrier: Object.values(state.barriers).filter((each) => each.state === "escalated").length,
  }).filter(([, count]) => count > 0);
}

export const total = (counts) => counts.reduce((sum, [, count]) => sum + count, 0);

function figure(id, label, value, note, tone) {
  return h(
    "div.figure",
    { id, class: tone },
    h("h2", label),
    h("div.line", h("strong", value), note),
  );
}

export function summary(view) {
  const { state, columns, tasks, members } = view.snapshot;
  const seat = state.coordinator;
  const live = [...members.values()].filter((member) => member.live).length;
  const wanted = needs(view.snapshot, view.me);
  const note = (text) => h("span.sub.text", text);
  const link = ([noun, count]) =>
    button(plural(count, noun), () => document.getElementById(`${noun}s`).scrollIntoView(), {
      key: noun,
      class: "link",
    });
  const share = (name) =>
    columns[name].length > 0 &&
    h("i", {
      key: name,
      class: name,
      title: `${columns[name].length} ${name}`,
      style: { "flex-grow": columns[name].length },
    });
  return h(
    "div.summary",
    { key: "summary" },
    figure("progress", "Tasks finished", number(columns.finished.length), [
      h("span.sub", `of ${number(tasks.size)}`),
      h("span.shares", ["finished", "running", "stuck", "waiting"].map(share)),
    ]),
    figure("present", "Members live", number(live), note(`of ${number(members.size)}`)),
    figure("coordinator", "Coordinator", seat.holder ?? (seat.epoch ? "Vacant" : "None"), [
      note(seat.epoch ? `epoch ${seat.epoch}` : "no election yet"),
      seat.holder && timeLeft(view, seat.request, seat),
    ]),
    figure(
      "needs",
      "Needs a person",
      number(total(wanted)),
      wanted.length ? h("span.text", wanted.map(link)) : note("all clear"),
      wanted.length ? "warn" : null,
    ),
  );
}
