// The task board, and one task in full.

import * as actions from "./actions.js";
import { h } from "./dom.js";
import { brief, duration, number, plural } from "./format.js";
import { agent, badge, button, empty, json, panel, some, timeLeft, toneOf } from "./parts.js";

const TITLES = {
  waiting: "Waiting",
  running: "Running",
  stuck: "Needs a person",
  finished: "Finished",
};
const NONE = {
  waiting: "Nothing is waiting.",
  running: "Nothing is running.",
  stuck: "Nothing is stuck.",
  finished: "Nothing has finished.",
};
const RETRY_OFFERED = ["parked", "dead", "expired", "cancelled", "backoff"];
const CANCEL_OFFERED = ["open", "blocked", "backoff", "claimed", "running", "parked"];

export function board(view) {
  const total = view.snapshot.tasks.size;
  const column = ([name, tasks]) =>
    h(
      "div.column",
      { id: `column-${name}`, class: name },
      h("h3", TITLES[name], h("span.count", number(tasks.length))),
      tasks.length
        ? some(view, name, tasks, (task) => card(view, task, name), 4)
        : empty(view.filter ? "No match." : NONE[name]),
    );
  return panel(
    "tasks",
    "Tasks",
    total > 0 && h("span.note", plural(total, "task")),
    total
      ? h("div.columns", Object.entries(view.snapshot.search(view.filter)).map(column))
      : empty("No tasks yet. Announce one with ", h("code", "roomlog add"), "."),
  );
}

function card(view, task, column) {
  const worker = task.holder ?? task.history.at(-1)?.holder;
  const lease = view.snapshot.leases.get(task.request);
  const waits = task.waiting_on.length > 0 && `after ${task.waiting_on.slice(0, 9).join(", ")}`;
  const usual = ["open", "running", "completed"].includes(task.state);
  const before = task.history.at(task.state === "open" ? -1 : -2);
  return h(
    "li.card",
    { key: task.task_id },
    h(
      "div.line",
      button(task.task_id, () => view.openTask(task.task_id), {
        class: "name",
        title: task.task_id,
      }),
      !usual && badge(task.state),
      usual &&
        before &&
        badge(task.state === "open" ? before.outcome : `try ${task.history.length}`, "warn"),
    ),
    h(
      "div.line.sub",
      worker && (column === "running" || column === "finished")
        ? agent(worker)
        : h("span.text", brief(task.error || waits || task.payload) || `from ${task.producer}`),
      column !== "stuck" && pips(task),
      lease && timeLeft(view, lease.request, lease, lease.lease_seconds),
      column === "stuck" && actions.retry(view, task),
    ),
  );
}

function stepsOf(task) {
  const steps = new Map(task.required_steps.map((name) => [name, { status: "to do" }]));
  for (const [name, step] of Object.entries(task.steps)) steps.set(name, step);
  return [...steps];
}

function pips(task) {
  const pip = ([name, { status }]) =>
    h("i", { class: toneOf(status), title: `${name}: ${status}` });
  return h("span.pips", stepsOf(task).slice(0, 6).map(pip));
}

export function taskDetails(view, id) {
  const task = view.snapshot.tasks.get(id);
  if (!task) return empty("The room does not have this task at this point in its log.");
  const lease = view.snapshot.leases.get(task.request);
  const fact = (name, value) => value && h("div", h("dt", name), h("dd", value));
  const part = (title, body) => body && h("section", { key: title }, h("h3", title), body);
  const rows = (name, items, draw) =>
    items.length > 0 && some(view, name, items, (item) => h("li.item", draw(item)), 20);
  const link = (other) => button(other, () => view.openTask(other), { class: "link" });
  return [
    h(
      "div.line",
      badge(task.state),
      lease && [agent(lease.holder), timeLeft(view, lease.request, lease, lease.lease_seconds)],
      h(
        "span.buttons",
        RETRY_OFFERED.includes(task.state) && actions.retry(view, task),
        lease && actions.revoke(view, lease),
        CANCEL_OFFERED.includes(task.state) && actions.cancel(view, task),
      ),
    ),
    h("p.error", task.error),
    h(
      "dl",
      fact("Announced", [
        `by ${task.producer}, ${duration(task.age_seconds)} ago, in `,
        button(task.announcement, () => view.go(task.order), { class: "link" }),
      ]),
      fact("Attempts used", `${task.attempts} of ${task.max_attempts}`),
      fact("Needs", task.capabilities.join(", ")),
      fact("Resources", task.resources.join(", ")),
      fact(
        "Depends on",
        task.depends_on.length > 0 && task.depends_on.map((each) => [link(each), " "]),
      ),
    ),
    part("Payload", task.payload !== null && json(task.payload)),
    part(
      "Steps",
      rows("steps", stepsOf(task), ([name, step]) => [
        h("div.line", h("b.text", name), step.by && agent(step.by), badge(step.status)),
        step.result != null && json(step.result),
      ]),
    ),
    part(
      "Attempts",
      rows("attempts", task.history, (attempt) => [
        h(
          "div.line",
          agent(attempt.holder),
          h("code.text", `token ${attempt.token}`),
          badge(attempt.outcome),
        ),
        h("p.error", attempt.error),
      ]),
    ),
    part(
      "Late results, refused but kept",
      rows("late", task.late_results, (late) => [
        h("div.line", h("b.text", late.step ?? "The task's result"), agent(late.by)),
        late.result != null && json(late.result),
      ]),
    ),
    part("Result", task.result !== null && json(task.result)),
  ];
}
