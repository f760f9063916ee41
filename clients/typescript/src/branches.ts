// Keeps a handler on the branch that it took after catching a step's error (section 14).
//
// Just before the handler's next step, the failed one is logged again with a note, and later
// attempts get the error from that without the effect. If the handler calls the step again, the
// note first moves to a step of its own, `caught:N:NAME`.

import type { Attempt } from "./attempt.js";
import { chainOf, describe, Park } from "./errors.js";
import { fitLabel, fitText, type Step } from "./wire.js";

interface Note {
  error: string;
  went_on_to: string;
  call?: number;
  attributes?: object;
}

interface Failure {
  step: string; // the one that holds its note
  error: unknown;
  status: Step["status"];
  note?: Note;
  offBranch?: boolean; // from its replay until the handler reaches `went_on_to`
}

export class Counter extends Map<string, number> {
  /** Adds `amount`, and returns the new count. */
  add(key: string, amount = 1): number {
    const count = (this.get(key) ?? 0) + amount;
    this.set(key, count);
    return count;
  }
}

function noteIn(step: Step | undefined): Note | undefined {
  const note = step?.status === "succeeded" ? undefined : (step?.result as Note | undefined);
  return typeof note?.error === "string" && typeof note.went_on_to === "string" ? note : undefined;
}

/** The error's own numbers, booleans and short strings, such as `code` and `status`. */
function attributesOf(error: unknown): object {
  const fits = (value: unknown) =>
    typeof value === "string"
      ? fitText(value) === value
      : Number.isFinite(value) || value === !!value;
  const own = error instanceof Error ? Object.entries(error) : [];
  return Object.fromEntries(own.filter(([, value]) => fits(value)).slice(0, 20));
}

export class Branches {
  readonly #failures = new Map<string, Failure>();
  readonly #called = new Set<string>();
  readonly #raised = new Counter(); // how many calls of each step have failed
  readonly #moved = new Counter(); // how many of its moved notes are behind the handler
  #noting: Promise<unknown> = Promise.resolve();

  constructor(private readonly attempt: Attempt) {
    attempt.onFailure.push((error) => this.#onFailure(error));
  }

  /** The step `name` throws at the handler. */
  raised(name: string, failure: Failure): void {
    this.#failures.set(name, failure);
    this.#raised.add(name);
  }

  /** The handler is at the step, spawn or wait `name`, which `isNew` if no attempt was before. */
  async reach(name: string, isNew: boolean): Promise<void> {
    this.#called.add(name);
    this.#failures.delete(name);
    for (const failure of this.#failures.values()) {
      if (!failure.offBranch) continue;
      failure.offBranch = failure.note?.went_on_to !== name;
      if (isNew && failure.offBranch) await this.#park(failure, `went on to ${name}`);
    }
  }

  /** The handler calls the step `name`. Throws this call's error again, if it was caught. */
  async enter(name: string): Promise<void> {
    const { steps } = this.attempt;
    await this.reach(name, !steps.has(name));
    const aside = () => fitLabel(`caught:${this.#moved.add(name, 0) + 1}:${name}`);
    for (; steps.has(aside()); this.#moved.add(name)) this.#replay(name, aside());
    this.#replay(name, name);
    const note = noteIn(steps.get(name));
    if (note) await this.attempt.log(aside(), "failed", note);
  }

  /** The effect of `name` is about to run: notes each error that the handler has survived. */
  async goOnTo(name: string): Promise<void> {
    const note = async () => {
      for (const [other, failure] of this.#failures) {
        if (failure.note) continue;
        const attributes = attributesOf(failure.error);
        const call = this.#raised.get(other);
        failure.note = { error: describe(failure.error), went_on_to: name, call, attributes };
        await this.attempt.log(other, failure.status, failure.note);
      }
    };
    // A parallel step must not run before the notes are in the log.
    this.#noting = this.#noting.then(note);
    await this.#noting;
  }

  /** An error that ends the attempt after all is a plain failure, and loses its note. */
  async #onFailure(error: unknown): Promise<void> {
    const causes = chainOf(error);
    for (const failure of this.#failures.values()) {
      if (!failure.note || !causes.has(failure.error)) continue;
      if (failure.offBranch) await this.#park(failure, "did not catch it");
      await this.attempt.log(failure.step, failure.status, failure.note.error);
    }
  }

  #replay(name: string, step: string): void {
    const logged = this.attempt.steps.get(step);
    const note = noteIn(logged);
    if (!logged || !note || (note.call ?? 1) <= (this.#raised.get(name) ?? 0)) return;
    const [, kind = "Error", message = note.error] =
      /^([\w.]+)(?:: |$)(.*)/s.exec(note.error) ?? [];
    const error = Object.assign(new Error(message), { ...note.attributes, name: kind });
    const offBranch = !this.#called.has(note.went_on_to);
    this.raised(name, { step, error, status: logged.status, note, offBranch });
    throw error;
  }

  async #park({ step, note }: Failure, what: string): Promise<never> {
    // A person's retry of a parked task clears each step that stands as started.
    await this.attempt.log(step, "started", note);
    throw new Park(
      `an earlier attempt went on to ${note?.went_on_to} after step ${step} threw ` +
        `${note?.error.slice(0, 200)}, but this one ${what}; a retry runs ${step} again`,
    );
  }
}
