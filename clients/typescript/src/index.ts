export {
  BarrierAborted,
  DecisionFailed,
  Deposed,
  Forbidden,
  GatewayError,
  GiveUp,
  HistoryChanged,
  LeaseLost,
  LogUnreachable,
  NeedsUpgrade,
  NotFound,
  OutcomeUnknown,
  Park,
  Refused,
  RetryLater,
  RoomlogError,
  Suspended,
  TaskFailed,
  TimeoutError,
  Trimmed,
  ValueLost,
} from "./errors.js";
export type { Barrier, Decision, Passage, TaskHandle, Update } from "./handles.js";
export type { Json } from "./json.js";
export type { Message } from "./messages.js";
export type { Leader, Lease, LeaseHandle, TaskOptions } from "./operations.js";
export { type JoinOptions, join, type Room } from "./room.js";
export type { Handler, StepOptions, Task } from "./task.js";
export type { BarrierStatus, DecisionStatus, TaskStatus, Verdict } from "./wire.js";
export type { WorkOptions } from "./worker.js";
