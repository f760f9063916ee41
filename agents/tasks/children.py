"""Announces a task's children, each once however often its handler runs (rules T1 and T18)."""

from typing import TYPE_CHECKING, Any

from roomlog.agents import tracing
from roomlog.agents._session.sender import Sender
from roomlog.agents.tasks.announcing import TaskOptions, announcement
from roomlog.agents.tasks.current import STEP
from roomlog.agents.tasks.definitions import AnyHandler, Definition, define
from roomlog.agents.tasks.failures import Misuse, fit_label
from roomlog.agents.tasks.handle import TaskHandle
from roomlog.agents.tasks.part import TaskPart
from roomlog.agents.values import to_logged
from roomlog.bus.values import Value
from roomlog.protocol import model
from roomlog.protocol.codec import InvalidMessage, canonical, encode
from roomlog.protocol.rules.task_states import ancestors
from roomlog.protocol.rules.tasks import MAX_ANCESTORS

if TYPE_CHECKING:
    from roomlog.agents.tasks.attempt import Task


def child_id(parent: str, key: str) -> str:
    """The key is escaped, or the child "a/b" would have the id of the child "b" of "a"."""
    return fit_label(f"{parent}/{key.replace('%', '%25').replace('/', '%2F')}")


class Children(TaskPart):
    """The keys that one attempt has spawned under."""

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        self._keys: set[str] = set()

    async def spawn(
        self, handler: AnyHandler | str, payload: Any, key: str | int, options: TaskOptions
    ) -> TaskHandle[Any]:
        if isinstance(key, bool) or not isinstance(key, str | int) or key == "":
            raise Misuse(f"a child's key is text or a whole number, not {key!r}")
        if (key := str(key)) in self._keys:
            raise Misuse(f"task {self._task.id} spawns two children with the key {key!r}")
        if STEP.get() is None:  # an effect can run twice in one attempt
            self._keys.add(key)
        try:
            definition, task_id = define(handler), child_id(self._task.id, key)
        except (TypeError, ValueError) as error:
            raise Misuse(f"child {key!r} cannot be spawned: {error}") from error
        known = self._session.state.tasks.get(task_id)
        if known is not None and (known.parent, known.name) != (self._task.id, definition.name):
            raise Misuse(f"another task has the id {task_id}: give this child another key")
        try:
            await self._task._reach(fit_label(f"spawn:{key}"), "spawning a child", new=not known)
            if known is None:
                await self._announce(definition, payload, task_id, options)
            elif not _has_payload(known, definition, payload):
                self._task._arguments.differ(
                    f"child {task_id} was spawned with another payload, which it keeps; make a "
                    "payload in a step, and choose each key by what the child works on"
                )
        except BaseException:
            self._keys.discard(key)
            raise
        return TaskHandle(Sender(self._session), task_id, definition.returns)

    async def _announce(
        self, definition: Definition, payload: Any, task_id: str, options: TaskOptions
    ) -> None:
        task, session = self._task, self._session
        if len(list(ancestors(session.state, task._task))) >= MAX_ANCESTORS:
            raise Misuse(
                f"task {task.id} cannot spawn: a tree goes {MAX_ANCESTORS} levels below its root"
            )
        try:
            fields = await announcement(
                session, definition, payload, task_id=task_id, parent=task.id, **options
            )
            with tracing.submit(session, fields, task._known.meta):
                verdict = await session.outbox.request(fields | {"token": task.token}, None)
        except (TypeError, ValueError) as error:
            raise Misuse(f"child {task_id} cannot be spawned: {error}") from error
        if not verdict.ok:
            task._raise_refusal(verdict)


def _has_payload(child: model.Task, definition: Definition, payload: Any) -> bool:
    try:
        data = to_logged(payload, definition.payload_model, where=None)
    except InvalidMessage:
        return False
    if child.payload_ref is not None:
        return Value.of(encode(data)).ref == child.payload_ref
    return canonical(data) == canonical(child.payload)
