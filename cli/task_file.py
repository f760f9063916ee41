"""A file of tasks: one a line, or one JSON array. All of it is checked before any is sent."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from roomlog.agents.values import resource_names
from roomlog.cli.inputs import checked, value_of

Fields = dict[str, Any]


@dataclass(frozen=True)
class Announcement:
    where: str
    fields: Fields

    @property
    def id(self) -> str:
        return str(self.fields["task_id"])

    @property
    def depends_on(self) -> list[str]:
        return list(self.fields.get("depends_on", ()))


def read_tasks(
    text: str, label: str, defaults: Callable[[int], Fields], *, as_text: bool = False
) -> list[Announcement]:
    """`defaults(n)` gives the fields that the nth task has unless it says otherwise."""
    tasks: dict[str, Announcement] = {}
    awaited: dict[str, str] = {}
    for place, value in _values(text, label, as_text):
        where = f"{place} of {label}"
        try:
            task = Announcement(where, _fields(value, defaults(len(tasks) + 1)))
        except ValueError as error:
            raise ValueError(f"{where}: {error}") from None
        if task.id in tasks:
            raise ValueError(f"{where}: {tasks[task.id].where} has the id {task.id!r} too")
        awaited.update((name, where) for name in task.depends_on if name not in tasks)
        if task.id in awaited:
            raise ValueError(
                f"{awaited[task.id]} depends on {task.id!r}, which must come before it"
            )
        tasks[task.id] = task
    return list(tasks.values())


def _values(text: str, label: str, as_text: bool) -> Iterator[tuple[str, Any]]:
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    start = next((line.strip() for line in lines if line.strip()), "")
    if not as_text and start.startswith(("[", "{")):
        try:
            whole = msgspec.json.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            if start in ("[", "{"):
                raise ValueError(f"{label} is neither JSON nor a task a line: {error}") from None
        else:
            items = whole if isinstance(whole, list) else [whole]
            yield from ((f"task {number}", item) for number, item in enumerate(items, 1))
            return
    json_lines = not as_text and any(line.lstrip().startswith("{") for line in lines)
    for number, line in enumerate(lines, 1):
        line = line.removeprefix("\ufeff").strip()  # files that were joined keep their marks
        try:
            if line and json_lines:  # a stray line among objects is a slip, not a payload
                yield f"line {number}", msgspec.json.decode(line)
            elif line:
                yield f"line {number}", line if as_text else value_of(line)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            hint = "for plain text add --text"
            raise ValueError(f"line {number} of {label}: {error}; {hint}") from None


def _fields(value: Any, defaults: Fields) -> Fields:
    if not isinstance(value, dict) or not value.keys() & {"task_id", "payload"}:
        return checked(defaults | {"payload": value})
    fields = defaults | {name: given for name, given in value.items() if given is not None}
    if fields["type"] != "task.announce":
        raise ValueError('its `type` is not task.announce; wrap your data as {"payload": ...}')
    try:
        fields = checked(fields)
    except ValueError as error:
        raise ValueError(f"{error}; your own data goes inside `payload`") from None
    if "resources" in fields:
        fields["resources"] = resource_names(fields["resources"])
    return fields
