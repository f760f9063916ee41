// Durable steps: the start is in the log before the effect runs, and a result is replayed (A1).

import { context } from "./async.js";
import type { Attempt } from "./attempt.js";
import { Branches } from "./branches.js";
import { describe, GiveUp, Park, RetryLater, unsendable } from "./errors.js";
import { copy } from "./json.js";
import type { StepOptions } from "./task.js";

type Effect = (key: string) => unknown;

export class Steps {
  readonly branches: Branches;
  readonly #inUse = new Set<string>();

  constructor(private readonly attempt: Attempt) {
    this.branches = new Branches(attempt);
  }

  async run(name: string, effect: Effect, options: StepOptions<unknown>): Promise<unknown> {
    const { attempt } = this;
    if (typeof effect !== "function") throw new GiveUp(`step ${name} needs a function to call`);
    if (this.#inUse.has(name)) throw new GiveUp(`step ${name} is used twice: name each step apart`);
    const nested = context.getStore()?.step !== undefined; // then the outer step waits
    this.#inUse.add(name);
    for (;;) {
      const until = this.#retryAt(name);
      try {
        if (until && !nested) await attempt.sleepUntil(until);
        if (nested) attempt.check();
        else attempt.checkOpen();
        return copy(await attempt.running.add(attempt.busy(this.#resolve(name, effect, options))));
      } catch (error) {
        if (error instanceof RetryLater && !nested && this.#retryAt(name)) continue;
        this.#inUse.delete(name);
        throw error;
      }
    }
  }

  #retryAt(name: string): number {
    const step = this.attempt.steps.get(name);
    return (step?.status === "failed" && Date.parse(Object(step.result).retry_at)) || 0;
  }

  async #resolve(name: string, effect: Effect, { once, reconcile }: StepOptions<unknown>) {
    const { attempt, branches } = this;
    await branches.enter(name);
    const earlier = this.#retryAt(name) ? undefined : attempt.steps.get(name);
    if (earlier?.status === "succeeded") return earlier.result;
    const late = attempt.grant.late_results?.find((each) => each.step === name);
    if (late) return this.#succeed(name, late.result);
    if (earlier && reconcile) {
      const found = await reconcile(attempt.key(name));
      if (found != null && found !== false) return this.#succeed(name, found);
    } else if (earlier?.status === "started" && once) {
      // A retry runs every step in doubt again, so the error names them all.
      const doubts = [...attempt.steps].filter(([, step]) => step.status === "started");
      const named = doubts.map(([step, { by }]) => `step ${step} was started by ${by}`);
      throw new Park(`${named.join(", and ")} and may have happened`);
    }
    await branches.goOnTo(name);
    await attempt.log(name, "started");
    attempt.check();
    let result: unknown;
    try {
      result = await context.run({ ...context.getStore(), step: name }, effect, attempt.key(name));
    } catch (error) {
      attempt.check(); // an effect that was aborted stays in doubt
      if (error instanceof RetryLater) {
        const retry_at = attempt.session.gateway.timeIn(error.seconds);
        const waits = (await attempt.session.protocol()) > 1;
        await attempt.log(name, "failed", waits ? { retry_at } : describe(error));
        throw error;
      }
      // An error does not prove that nothing happened, so a once-only step stays in doubt too.
      if (!once) await attempt.log(name, "failed", describe(error));
      // No branch that leaves out a required step can complete the task.
      if (!attempt.grant.required_steps?.includes(name)) {
        branches.raised(name, { step: name, error, status: once ? "started" : "failed" });
      }
      throw error;
    }
    return this.#succeed(name, result);
  }

  async #succeed(name: string, result: unknown): Promise<unknown> {
    try {
      await this.attempt.log(name, "succeeded", result);
      return result;
    } catch (error) {
      // Another attempt would repeat the effect, and fail the same way.
      if (unsendable(error)) throw new Park(`step ${name} ran, but cannot be logged: ${error}`);
      throw error;
    }
  }
}
