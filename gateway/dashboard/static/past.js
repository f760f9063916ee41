// The room as of an earlier message. The gateway replays it; this only asks, one state at a time.

import { Problem, sleep } from "./api.js";
import { idOf, positionOf } from "./format.js";
import { Snapshot } from "./snapshot.js";
import { Trail } from "./trail.js";

const AROUND = 1000;

export class Past {
  snapshot = null;
  message = null;
  trail = null;
  problem = null;
  #watch;
  #changed;
  #loading = false;
  #closed = false;

  constructor(watch, changed) {
    this.#watch = watch;
    this.#changed = changed;
  }

  close() {
    this.#closed = true;
  }

  async go(position) {
    this.position = position;
    if (this.#loading) return;
    this.#loading = true;
    while (!this.#closed && this.snapshot?.position !== this.position) {
      try {
        await this.#load(this.position);
      } catch (error) {
        if (!(error instanceof Problem)) reportError(error);
        if (error.code === "trimmed" && positionOf(error.first) > this.#watch.first) {
          this.#watch.first = positionOf(error.first);
        } else {
          await this.#backOff(error);
        }
        this.position = Math.max(this.position, this.#watch.first);
      }
      this.#changed();
    }
    this.problem = null;
    this.#loading = false;
  }

  async #backOff(problem) {
    this.problem = problem;
    this.#changed();
    await sleep(1000);
  }

  async #load(position) {
    const watch = this.#watch;
    const [state, page] = await Promise.all([
      watch.call("state", { query: { at: idOf(position) } }),
      watch.call("messages", { query: { after: idOf(position - 1), limit: 1 } }),
    ]);
    const known = [watch.trail, this.trail].find((trail) => trail?.entry(position));
    this.trail = known ?? (await this.#trailAround(position));
    this.snapshot = new Snapshot(state);
    this.message = page.messages[0];
    this.problem = null;
  }

  async #trailAround(position) {
    const trail = new Trail(Math.max(this.#watch.first - 1, position - AROUND));
    for (let more = true; more && trail.last < position + AROUND;) {
      const query = { after: idOf(trail.last), limit: AROUND };
      const page = await this.#watch.call("messages", { query });
      for (const message of page.messages) trail.add(message);
      more = page.more;
    }
    return trail;
  }
}
