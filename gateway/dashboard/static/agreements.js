// Votes and barriers.

import * as actions from "./actions.js";
import { h } from "./dom.js";
import { brief, number } from "./format.js";
import { badge, empty, panel, some, timeLeft } from "./parts.js";

const NAMES_SHOWN = 24;
const OPTIONS_SHOWN = 20;
const URGENCY = new Map([
  ["escalated", 0],
  ["locked", 1],
  ["open", 1],
]);

const urgentFirst = (things) =>
  things.reverse().sort((a, b) => (URGENCY.get(a.state) ?? 2) - (URGENCY.get(b.state) ?? 2));

export const awaitsVoteOf = (name, decision) =>
  decision.state === "open" &&
  decision.voters.includes(name) &&
  !Object.hasOwn(decision.votes, name);

function names(label, all, tone) {
  if (all.length === 0) return null;
  const rest = all.length - NAMES_SHOWN;
  return h(
    "p.names",
    { class: tone },
    h("span.sub", label),
    all.slice(0, NAMES_SHOWN).map((name) => h("span.chip", name)),
    rest > 0 && h("span.sub", `and ${number(rest)} more`),
  );
}

function tally(label, count, of, tone, title) {
  return h(
    "div.line.tally",
    { title },
    h("span.text", label),
    h(
      "span.meter",
      { class: tone },
      h("i", { style: { width: `${Math.min(100, (100 * count) / of)}%` } }),
    ),
    h("span.sub", `${number(count)} of ${number(of)}`),
  );
}

export function votes(view) {
  const all = Object.values(view.snapshot.state.decisions);
  const found = all.filter((each) => view.matches(each.proposal_id, each.question, ...each.voters));

  function row(decision) {
    const { proposal_id: id, state } = decision;
    const byChoice = new Map();
    for (const [voter, choice] of Object.entries(decision.votes)) {
      byChoice.set(choice, [...(byChoice.get(choice) ?? []), voter]);
    }
    const choices = decision.options.length ? [...new Set(decision.options)] : ["yes", "no"];
    const silent = decision.voters.filter((name) => !Object.hasOwn(decision.votes, name));
    const leading = [...byChoice].sort((a, b) => b[1].length - a[1].length).slice(0, OPTIONS_SHOWN);
    return h(
      "li.item",
      { key: id },
      h(
        "div.line",
        h(
          "b.wrap",
          { title: `${id}, proposed by ${decision.proposer}` },
          brief(decision.question, 300) || id,
        ),
        state === "open" ? timeLeft(view, `vote ${id}`, decision) : badge(state),
      ),
      leading.map(([choice, voters]) =>
        tally(
          choice,
          voters.length,
          decision.quorum,
          choice === decision.choice && "good",
          brief(voters.join(", "), 400),
        ),
      ),
      names(state === "open" ? "Yet to vote" : "Did not vote", silent, "missing"),
      h(
        "div.buttons",
        awaitsVoteOf(view.me.agent, decision) &&
          some(view, `options ${id}`, choices, (each) =>
            h("li", actions.vote(view, decision, each)),
          ),
        state === "locked" && decision.proposer === view.me.agent && actions.commit(view, decision),
      ),
    );
  }

  return panel(
    "votes",
    "Votes",
    null,
    found.length
      ? some(view, "votes", urgentFirst(found), row, 3)
      : empty(all.length ? "No match." : "Nothing has been put to a vote."),
  );
}

export function barriers(view) {
  const all = Object.values(view.snapshot.state.barriers);
  const found = all.filter((each) => view.matches(each.phase, ...each.roster));

  function row(barrier) {
    const { phase, state, roster, missing } = barrier;
    const arrived = Object.keys(barrier.arrived);
    const tone = { released: "good", escalated: "warn" }[state];
    return h(
      "li.item",
      { key: phase },
      h(
        "div.line",
        h("b.text", { title: `${phase}, opened by ${barrier.opener}` }, phase),
        state === "open" ? timeLeft(view, `barrier ${phase}`, barrier) : badge(state),
      ),
      tally("arrived", arrived.length, roster.length, tone, brief(arrived.join(", "), 400)),
      names(state === "released" ? "Dropped" : "Missing", missing, "missing"),
      state === "escalated" &&
        h(
          "div.buttons",
          actions.resolve(view, barrier, "release"),
          actions.resolve(view, barrier, "abort"),
        ),
    );
  }

  return panel(
    "barriers",
    "Barriers",
    null,
    found.length
      ? some(view, "barriers", urgentFirst(found), row, 3)
      : empty(all.length ? "No match." : "No barrier has been opened."),
  );
}
