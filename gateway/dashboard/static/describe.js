// One message and its verdict, in a few words. Nothing here decides anything.

import { brief, positionOf, subjectOf } from "./format.js";

const FENCES = new Set(["stale_token", "stale_epoch"]);
const ROUTINE = new Set(["room.tick", "lease.renew", "member.heartbeat", "coordinator.heartbeat"]);
const ALARMS = new Set([
  "lease.lapsed",
  "lease.revoked",
  "task.dead",
  "task.parked",
  "task.expired",
  "decision.failed",
  "barrier.escalated",
  "barrier.aborted",
]);
const FIELDS = ["step", "status", "resources", "key", "choice", "outcome", "error", "reason"];

/** The little that is kept of each message. Its payload is fetched again when it is wanted. */
export function describe(message) {
  const { verdict } = message;
  const events = verdict.events ?? [];
  const type = brief(message.type, 60) || "(not a message)";
  const fenced = FENCES.has(verdict.code);
  const alarms = events.filter((event) => ALARMS.has(event.type));
  const idle = verdict.code === "no_task" || (verdict.ok && ROUTINE.has(type));
  return {
    position: positionOf(message.id),
    ms: Date.parse(message.ts),
    from: brief(message.from, 64),
    type,
    about: about(message),
    refusal: verdict.ok ? null : verdict.code,
    duplicate: Boolean(verdict.duplicate),
    fenced,
    alarms: alarms.slice(0, 3).map(describeEvent),
    incident: fenced || alarms.length > 0,
    routine: idle && events.length === 0,
  };
}

function about(message) {
  const subject = message.task_id ?? message.verdict.task_id ?? message.proposal_id ?? message.phase;
  const parts = [subject, ...FIELDS.map((name) => message[name])];
  if (message.verdict.elected) parts.push(`elected, epoch ${message.verdict.epoch}`);
  if (message.to != null) parts.push(`to ${words(message.to)}`);
  if (subject == null) parts.push(message.payload);
  return brief(parts.map(words).filter(Boolean).join(" · "), 160);
}

function words(value) {
  return Array.isArray(value) ? value.slice(0, 8).map((each) => brief(each)).join(", ") : brief(value);
}

export function describeEvent(event) {
  const [family, outcome] = event.type.replace("_", " ").split(".");
  if (event.holder) return `${event.holder}'s ${family} on ${subjectOf(event)}: ${outcome}`;
  const missing = event.missing ? `, missing ${words(event.missing)}` : "";
  return `${family} ${brief(event.task_id ?? event.proposal_id ?? event.phase)}: ${outcome}${missing}`;
}
