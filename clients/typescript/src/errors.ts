import { fitText, MAX_SECONDS, type Verdict } from "./wire.js";

/** The base of every error below. */
export class RoomlogError extends Error {
  override name = this.constructor.name;
}

/** The room refused the request, so it changed nothing. `code` says why. */
export class Refused extends RoomlogError {
  readonly code: string;
  constructor(readonly verdict: Verdict) {
    super(`${verdict.code}: ${verdict.detail}`);
    this.code = verdict.code;
  }
}

/** The gateway turned the request down, with a `code` such as `unauthorized` or `too_large`. */
export class GatewayError extends RoomlogError {
  constructor(
    readonly code: string,
    detail: string,
  ) {
    super(`${code}: ${detail}`);
  }
}

/** The credential is not for that room or that message. Nothing changed. */
export class Forbidden extends GatewayError {}

/** A large value that the log names is missing or damaged. */
export class ValueLost extends GatewayError {}

/** The entries asked for were compacted away. `first` is the oldest position that is left. */
export class Trimmed extends GatewayError {
  constructor(
    readonly first: number,
    detail: string,
  ) {
    super("trimmed", `${detail}; \`after: "msg_${(first - 1).toString(16)}"\` gives the rest`);
  }
}

/** The call needs protocol 2, and the room is on 1. In a handler it ends the task for good. */
export class NeedsUpgrade extends RoomlogError {}

/** No gateway answered in time, or the room has been left. */
export class LogUnreachable extends RoomlogError {}

/** A message went out and no verdict came back: it may or may not have been applied. */
export class OutcomeUnknown extends LogUnreachable {}

/** The log was deleted, recreated or rolled back. All that was held is lost: join again. */
export class HistoryChanged extends RoomlogError {}

/** The room knows no such task, proposal or barrier, or has forgotten it. */
export class NotFound extends RoomlogError {}

/** The lease ended while its holder still wanted it. Somebody else may hold it now. */
export class LeaseLost extends RoomlogError {}

/** The coordinator has lost its seat. */
export class Deposed extends LeaseLost {}

/** The task is `dead`, `cancelled` or `expired`, as `state` says. */
export class TaskFailed extends RoomlogError {
  constructor(
    readonly taskId: string,
    readonly state: string,
    readonly error: string | null,
  ) {
    super(`task ${taskId} is ${state}${error ? `: ${error}` : ""}`);
  }
}

/** No choice was committed in time. */
export class DecisionFailed extends RoomlogError {}

/** A person aborted the barrier. */
export class BarrierAborted extends RoomlogError {}

/** No signal came within `withinSeconds`, or the attempt ran past its time limit. */
export class TimeoutError extends RoomlogError {}

/** The task gives up its worker, and later runs from the top. Let it pass. */
export class Suspended extends RoomlogError {}

/** Throw it in a handler to end the task for good, with no further attempt. */
export class GiveUp extends RoomlogError {}

/** Throw it in a handler to set the task aside until a person retries or cancels it. */
export class Park extends RoomlogError {}

/** Throw it in a step or a handler to run that again after `seconds`, at no cost in attempts. */
export class RetryLater extends RoomlogError {
  constructor(readonly seconds: number) {
    super(`try again in ${seconds} s`);
    if (!(seconds >= 0 && seconds <= MAX_SECONDS)) {
      throw new RangeError(`RetryLater takes 0 to ${MAX_SECONDS} seconds, not ${seconds}`);
    }
  }
}

/** @internal For `catch`: returns a refusal with this code, and throws any other error. */
export const tolerate = (code: string) => (error: unknown) => {
  if (!(error instanceof Refused && error.code === code)) throw error;
  return error;
};

/** @internal For `catch`: throws any error but `NotFound`. */
export function unlessNotFound(error: unknown): undefined {
  if (!(error instanceof NotFound)) throw error;
}

/** @internal */
export function describe(error: unknown): string {
  try {
    return fitText(String(error));
  } catch {
    return "an error that cannot be written as text";
  }
}

/** @internal `error`, the errors that it groups, and those that caused it. */
export function chainOf(error: unknown): Set<unknown> {
  const found = new Set([error]);
  for (const each of found) {
    if (each instanceof Error && each.cause) found.add(each.cause);
    if (each instanceof AggregateError) for (const inner of each.errors) found.add(inner);
  }
  return found;
}

/** @internal Whether the same message could never be sent, however often it was tried. */
export const unsendable = (error: unknown) =>
  error instanceof TypeError ||
  error instanceof RangeError ||
  (error instanceof GatewayError &&
    ["malformed", "too_large", "unknown_type"].includes(error.code));
