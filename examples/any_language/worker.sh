#!/usr/bin/env bash
# A full member of a room, with curl and jq. It counts the words in tasks until the barrier
# "counted" opens, checks in there, and votes on the proposal "publish".
#
#   ROOMLOG_GATEWAY=http://127.0.0.1:8750 ROOMLOG_TOKEN=$(roomlog auth issue bash-1) bash worker.sh
set -euo pipefail

: "${ROOMLOG_GATEWAY:?set it to what roomlog serve printed}" "${ROOMLOG_TOKEN:?see roomlog auth}"
read -ra gateways <<<"${ROOMLOG_GATEWAY//,/ }" # several, if you run several
room=${ROOMLOG_ROOM:-words}
session=$$-$RANDOM$RANDOM
sent=0

# Sets $answer. What fails is sent again, to the next gateway: every post has a key, so it is safe.
call() {
    local path=$1 status
    shift
    for _ in {1..60}; do
        # The token goes through a pipe, where `ps` cannot show it.
        if answer=$(curl -sS --max-time 45 -w '%{http_code}' "$@" \
            -H @<(echo "Authorization: Bearer $ROOMLOG_TOKEN") \
            "${gateways[0]}/v1/rooms/$room/$path"); then
            status=${answer: -3} answer=${answer%???}
            case $status in
            200 | 201 | 404 | 409) return ;;
            429 | 5??) ;;
            *) break ;;
            esac
        fi
        gateways=("${gateways[@]:1}" "${gateways[0]}")
        sleep 0.5
    done
    echo "giving up: $answer" >&2
    exit 1
}

# The arguments are jq's, ending with the message. It succeeds if the room applied that.
post() {
    local body
    body=$(jq -cn --arg key "$session-$((sent + 1))" "${@:1:$#-1}" "${!#} + {idempotency_key: \$key}")
    sent=$((sent + 1))
    call messages -H 'Content-Type: application/json' --data-binary "$body"
    is .ok
}

is() { jq -e "$1" <<<"$answer" >/dev/null; }

# No task here outlasts its lease. A longer one would post lease.renew every 10 s.
count_words() {
    local grant=$answer token words
    token=$(jq .token <<<"$grant")
    if is '.steps.count.status == "succeeded"'; then # by a worker that died before it finished
        words=$(jq .steps.count.result <<<"$grant")
    else
        post "{type: \"task.step\", token: $token, step: \"count\", status: \"started\"}" || return 0
        words=$(jq -r .payload.text <<<"$grant" | wc -w)
        post "{type: \"task.step\", token: $token, step: \"count\", status: \"succeeded\",
               result: $words}" || return 0
    fi
    post "{type: \"task.complete\", token: $token, result: $words}" || return 0
    echo "$(jq .task_id <<<"$grant"): $words words"
}

post '{type: "member.join", capabilities: ["count", "bash"]}'
while :; do
    if post '{type: "task.claim", lease_seconds: 30}'; then
        count_words
        continue
    fi
    # Nothing to do: sleep until something happens after that refusal, unless the work is over.
    after=$(jq -r .id <<<"$answer")
    call barriers/counted
    is .state && break
    call "messages?after=$after&type=task.open,barrier.open&wait=30"
done

post '{type: "barrier.checkin", phase: "counted"}'
until call 'decisions/publish?until=open,committed,failed&wait=30' && is .state; do :; done
post '{type: "decision.vote", proposal_id: "publish", choice: "yes"}' || true
until call 'decisions/publish?wait=30' && is '.state == "committed" or .state == "failed"'; do :; done
echo "publish: $(jq -r '.choice // "undecided"' <<<"$answer")"
post '{type: "member.leave"}'
