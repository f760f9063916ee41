// What the page is looking at: whose credential, which room, and when.

import { Api, sleep } from "./api.js";
import { clamp } from "./format.js";
import { Past } from "./past.js";
import * as session from "./session.js";
import { Watch } from "./watch.js";

const ROOMS_MS = 15_000;
const NO_ROOM_MS = 1000;

export class App {
  api = null;
  me = null; // the answer of /v1/rooms
  problem = null;
  watch = null;
  past = null;
  details = null; // {task} or {message: true}
  filter = "";
  shown = new Map();
  #placeTimer;

  constructor(changed) {
    this.changed = changed;
  }

  async start() {
    const place = session.readPlace();
    const token = session.token();
    this.#leave();
    if (!token) return;
    if (!/^[\w.-]+$/.test(token)) return this.signOut("that is not a token; one starts with rl_");
    const api = (this.api = new Api(token));
    while (this.api === api) {
      const answer = await api.call("").catch((problem) => problem);
      if (this.api !== api) return;
      if (answer.code === "unauthorized") return this.signOut(answer.message);
      this.problem = answer instanceof Error ? answer.message : null;
      if (!this.problem) {
        this.me = answer;
        const named = answer.scope.find((scope) => !scope.endsWith("*"));
        const room =
          place.room ?? answer.rooms.find((name) => name === "main") ?? answer.rooms[0] ?? named;
        if (!this.watch && room) this.enter(room, place.at);
      }
      this.changed();
      await sleep(this.watch ? ROOMS_MS : NO_ROOM_MS);
    }
  }

  signIn(token) {
    session.setToken(token.trim());
    this.start();
  }

  signOut(problem = null) {
    session.setToken(null);
    this.#leave();
    this.problem = problem;
  }

  #leave() {
    this.watch?.close();
    this.past?.close();
    this.api = this.me = this.watch = this.past = this.details = this.problem = null;
    this.changed();
  }

  enter(room, at = null) {
    this.watch?.close();
    this.shown.clear();
    const watch = (this.watch = new Watch(this.api, room, () => {
      if (watch !== this.watch) return;
      if (watch.problem?.code === "unauthorized") return this.signOut(watch.problem.message);
      if (this.past && !watch.snapshot) this.go(null);
      if (at && watch.status === "live") {
        this.go(at);
        at = null;
      }
      this.changed();
    }));
    this.go(null);
  }

  /** To the message at `position`, or with null to now. */
  go(position) {
    const { watch } = this;
    if (position === null || watch.last === 0) {
      this.past?.close();
      this.past = null;
    } else {
      this.past ??= new Past(watch, this.changed);
      this.past.go(clamp(position, watch.first, watch.last));
    }
    this.details = null;
    // Browsers limit how often a page may rewrite its address, and a drag would exceed that.
    clearTimeout(this.#placeTimer);
    this.#placeTimer = setTimeout(() => {
      if (this.watch === watch) session.writePlace({ room: watch.room, at: this.past?.position });
    }, 200);
    this.changed();
  }

  /** All that the panels need to draw one frame, or null until there is a state to show. */
  view() {
    const { watch, past, me, shown, changed } = this;
    if (!watch?.ready || watch.status === "denied") return null;
    const snapshot = past?.snapshot ?? watch.snapshot;
    const wanted = past && [watch.trail, past.trail].find((each) => each?.entry(past.position));
    const trail = wanted ?? past?.trail ?? watch.trail;
    const filter = this.filter.trim().toLowerCase();
    const open = (details) => {
      this.details = details;
      changed();
    };
    trail.adopt(snapshot.state);
    return {
      watch,
      past,
      me,
      shown,
      changed,
      snapshot,
      trail,
      filter,
      position: past?.position ?? watch.last,
      now: past?.snapshot ? snapshot.takenAt : Math.max(watch.now, snapshot.takenAt),
      matches: (...words) => !filter || words.some((word) => word?.toLowerCase().includes(filter)),
      go: (position) => this.go(position),
      openTask: (task) => open({ task }),
      openMessage: () => open({ message: true }),
      showMore(name, count) {
        shown.set(name, (shown.get(name) ?? 0) + count);
        changed();
      },
    };
  }
}
