"""Sends a message until its verdict has been read from the log (rule A5)."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from math import inf

from roomlog.agents._session.task_set import TaskSet
from roomlog.agents.values import Fields, prepare
from roomlog.bus.errors import LogUnreachable, OutcomeUnknown, RoomlogError
from roomlog.bus.opening import decode_to_send
from roomlog.bus.reader import Listener, Reader
from roomlog.bus.values import GRACE, REF_NAMES, Value, as_announced, renew, split
from roomlog.protocol.codec import encode
from roomlog.protocol.times import SECOND, format_time
from roomlog.protocol.verdicts import Judged, Verdict

OnVerdict = Callable[[Verdict, float], None]  # also gets the time of the first send

LIFE_SECONDS = 15  # how long a copy that is held up on the way can still take effect
RESEND_SECONDS = 1.0
_RETRY_CHECK_SECONDS = 0.5
_OUTAGE_SECONDS = 1.0  # longer than this is more than one lost message
_MOST_TRANSIT_SECONDS = 0.5  # from the log to here; any more of an entry's age counts as lag
# The window is what has been sent and not yet read back; the rest wait their turn.
SMALLEST_WINDOW, LARGEST_WINDOW = 32, 256  # in messages
WINDOW_BYTES = 2 * 1024 * 1024
# A burst must not cost a lease, and these mean the same in any order.
_NEVER_HELD_BACK = (
    "lease.renew",
    "coordinator.heartbeat",
    "member.heartbeat",
    "room.tick",
    "task.ack",
)
_NEVER_KEYED = ("task.announce", "room.open")  # a repeat of these does nothing anyway
# These keep their order behind one whose large value is still being stored, as do one token's.
_ORDERED = ("task.announce", "task.signal", "task.cancel", "record.put")
# No later copy of a message can be applied once one has been refused like this.
_FINAL = frozenset(
    {
        *("stale_token", "stale_epoch", "already_exists", "already_voted", "already_decided"),
        *("already_succeeded", "deadline_passed", "dropped", "hops_exhausted", "not_first_claim"),
        *("expired", "idempotency_conflict"),
    }
)

logger = logging.getLogger("roomlog")


class Request:
    """One message that awaits its verdict, and what is known of the copies that were sent."""

    def __init__(self, fields: Fields, now: float, timeout: float) -> None:
        self.fields = fields
        self.body = b""
        self.value: Value | None = None  # stored beside the log before the message is sent
        self.stored_at: int | None = None  # on the log's clock
        self.lane: object = None  # the messages that it keeps its order with
        self.turn: asyncio.Event | None = None  # while it waits in that lane
        self.match: str | bytes = b""  # our own key, or else the body
        self.dated = False  # its `expires_at` is ours, and is moved on if it passes
        self.first_sent = self.dated_at = now
        self.resend_at = now + RESEND_SECONDS
        self.timeout = timeout
        self.give_up_at = now + timeout
        self.window_bytes = 0  # its share of the window, while it has one
        self.sending = False
        self.copies = 0  # sent, perhaps stored, and not yet read back
        self.refusal: Verdict | None = None  # held back while another copy could still apply
        self.skipped = False  # the reader jumped over compacted entries while this waited
        self.trouble: Exception | None = None  # the last error in sending it
        self.on_verdict: OnVerdict | None = None
        self.answer: asyncio.Future[Verdict | Exception] | None = None


class Outbox(Listener):
    """Owns every message that this session has sent and has not yet read back.

    The only acknowledgement that counts is the entry itself, read from the log. Until then the
    message is sent again. At most one copy takes effect: all have the same idempotency key, unless
    the type is harmless to repeat. A caller is told "refused" only when no other copy can still be
    applied; otherwise it waits, or gets `OutcomeUnknown`.

    A burst goes out in order, no faster than it is read back.
    """

    def __init__(self, reader: Reader, agent: str, session_id: str, background: TaskSet) -> None:
        self._reader = reader
        self._agent = agent
        self._session_id = session_id
        self._background = background
        self._loop = asyncio.get_running_loop()
        self._pending: dict[str | bytes, Request] = {}
        self._held_back: OrderedDict[Request, None] = OrderedDict()
        self._window_messages = self._window_bytes = 0
        self._window_limit = SMALLEST_WINDOW
        self._read_back_at = -inf  # when a message in the window last got its verdict
        self._read_back_sent = -inf  # and when that one was sent
        self._checked_position = 0
        self._was_late = False
        self._count = 0
        self._timer: asyncio.TimerHandle | None = None
        self._error: Exception | None = None
        self._emptied = asyncio.Event()
        self.last_confirmed_at = -inf  # when the last message that reached the log was sent
        self.last_retry_at = -inf  # when a message last had to be sent again
        self.recovered_at = -inf  # when the log last came back from an outage
        self._outage_since: float | None = None
        self._unreachable = False
        self._lanes: dict[object, dict[Request, asyncio.Event]] = {}
        self.round_trip = 0.0
        self.lag = 0.0  # about how many seconds the last entry waited to be read
        self._batch_at = -inf
        self._least_age = inf  # of an entry when read: its transit, and any error in `Reader.now`
        self._clock_steps = 0  # how far the log's clock has stepped back, in all

    @property
    def in_outage(self) -> bool:
        """Whether messages are going unanswered."""
        return self._outage_since is not None and bool(self._pending)

    async def request(
        self,
        fields: Fields,
        timeout: float | None,
        *,
        on_verdict: OnVerdict | None = None,
        persist: bool = False,
    ) -> Verdict:
        """Send `fields` and return its verdict. With `persist`, a cancelled call goes on sending.

        `on_verdict` runs as the entry is folded, before anything later in the log.
        """
        if self._error is not None:
            raise self._error
        message, value = self._split(fields)
        if value is None:
            if not REF_NAMES.isdisjoint(message):
                with suppress(LogUnreachable):
                    await renew(self._reader.log, message)
        elif message["type"] == "task.announce":
            reader = self._reader
            value = await as_announced(reader.log, reader.state, fields.get("task_id"), value)
            message = fields if value is None else message | {"payload_ref": value.ref}
        if self._error is not None:
            raise self._error
        request = self._enter(message, value, timeout, on_verdict)
        request.answer = self._loop.create_future()
        try:
            if self._may_go(request):
                if value is None and request.turn is None:
                    await self._send(request, first=True)
                else:  # or a cancelled call would break off the storing
                    self._start(request, first=True)
            answer = await request.answer
        except BaseException:
            if not persist:
                self._remove(request)
            raise
        if isinstance(answer, Exception):
            raise answer
        if value is not None:  # if its entry was held up, the collector may have been first
            with suppress(LogUnreachable):
                await self._store(request, value)
        return answer

    def send_nowait(
        self, fields: Fields, timeout: float | None = None, on_verdict: OnVerdict | None = None
    ) -> None:
        """Send `fields` in the background."""
        if self._error is None:
            request = self._enter(*self._split(fields), timeout, on_verdict)
            if self._may_go(request):
                self._start(request, first=True)

    async def flush(self) -> None:
        """Send now whatever is unanswered, and wait until nothing is."""
        for request in self._pending.values():
            if request.resend_at == -inf:
                self._start(request)
        if self._pending:
            self._emptied.clear()
            await self._emptied.wait()

    def _split(self, fields: Fields) -> tuple[Fields, Value | None]:
        prepare(fields)
        return split(fields) if self._reader.state.protocol > 1 else (fields, None)

    def _enter(
        self,
        fields: Fields,
        value: Value | None,
        timeout: float | None,
        on_verdict: OnVerdict | None,
    ) -> Request:
        now = self._loop.time()
        request = Request(fields, now, inf if timeout is None else timeout)
        request.value, request.on_verdict = value, on_verdict
        if "idempotency_key" in fields or fields.get("type") in _NEVER_KEYED:
            request.body = encode(fields)
            while request.body in self._pending:
                request.body += b" "  # the same message to the rules, but told apart here
            request.match = request.body
        else:
            self._count += 1
            key = f"{self._session_id}-{self._count:x}"
            fields["idempotency_key"] = request.match = key + self._reader.digests.key_suffix()
            request.dated = "expires_at" not in fields
            self._write(request)
        decode_to_send(request.body, self._reader.state.protocol)
        self._pending[request.match] = request
        if value is not None or self._lanes:
            self._join_lane(request)
        if self._timer is None:
            self._timer = self._loop.call_later(_RETRY_CHECK_SECONDS, self._retry_due)
        return request

    def _join_lane(self, request: Request) -> None:
        kind = request.fields.get("type")
        key = "ordered" if kind in _ORDERED else request.fields.get("token")
        if key is None or kind in _NEVER_HELD_BACK:
            return
        if request.value is not None or key in self._lanes:
            lane = self._lanes.setdefault(key, {})
            request.lane, request.turn = key, asyncio.Event()
            if not lane:
                request.turn.set()
            lane[request] = request.turn

    def _leave_lane(self, request: Request) -> None:
        if request.turn is not None:
            lane, request.turn = self._lanes[request.lane], None
            lane.pop(request).set()
            if lane:
                next(iter(lane.values())).set()
            else:
                del self._lanes[request.lane]

    def _may_go(self, request: Request) -> bool:
        """Give a new request its place in the window, or else at the end of the line for one."""
        if request.fields.get("type") in _NEVER_HELD_BACK:
            return True
        if self._held_back or not self._has_space():
            request.resend_at = inf
            self._held_back[request] = None
            return False
        self._take_space(request)
        return True

    def _has_space(self) -> bool:
        return self._window_messages < self._window_limit and self._window_bytes < WINDOW_BYTES

    def _take_space(self, request: Request) -> None:
        request.window_bytes = len(request.body)
        if request.value is not None:  # but one value alone must not shut the window
            request.window_bytes += min(request.value.ref.size, WINDOW_BYTES // 4)
        self._window_messages += 1
        self._window_bytes += request.window_bytes

    def _free_space(self, request: Request) -> None:
        if request.window_bytes:
            self._window_messages -= 1
            self._window_bytes -= request.window_bytes
            request.window_bytes = 0

    def _resize_window(self, took: float) -> None:
        """NATS delivers nothing while it syncs a burst, so on a slow disk a big one looks lost."""
        if took > RESEND_SECONDS / 3:
            self._window_limit = max(SMALLEST_WINDOW, self._window_limit - 1)
        elif self._held_back:
            self._window_limit = min(LARGEST_WINDOW, self._window_limit + 1)

    def _send_held_back(self) -> None:
        while self._held_back and self._has_space():
            request, _ = self._held_back.popitem(last=False)
            request.first_sent = request.dated_at = self._loop.time()
            request.give_up_at, request.skipped = self._patience(request), False
            if request.dated:
                self._write(request)
            self._take_space(request)
            self._start(request, first=True)

    def _patience(self, request: Request) -> float:
        """When a held-back request gives up. A line that moves is no outage."""
        return max(request.give_up_at, self._read_back_at + request.timeout)

    def on_batch(self) -> None:
        self._measure_lag()
        self._send_held_back()

    def _measure_lag(self) -> None:
        """Lag is age beyond the least seen, so a distant log or a wrong clock does not count."""
        state, self._batch_at = self._reader.state, self._loop.time()
        age = (self._reader.now() - state.clock) / SECOND
        steps = state.clock - state.ts
        if age < self._least_age or steps != self._clock_steps:
            self._least_age, self._clock_steps = age, steps
        self.lag = age - self._least_age

    def _write(self, request: Request) -> None:
        if request.dated:
            second = self._reader.log_time() // SECOND + 1 + LIFE_SECONDS
            request.fields["expires_at"] = format_time(second * SECOND)
        request.body = encode(request.fields)

    def _start(self, request: Request, *, first: bool = False) -> None:
        request.sending = True
        self._background.spawn(self._send(request, first=first))

    async def _store(self, request: Request, value: Value) -> None:
        now = self._reader.log_time()
        if request.stored_at is None or now - request.stored_at > GRACE // 4:
            await self._reader.log.put_value(*value)
            request.stored_at = now

    async def _make_ready(self, request: Request) -> bool:
        """Store its value and wait its turn. Returns whether to send it now."""
        request.sending, pause = True, -inf
        try:
            if request.value is not None:
                await self._store(request, request.value)
            if request.turn is not None:
                await request.turn.wait()
            return self._pending.get(request.match) is request
        except LogUnreachable as error:
            request.trouble, pause = error, RESEND_SECONDS
        except (RoomlogError, ValueError) as error:
            self._give_up(request, error)
        finally:
            request.sending, request.resend_at = False, self._loop.time() + pause
            self._leave_lane(request)
        return False

    def _give_up(self, request: Request, error: Exception) -> None:
        if request.answer is None:
            logger.warning("could not send %s: %s", request.fields.get("type"), error)
        self._finish(request, error)

    async def _send(self, request: Request, *, first: bool) -> None:
        waits = request.value is not None or request.turn is not None
        if waits and not await self._make_ready(request):
            return
        log, body = self._reader.log, request.body
        request.sending = True
        request.copies += 1
        pause = -inf  # if this is cancelled it may not have gone out, so resend at once
        try:
            if first:
                await log.send(self._agent, body)
                pause = RESEND_SECONDS
            else:
                # Asking for the acknowledgement shows errors that a plain send hides.
                await log.append(self._agent, body)
                pause, self._unreachable = 5 * RESEND_SECONDS, False
        except LogUnreachable as error:
            request.trouble, pause = error, RESEND_SECONDS
            if not isinstance(error, OutcomeUnknown):
                self._unreachable = True
                request.copies -= body is request.body
        except (RoomlogError, ValueError) as error:
            self._give_up(request, error)
        finally:
            request.sending = False
            if request.refusal is None:
                request.resend_at = self._loop.time() + pause if body is request.body else -inf

    def _retry_due(self) -> None:
        now, probed, state = self._loop.time(), False, self._reader.state
        reading, self._checked_position = state.position > self._checked_position, state.position
        # After a stall of this process, the reader gets one turn before anything counts as lost.
        late = self._timer is not None and now - self._timer.when() > _RETRY_CHECK_SECONDS
        self._was_late = late = late and not self._was_late
        # What was sent before this should have been read back. The lag counts twice, since a loop
        # that is slow to read was slow to write, too.
        read_up_to = self._batch_at - 2 * self.lag
        flowing = now - self._read_back_at < RESEND_SECONDS
        for request in list(self._pending.values()):
            if request in self._held_back:
                if not late and now >= self._patience(request):
                    self._finish(request, self._no_answer(request))
            elif request.refusal is not None and request.copies <= 0:
                self._finish(request, request.refusal)
            elif now >= request.give_up_at:
                self._finish(request, self._no_answer(request))
            elif now >= request.resend_at and not request.sending and not probed:
                unread = reading and request.first_sent > read_up_to
                queued = flowing and request.first_sent >= self._read_back_sent
                if request.resend_at > -inf and request.copies > 0 and (late or unread or queued):
                    continue
                # While the log is known to be unreachable, send only one message, as a probe.
                self.last_retry_at, probed = now, self._unreachable
                if self._outage_since is None:
                    self._outage_since = now
                request.resend_at = now + RESEND_SECONDS
                self._start(request)
        self._timer = None
        self._send_held_back()
        if self._pending:
            self._timer = self._loop.call_later(_RETRY_CHECK_SECONDS, self._retry_due)

    def _no_answer(self, request: Request) -> LogUnreachable:
        what = request.fields.get("type")
        cause = f": {request.trouble}" if request.trouble else ""
        if request.copies > 0:
            return OutcomeUnknown(
                f"it is unknown whether {what} was applied: no verdict came{cause}"
            )
        return LogUnreachable(f"{what} did not reach the log{cause}")

    def on_entry(self, judged: Judged) -> None:
        entry, message, verdict = judged.entry, judged.message, judged.verdict
        if entry.sender != self._agent or message is None or not self._pending:
            return
        request = self._pending.get(message.idempotency_key or "") or self._pending.get(entry.body)
        if request is None:
            return
        self._unreachable = False
        if request.window_bytes:
            self._read_back_at, self._read_back_sent = self._loop.time(), request.first_sent
            self._resize_window(self._read_back_at - request.first_sent)
            self._free_space(request)
        if self._outage_since is not None:
            if self._loop.time() - self._outage_since > _OUTAGE_SECONDS:
                self.recovered_at = self._loop.time()
            self._outage_since = None
        if entry.body == request.body:
            request.copies -= 1
            if isinstance(request.match, str):  # only our own key proves that we sent it
                self._reader.calibrate(request.dated_at)
                # The clock is now calibrated, so the least age is transit alone.
                self._least_age = min(self._least_age, _MOST_TRANSIT_SECONDS)
        elif not verdict.ok:
            return  # a copy with an older date
        if verdict.code == "expired" and request.dated:
            self._expired(request)
            return
        if request.first_sent > self.last_confirmed_at:
            self.last_confirmed_at = request.first_sent
        took = self._loop.time() - request.first_sent
        self.round_trip += ((took if took < 1 else 1) - self.round_trip) / 4
        if request.on_verdict is not None:
            request.on_verdict(verdict, request.first_sent)
        elif not verdict.ok and request.copies > 0 and verdict.code not in _FINAL:
            self._defer_refusal(request, verdict)
            return
        self._finish(request, verdict)

    def _defer_refusal(self, request: Request, refusal: Verdict) -> None:
        """A refusal does not use up the key, so wait until no other copy can be applied."""
        if request.dated:
            request.refusal = refusal
            request.resend_at = request.dated_at + LIFE_SECONDS + 1
        else:
            what = request.fields.get("type")
            doubt = f"one copy of {what} was refused ({refusal.detail}), but another may yet apply"
            self._finish(request, OutcomeUnknown(doubt))

    def _expired(self, request: Request) -> None:
        if request.skipped:
            request.copies = 1
            self._finish(request, self._no_answer(request))
        elif request.refusal is not None:
            self._finish(request, request.refusal)
        else:
            # The key stays, in case the log's clock steps back and lets an old copy through.
            request.copies, request.dated_at = 0, self._loop.time()
            self._write(request)
            if not request.sending:
                self._start(request)

    def on_skip(self) -> None:
        for request in self._pending.values():
            request.skipped = True  # its verdict may be among the entries that were never read

    def on_failure(self, error: Exception) -> None:
        self._error = error
        if self._timer is not None:
            self._timer.cancel()
        for request in list(self._pending.values()):
            unknown = isinstance(error, LogUnreachable) and request.copies > 0
            self._finish(request, self._no_answer(request) if unknown else error)

    def _finish(self, request: Request, answer: Verdict | Exception) -> None:
        self._remove(request)
        if request.answer is not None and not request.answer.done():
            request.answer.set_result(answer)

    def _remove(self, request: Request) -> None:
        self._held_back.pop(request, None)
        self._leave_lane(request)
        self._free_space(request)
        if self._pending.get(request.match) is request:
            del self._pending[request.match]
        if not self._pending:
            self._emptied.set()
