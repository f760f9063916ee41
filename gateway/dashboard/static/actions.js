// What a person can do from the page. A button is only an offer: the gateway checks the role and
// the room gives the verdict.

import { h, render } from "./dom.js";
import { brief, subjectOf } from "./format.js";
import { button } from "./parts.js";

const dialog = document.getElementById("confirm");
const toast = document.getElementById("toast");
let toastTimer;

function offer(view, role, action) {
  const may = view.me.role === "operator" || view.me.role === role;
  if (!may || view.past) return null;
  return button(
    action.label,
    () => confirm(view.watch, { reason: role === "operator", ...action }),
    {
      key: `act ${action.label}`,
      class: `act ${action.tone ?? ""}`,
      disabled: view.watch.status !== "live",
      "aria-label": action.title,
    },
  );
}

export function retry(view, task) {
  const doubts = Object.entries(task.steps).filter(([, step]) => step.status === "started");
  return offer(view, "operator", {
    label: "Retry",
    title: `Retry ${task.task_id}`,
    note: "Steps that succeeded are kept.",
    doubts: doubts.map(([name]) => name),
    message: { type: "task.retry", task_id: task.task_id },
  });
}

export function cancel(view, task) {
  return offer(view, "operator", {
    label: "Cancel task",
    title: `Cancel ${task.task_id}`,
    note: "Its worker is interrupted, and tasks that depend on it die. A retry undoes both.",
    tone: "danger",
    message: { type: "task.cancel", task_id: task.task_id },
  });
}

// It names the request, so a slow click cannot end the next holder's lease.
export function revoke(view, lease) {
  return offer(view, "operator", {
    label: "Revoke",
    title: `Revoke ${subjectOf(lease)} from ${lease.holder}`,
    note: "The room will refuse whatever is still sent under it.",
    tone: "danger",
    message: { type: "lease.revoke", in_reply_to: lease.request },
  });
}

export function vote(view, decision, choice) {
  const named = decision.options.length > 0;
  return offer(view, "member", {
    label: named ? brief(choice, 40) : { yes: "Approve", no: "Reject" }[choice],
    title: `Vote "${choice}" on ${decision.proposal_id}`,
    note: decision.question,
    tone: !named && choice === "yes" ? "primary" : null,
    message: { type: "decision.vote", proposal_id: decision.proposal_id, choice },
  });
}

export function commit(view, { proposal_id, choice, question }) {
  return offer(view, "member", {
    label: "Commit",
    title: `Commit "${choice}" on ${proposal_id}`,
    note: question,
    tone: "primary",
    message: { type: "decision.commit", proposal_id, choice },
  });
}

export function resolve(view, barrier, outcome) {
  const label = { release: "Release", abort: "Abort" }[outcome];
  return offer(view, "operator", {
    label,
    title: `${label} ${barrier.phase}`,
    note: `Still missing: ${brief(barrier.missing.join(", "), 400)}.`,
    tone: outcome === "abort" ? "danger" : "primary",
    message: { type: "barrier.resolve", phase: barrier.phase, outcome },
  });
}

function confirm(watch, action) {
  const key = `dashboard-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
  const succeeded = new Set();
  let [reason, body, sending, failure] = ["", null, false, null];

  async function send(event) {
    event.preventDefault();
    if (sending) return;
    // The same bytes every time: if an answer is lost, sending again cannot do it twice.
    body ??= JSON.stringify({
      ...action.message,
      reason: reason || undefined,
      succeeded: succeeded.size ? [...succeeded] : undefined,
      idempotency_key: key,
    });
    sending = true;
    draw();
    try {
      const verdict = await watch.call("messages", { body });
      failure = verdict.ok ? null : `The room refused: ${verdict.detail ?? ""} (${verdict.code})`;
    } catch (problem) {
      failure = `Not confirmed: ${problem.message}. Sending it again is safe.`;
    }
    sending = false;
    const showing = dialog.open && dialog.dataset.key === key;
    if (showing && failure) return draw();
    if (showing) dialog.close();
    say(`${action.title}: ${failure ?? "done"}`);
  }

  const doubt = (step) =>
    h(
      "label.check",
      h("input", {
        type: "checkbox",
        disabled: body !== null,
        onchange: ({ target }) => (target.checked ? succeeded.add(step) : succeeded.delete(step)),
      }),
      h("span", "Step ", h("b", step), " did happen: do not run it again"),
    );

  function draw() {
    const oninput = ({ target }) => (reason = target.value);
    render(
      dialog,
      h(
        "form",
        { key, onsubmit: send },
        h("h2", { id: "confirm-title" }, action.title),
        h("p", action.note),
        h("div", action.doubts?.map(doubt)),
        action.reason &&
          h(
            "label",
            "Reason, for the log",
            h("input", { maxlength: 500, readonly: !!body, oninput }),
          ),
        h("p.error", { role: "alert" }, failure),
        h(
          "div.buttons",
          button("Close", () => dialog.close()),
          h(
            "button.primary",
            { type: "submit", class: action.tone },
            sending ? "Sending…" : action.label,
          ),
        ),
      ),
    );
  }

  dialog.dataset.key = key;
  draw();
  dialog.showModal();
}

function say(text) {
  render(toast, h("p", brief(text, 300)));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => render(toast), 6000);
}
