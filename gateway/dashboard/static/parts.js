// Small pieces that several panels share.

import { h } from "./dom.js";
import { brief, duration, hueOf, number } from "./format.js";

const PAGE = 20;
const TONES = {
  good: ["completed", "committed", "released", "succeeded", "applied"],
  busy: ["running", "claimed", "locked", "started"],
  warn: ["parked", "backoff", "escalated", "revoked"],
  bad: ["dead", "expired", "failed", "aborted", "lapsed"],
};

export const toneOf = (state) => Object.keys(TONES).find((tone) => TONES[tone].includes(state));
export const badge = (state, tone = toneOf(state)) => h("span.badge", { class: tone }, state);
export const empty = (...words) => h("p.empty", words);
export const json = (value) => h("pre", { tabindex: 0 }, brief(value, 20_000, 2));

export function agent(name) {
  return h("span.agent", { title: name, style: { "--hue": hueOf(name) } }, name);
}

export function panel(id, title, note, ...body) {
  return h(
    "section.panel",
    { id, key: id, "aria-labelledby": `${id}-title` },
    h("header", h("h2", { id: `${id}-title` }, title), note),
    body,
  );
}

export function button(label, onclick, props = {}) {
  return h("button", { type: "button", onclick, ...props }, label);
}

/** Only the first few of `items` are drawn, however many there are. */
export function some(view, name, items, draw, first = 6) {
  const count = first + (view.shown.get(name) ?? 0);
  const more = () => view.showMore(name, PAGE);
  return [
    h("ul.list", { key: "list" }, items.slice(0, count).map(draw)),
    items.length > count &&
      button(`${number(items.length - count)} more`, more, { class: "more", key: "more" }),
  ];
}

/** The time left on `thing`. At zero it is only "due": the room alone says that it has ended. */
export function timeLeft(view, key, thing, length) {
  const left = view.snapshot.secondsLeft(key, thing.remaining_seconds, view.now);
  const share = length ? Math.min(1, left / length) : 1;
  return h(
    "span.left",
    { class: share < 0.34 || left === 0 ? "low" : null },
    length != null && h("i.ring", { style: { "--share": `${Math.round(share * 100)}%` } }),
    left > 0 ? duration(left) : "due",
  );
}
