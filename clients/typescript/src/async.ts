// Time and cancellation. Every duration is in seconds, on the monotonic clock.

import { AsyncLocalStorage } from "node:async_hooks";
import { setMaxListeners } from "node:events";
import type { Attempt } from "./attempt.js";
import type { Holding } from "./holding.js";

export type Signal = AbortSignal | undefined;

/** What the running code is inside of. */
export const context = new AsyncLocalStorage<{
  attempt?: Attempt;
  step?: string;
  lease?: Holding;
}>();

export const now = () => performance.now() / 1000;
export const ignore = () => {};

/** Calls `action` after `seconds`, even more than `setTimeout` takes. Returns a way to cancel. */
export function after(seconds: number, action: () => void): () => void {
  const due = now() + seconds;
  const arm = () => setTimeout(fire, Math.max(0, Math.min(due - now(), 86_400)) * 1000);
  const fire = () => {
    if (now() >= due) action();
    else timer = arm();
  };
  let timer = arm();
  return () => clearTimeout(timer);
}

/** Aborts when any of its parents does. Unlike `AbortSignal.any`, it can let go of them. */
export class Scope extends AbortController {
  readonly #undo: (() => void)[] = [];

  constructor(...parents: Signal[]) {
    super();
    for (const parent of parents) this.on(parent, () => this.abort(parent?.reason));
  }

  on(signal: Signal, action: () => void): void {
    if (!signal) return;
    if (signal.aborted) action();
    setMaxListeners(0, signal); // any number of waits may share it
    signal.addEventListener("abort", action);
    this.#undo.push(() => signal.removeEventListener("abort", action));
  }

  after(seconds: number, action: () => void): void {
    this.#undo.push(after(seconds, action));
  }

  close(): void {
    for (const undo of this.#undo.splice(0)) undo();
  }
}

/** Runs `work` with a signal that aborts when any of `parents` does. */
export async function scoped<T>(parents: Signal[], work: (scope: Scope) => Promise<T>): Promise<T> {
  const scope = new Scope(...parents);
  try {
    return await work(scope);
  } finally {
    scope.close();
  }
}

/** Waits for `work`, unless a signal aborts first. The work itself goes on. */
export function abortable<T>(work: Promise<T>, ...signals: Signal[]): Promise<T> {
  return scoped(signals, (scope) => {
    return new Promise<T>((resolve, reject) => {
      scope.on(scope.signal, () => reject(scope.signal.reason));
      work.then(resolve, reject);
    });
  });
}

/** Waits until `work` has settled, but no longer than `seconds`. */
export function atMost(
  seconds: number,
  work: Promise<unknown>,
  ...signals: Signal[]
): Promise<void> {
  return scoped(signals, (scope) => {
    scope.after(seconds, () => scope.abort());
    return abortable(work, scope.signal).then(ignore, ignore);
  });
}

export function sleep(seconds: number, signal: Signal): Promise<void> {
  return scoped([], (scope) =>
    abortable(new Promise((done) => scope.after(seconds, done)), signal),
  );
}

/** Promises that have not settled yet. */
export class Pending {
  readonly #all = new Set<Promise<unknown>>();

  get size(): number {
    return this.#all.size;
  }

  add<T>(work: Promise<T>): Promise<T> {
    const settled: Promise<unknown> = work
      .then(ignore, ignore)
      .then(() => this.#all.delete(settled));
    this.#all.add(settled);
    return work;
  }

  async settled(): Promise<void> {
    while (this.#all.size) await Promise.all(this.#all);
  }
}

export class Semaphore {
  readonly #queue: (() => void)[] = [];

  constructor(public free: number) {}

  async inTurn<T>(work: () => Promise<T>): Promise<T> {
    if (this.free-- <= 0) await new Promise<void>((resolve) => this.#queue.push(resolve));
    return work().finally(() => {
      this.free++;
      this.#queue.shift()?.();
    });
  }
}

export function checkSeconds(options: Record<string, number | null | undefined>): void {
  for (const [name, value] of Object.entries(options)) {
    if (value != null && !(typeof value === "number" && value >= 0)) {
      throw new RangeError(`${name} is ${value}; it must be a number of seconds, 0 or more`);
    }
  }
}
