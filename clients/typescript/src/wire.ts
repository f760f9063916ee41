// What crosses the wire. Fields keep the protocol's names, and only those in use are listed.

import { createHash } from "node:crypto";

export type Fields = Record<string, unknown>;

/** Applied (`ok`) or refused. The protocol's rule for each message lists its other fields. */
export interface Verdict {
  id: string;
  ok: boolean;
  code: string;
  detail?: string;
  duplicate?: boolean;
  differs?: string[];
  token?: number;
  epoch?: number;
  version?: number;
  task_id?: string;
  lease_seconds?: number;
  remaining_seconds?: number;
  steps?: Record<string, Step>;
  events?: { type: string; request?: string; holder?: string; resources?: string[] }[];
  [field: string]: unknown;
}

export interface Step {
  status: "started" | "succeeded" | "failed";
  by: string;
  result?: unknown;
}

export interface Entry extends Fields {
  id: string;
  from: string;
  ts: string;
  type: string;
  verdict: Verdict;
}

export interface Page {
  messages: Entry[];
  next: string;
  fingerprint: string | null;
  more: boolean;
  state?: string;
}

/** What a worker is told of its task. */
export interface Grant {
  task_id: string;
  attempt?: number;
  name?: string | null;
  parent?: string | null;
  payload?: unknown;
  meta?: unknown;
  resources?: string[];
  required_steps?: string[];
  steps?: Record<string, Step>;
  late_results?: { step?: string; result?: unknown }[];
}

/** A task, as `roomlog status --json` shows it. */
export interface TaskStatus {
  task_id: string;
  state: string;
  name: string | null;
  parent: string | null;
  holder: string | null;
  attempts: number;
  payload: unknown;
  steps: Record<string, Step>;
  result: unknown;
  error: string | null;
  [field: string]: unknown;
}

/** A proposal, as `roomlog status --json` shows it. */
export interface DecisionStatus {
  proposal_id: string;
  state: "open" | "locked" | "committed" | "failed";
  question: string;
  payload: unknown;
  voters: string[];
  options: string[];
  quorum: number;
  votes: Record<string, string>;
  choice: string | null;
  [field: string]: unknown;
}

/** A barrier, as `roomlog status --json` shows it. */
export interface BarrierStatus {
  phase: string;
  state: "open" | "escalated" | "released" | "aborted";
  roster: string[];
  fallback: "quorum" | "escalate";
  quorum: number;
  arrived: Record<string, unknown>;
  missing: string[];
  [field: string]: unknown;
}

export interface LeaseStatus {
  state: "claimed" | "queued" | "held";
  token: number;
  lease_seconds: number;
  task: TaskStatus | null;
}

export interface State {
  protocol: number;
  room_id: string | null;
  last_id: string;
  ts: string;
  heartbeat_seconds: number;
  remember_seconds: number;
  members: Record<string, { live: boolean; names?: string[] }>;
  coordinator: { epoch: number; request: string | null };
  decisions: Record<string, DecisionStatus>;
}

export const FINISHED = ["completed", "dead", "cancelled", "expired"];
export const RESERVED = /^(room|member|task|lease|record|coordinator|decision|barrier)\./;
export const MAX_SECONDS = 31_622_400;

/** The rules compare bytes, so every client spells a resource's name in Unicode NFC. */
export const resourceNames = (resources: string | readonly string[]) =>
  [resources].flat().map((name) => (typeof name === "string" ? name.normalize("NFC") : name));

export const sha256 = (text: string) => createHash("sha256").update(text).digest("hex");

/** `text`, or its start and its hash if it is too long for an id or a step's name. */
export function fitLabel(text: string): string {
  const points = [...text];
  return points.length <= 256 ? text : `${points.slice(0, 191).join("")}~${sha256(text)}`;
}

/** `slice` leaves half a surrogate pair when it cuts an emoji, and no room takes that. */
export const wellFormed = (text: string) => text.replace(/\p{Surrogate}/gu, "\ufffd");

/** `text` as valid UTF-8, cut to the length that a message allows. */
export const fitText = (text: string) => wellFormed(text.slice(0, 4096));
