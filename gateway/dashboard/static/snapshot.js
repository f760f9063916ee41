// One answer from /state, arranged once for the many times that it is drawn.

import { positionOf } from "./format.js";

export const COLUMNS = {
  waiting: ["open", "backoff", "blocked"],
  running: ["claimed", "running"],
  stuck: ["parked", "dead", "expired"],
  finished: ["completed", "cancelled"],
};
const COLUMN_OF = new Map(
  Object.entries(COLUMNS).flatMap(([name, states]) => states.map((state) => [state, name])),
);

export class Snapshot {
  #deadlines = new Map();
  #earlier;
  #search = null;

  constructor(state, previous) {
    this.state = state;
    this.position = positionOf(state.last_id);
    this.takenAt = performance.now();
    this.#earlier = previous ? previous.#deadlines : new Map();
    this.tasks = new Map(Object.entries(state.tasks));
    this.members = new Map(Object.entries(state.members));
    this.leases = new Map(state.leases.map((lease) => [lease.request, lease]));
    this.columns = Object.fromEntries(Object.keys(COLUMNS).map((name) => [name, []]));
    for (const task of this.tasks.values()) {
      task.order = positionOf(task.announcement);
      this.columns[COLUMN_OF.get(task.state) ?? "waiting"].push(task);
    }
    const granted = (task) => task.history.at(-1)?.token ?? 0;
    for (const tasks of Object.values(this.columns)) tasks.sort((a, b) => a.order - b.order);
    this.columns.finished.sort((a, b) => granted(b) - granted(a));
  }

  /** The columns, with only the tasks whose id, state, agents or error contain `text`. */
  search(text) {
    if (!text) return this.columns;
    if (this.#search?.text !== text) {
      const fits = (task) =>
        [task.task_id, task.state, task.holder, task.error, ...task.history.map((a) => a.holder)]
          .join("\n")
          .toLowerCase()
          .includes(text);
      const found = Object.entries(this.columns).map(([name, tasks]) => [name, tasks.filter(fits)]);
      this.#search = { text, columns: Object.fromEntries(found) };
    }
    return this.#search.columns;
  }

  /** The gateway rounds up to seconds. Keeping the best estimate stops a countdown from wobbling. */
  secondsLeft(key, remaining, now) {
    if (!this.#deadlines.has(key)) {
      const [latest, known] = [this.takenAt + remaining * 1000, this.#earlier.get(key)];
      this.#deadlines.set(key, known > latest - 1000 ? Math.min(known, latest) : latest);
    }
    return Math.max(0, Math.min(remaining, (this.#deadlines.get(key) - now) / 1000));
  }
}
