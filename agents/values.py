"""Users' values on their way to the log and back.

The log holds plain JSON, with no type tags, so that any language can read it. `to_logged` writes a
value and `copy_of` reads one, as a declared type if there is one. Whatever has a type, declared or
a model's own, is read back and compared before it is sent: a value that would return as another is
refused. A change that JSON forces (a tuple to a list, NaN to null) is logged as a warning, once.

pydantic is imported only when a type that is not plain JSON needs it.
"""

import copy
import dataclasses
import enum
import inspect
import math
import sys
import unicodedata
from collections import abc, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial, wraps
from types import FunctionType, NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints
from weakref import WeakKeyDictionary

import msgspec

from roomlog.agents.composing import Fields as Fields
from roomlog.agents.composing import compose as compose
from roomlog.protocol.codec import InvalidMessage, decode, encode
from roomlog.protocol.messages import MAX_SECONDS, TYPES, Application

T = TypeVar("T")
Names = tuple[str, ...]

_NUMBERS = (int, float)
_SCALARS = (NoneType, bool, int, str)
_JSON = (*_SCALARS, float, list, dict)
_PLAIN_RETURNS = (None, *_SCALARS, list, dict, Any)
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_ENVELOPE = frozenset(("type", *Application.__struct_fields__))
_CARRIED = ("payload", "result", "value")


def prepare(fields: Fields) -> None:
    """Replace the user's values in a message with copies in JSON, or raise `InvalidMessage`."""
    kind = fields.get("type")
    reserved = isinstance(kind, str) and kind in TYPES
    for name, value in fields.items():
        if (name in _CARRIED) if reserved else (name not in _ENVELOPE):
            fields[name] = to_logged(value, where=f"the {name} of {kind}", typed_later=reserved)
        elif type(value) in _SCALARS:
            continue
        elif isinstance(value, _SETS):
            fields[name] = as_tuple(value)
        else:
            for each in value.values() if isinstance(value, dict) else (value,):
                # It would be written as null, which readers take for the field's default.
                if isinstance(each, float) and not math.isfinite(each):
                    raise InvalidMessage(f"`{name}` has {each}; it needs a finite number")


def check_message(fields: Fields) -> None:
    """Raise `InvalidMessage` now, for input that would otherwise be sent later or never."""
    from roomlog.bus.values import split  # it imports asyncio, which a hook is spared

    prepare(fields := dict(fields))
    decode(encode(split(fields)[0]))


def to_json(value: Any) -> bytes:
    """`value` as JSON, the same in every process. Raises `InvalidMessage` if it cannot be."""
    return encode(to_logged(value, where=None))


@dataclasses.dataclass(frozen=True)
class Hint:
    """A type from an annotation. Python enforces none, so a value that does not fit stays JSON."""

    kind: Any
    of: str


def to_logged(value: Any, kind: Any = None, *, where: str | None, typed_later: bool = False) -> Any:
    """`value` as the JSON to log, to be read as `kind`. Raises `InvalidMessage` if it would change.

    `where` names it in warnings, if any are wanted. With `typed_later` its readers declare the
    type, so a model or a dataclass draws no warning.
    """
    if kind is None and type(value) in _SCALARS and (type(value) is not str or value.isascii()):
        return value
    if kind is None and type(value) in (list, dict):  # most values are JSON already
        try:
            if (data := copy_of(value)) == value:
                return data
        except Exception:  # the slow way below says why
            pass
    changes: list[str] = []
    try:
        if kind is None:
            data = _plain(value, changes, quiet_models=typed_later)
        else:
            data = _typed(value, kind, changes, _plain)
    except RecursionError:
        raise InvalidMessage("it nests too deeply, or contains itself") from None
    except InvalidMessage:
        raise
    except (TypeError, ValueError, msgspec.EncodeError) as error:
        raise InvalidMessage(f"it cannot be written as JSON: {error}") from None
    if changes and where is not None:
        _warn_once(where, changes[0])
    return data


def copy_of(value: Any, model: Any = None) -> Any:
    """A value from the log, safe to change; as the type `model` if one is given."""
    if model is None:
        return value if type(value) in _SCALARS else msgspec.json.decode(encode(value))
    if isinstance(model, Hint):
        try:
            return _reader(model.kind).read(value)
        except ValueError:
            _warn_once(model.of, f"it is not the {_name(model.kind)} declared, so it stays JSON")
            return copy_of(value)
    check_model("model", model)
    return _reader(model).read(value)


def check_model(name: str, model: Any) -> None:
    """Raise `TypeError` unless the argument `name` is None or a type that pydantic can read."""
    if model is not None:
        try:
            _reader(model)
        except Exception as error:
            text = f"{name} is {model!r}; it must be a type that pydantic can validate"
            raise TypeError(text) from error


def once_a_function(examine: Callable[[Any], T]) -> Callable[[Any], T]:
    """Cache what `examine` finds in a `def`, without keeping it alive. Reading hints is slow."""
    found: WeakKeyDictionary[FunctionType, T] = WeakKeyDictionary()

    @wraps(examine)
    def cached(function: Any) -> T:
        if type(function) is not FunctionType:
            return examine(function)
        try:
            return found[function]
        except KeyError:
            pass
        return found.setdefault(function, examine(function))

    return cached


@once_a_function
def returned_model(function: Callable[..., object]) -> Any:
    """What `function` is annotated to return, for `to_logged` and `copy_of`. None means JSON."""
    with suppress(Exception):  # annotations are arbitrary expressions
        while isinstance(function, partial):
            function = function.func
        function = inspect.unwrap(function)
        if not inspect.isroutine(function):
            function = type(function).__call__
        if (declared := function.__annotations__.get("return")) in _PLAIN_RETURNS:
            return None
        # Alone, since a parameter's type may be imported only for type checkers.
        only = SimpleNamespace(__annotations__={"return": declared})
        names = getattr(function, "__globals__", {})
        kind = get_type_hints(only, names, include_extras=True)["return"]
        if get_origin(kind) in (abc.Awaitable, abc.Coroutine):
            kind = get_args(kind)[-1]
        if get_origin(kind) in (abc.Iterable, abc.Collection):  # pydantic would give an iterator
            kind = list[get_args(kind)[0]]  # type: ignore[misc]
        if not _is_json_type(kind):
            _reader(kind)
            return kind if _is_model(kind) else Hint(kind, result_of(function))
    return None


@once_a_function
def result_of(function: Callable[..., object]) -> str:
    """How a warning names what `function` returns."""
    function = inspect.unwrap(function)
    function = getattr(function, "func", function)
    return f"the result of {getattr(function, '__qualname__', type(function).__name__)}"


@lru_cache(maxsize=1024)
def _warn_once(where: str, change: str) -> None:
    import logging  # late: hooks import this module, and start cold

    logging.getLogger("roomlog").warning("%r: %s", where, change)


def _name(kind: Any) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)


def _is_model(kind: Any) -> bool:
    return hasattr(kind, "model_validate_json")


def _is_json_type(kind: Any, seen: tuple[Any, ...] = ()) -> bool:
    """Whether JSON gives this type back unaided. A float may be NaN, which it does not."""
    origin, args = get_origin(kind) or kind, get_args(kind)
    if origin is Literal:
        return all(type(each) in _SCALARS for each in args)
    if origin in (dict, abc.Mapping) and args and args[0] not in (str, Any):
        return False
    if hasattr(kind, "__required_keys__") and kind not in seen:  # a TypedDict
        return all(_is_json_type(each, (*seen, kind)) for each in get_type_hints(kind).values())
    if origin in (list, dict, abc.Sequence, abc.Mapping, Union, UnionType):
        return all(_is_json_type(each, seen) for each in args)
    return kind in (*_SCALARS, Any, object, *seen)


def _plain(value: Any, changes: list[str], *, quiet_models: bool = False, nan: bool = False) -> Any:
    """`value` as JSON, going by its own type. With `nan`, NaN is spelt as pydantic reads it."""
    kind = type(value)
    if kind is str:
        if value.isascii() or (whole := _whole_text(value)) == value:
            return value
        changes.append("half a surrogate pair is not Unicode text, and became U+FFFD")
        return whole
    if kind in _SCALARS or (kind is float and math.isfinite(value)):
        return value
    if kind is float:
        if nan:
            return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        changes.append(f"JSON has no {value}, so it became null")
        return None
    inner = partial(_plain, changes=changes, quiet_models=quiet_models, nan=nan)
    if isinstance(value, str) and not isinstance(value, enum.Enum):  # as a LangChain message's text
        return inner(str.__str__(value))
    if kind is list:
        return [inner(each) for each in value]
    if isinstance(value, dict):
        data = {inner(_key(key, changes)): inner(each) for key, each in value.items()}
        if len(data) < len(value):
            raise ValueError("two keys of a dict are the same as JSON text")
        return data
    if not (quiet_models and (_is_model(kind) or dataclasses.is_dataclass(kind))):
        changes.append(f"a {kind.__name__} comes back as plain JSON unless its type is declared")
    if isinstance(value, (list, tuple, *_SETS)):
        return [inner(each) for each in (_sorted(value) if isinstance(value, _SETS) else value)]
    other = partial(_by_own_type, changes=changes)
    builtins = msgspec.to_builtins(_with_sorted_sets(value), enc_hook=other, str_keys=True)
    found: list[str] = []
    data = _plain(builtins, found)
    changes += (change for change in found if "declared" not in change)
    return data


def _whole_text(text: str) -> str:
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _key(key: Any, changes: list[str]) -> Any:
    if type(key) is str:
        return key
    changes.append(f"a key of type {type(key).__name__} comes back as text unless it is declared")
    return next(iter(msgspec.json.decode(msgspec.json.encode({key: None}))))


def _by_own_type(value: Any, changes: list[str]) -> Any:
    kind = type(value)
    if hasattr(value, "model_dump") and not hasattr(kind, "__pydantic_core_schema__"):
        return value.model_dump(mode="json", by_alias=True)
    try:
        if kind is object or isinstance(value, Iterator):  # writing that would use it up
            raise TypeError
        check_model("its type", kind)
    except TypeError:
        raise TypeError(f"{kind.__name__} is neither JSON nor a type that pydantic knows") from None
    return _typed(value, kind, changes)


def _typed(value: Any, kind: Any, changes: list[str], *first: Callable[..., Any]) -> Any:
    """The first way of writing `value` that reads back as `kind` unchanged, or else nearly so."""
    hinted = isinstance(kind, Hint)
    reader = _reader(kind.kind if hinted else kind)
    near, problems, readable = [], [], False
    writers: list[Callable[..., Any]] = [reader.write, partial(reader.write, round_trip=True)]
    for write in (*first, *writers):
        found: list[str] = []
        try:
            data = write(value, found)
            back = reader.read(data)
            readable = True
            found = [change for change in found if "declared" not in change]
            _compare(value, back, type(value).__name__, found)
        except (TypeError, ValueError) as error:
            problems.append(error)
            continue
        if not found:
            return data
        near.append((data, found))
    if near:
        data, found = min(near, key=lambda each: len(each[1]))
        changes += found
        return data
    if hinted and not readable:
        return _plain(value, [])  # `copy_of` warns
    if said := misfits(problems[0]):
        raise InvalidMessage(f"it could not be read back as {_name(reader.kind)} ({said})")
    raise problems[0]


def misfits(error: BaseException) -> str | None:
    """The first faults in a `ValidationError` of pydantic's, on one line that quotes no value."""
    core = sys.modules.get("pydantic_core")
    if core is None or not isinstance(error, core.ValidationError):
        return None
    faults = [": ".join(map(str, (*each["loc"], each["msg"]))) for each in error.errors()]
    more = [f"and {len(faults) - 3:,} more"] if len(faults) > 3 else []
    return "; ".join(faults[:3] + more)


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """The fields or items of `value`, by name or index. None if it has none."""
    kind = type(value)
    if isinstance(value, Mapping):
        return value
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if _is_model(kind):
        return {name: each for name, each in value if name in kind.model_fields} | (
            value.model_extra or {}
        )
    if dataclasses.is_dataclass(kind):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(kind)}
    names = getattr(kind, "__struct_fields__", None)
    return None if names is None else {name: getattr(value, name) for name in names}


def _compare(sent: Any, back: Any, path: str, changes: list[str]) -> None:
    """Raise `ValueError` if `back` has lost something of `sent`. Never quotes either."""
    kind, other = type(sent), type(back)
    if isinstance(sent, _SETS) and isinstance(back, _SETS):
        sent, back = _sorted(sent), _sorted(back)
    ours, theirs = _parts(sent), _parts(back)
    related = issubclass(kind, other) or issubclass(other, kind)
    if ours is not None and theirs is not None and related:
        if other in _JSON and not isinstance(sent, (list, dict)):
            related = False
        elif ours.keys() == theirs.keys():
            fields = kind.model_fields if _is_model(kind) else {}
            for name, each in ours.items():
                if name not in fields or not fields[name].exclude:
                    _compare(each, theirs[name], f"{path}.{name}", changes)
                elif each is not theirs[name] and each != theirs[name]:
                    changes.append(f"{kind.__name__}.{name} is excluded, so it is not kept")
            return
        elif isinstance(sent, Mapping) and len(ours) == len(theirs):
            return _compare([*map(list, ours.items())], [*map(list, theirs.items())], path, changes)
    elif sent == back or (sent != sent and back != back):  # NaN is not equal to itself
        return
    # JSON may be given for the declared type to parse. But `bytes | str` takes text for base64.
    if kind in _JSON and other not in (*_JSON, bytes):
        return
    found: list[str] = []
    if other in _JSON and back == _plain(sent, found):  # in a field of type Any, say
        changes += found
    elif kind is not other and kind in _JSON and other in _JSON and back is not None:
        changes.append(f"a {kind.__name__} comes back as {other.__name__}")
    else:
        what = "with another value" if kind is other else f"as {other.__name__}"
        if hasattr(sent, "get_secret_value"):
            what = "as stars: every member reads the log, so pass the secret's name instead"
        raise ValueError(f"{path} ({kind.__name__}) would come back {what}")


def _sorted(items: Iterable[Any]) -> list[Any]:
    """A set's items in an order that does not depend on the process's hash seed."""

    def order(item: Any) -> tuple[int, Any]:
        if type(item) in (int, str):
            return (type(item) is str, item)
        return (2, encode(_plain(item, [], nan=True)))

    return sorted(items, key=order)


class _SortedSet(set[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(_sorted(set.__iter__(self)))


class _SortedFrozenSet(frozenset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return iter(_sorted(frozenset.__iter__(self)))


def _with_sorted_sets(value: Any) -> Any:
    """`value`, or a copy whose sets iterate in order, for serializers that do not sort them."""
    kind = type(value)
    if isinstance(value, _SETS):
        ordered = _SortedSet if isinstance(value, set) else _SortedFrozenSet
        return ordered(map(_with_sorted_sets, value))
    if kind in _SCALARS or (parts := _parts(value)) is None:
        return value
    changed = {k: new for k, old in parts.items() if (new := _with_sorted_sets(old)) is not old}
    if not changed:
        return value
    if isinstance(value, _SEQUENCES):
        return getattr(kind, "_make", kind)({**parts, **changed}.values())
    if isinstance(value, Mapping):
        return {**parts, **changed}
    if _is_model(kind):
        return value.model_copy(update=changed)
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.replace(value, **changed)
    value = copy.copy(value)
    for name, each in changed.items():
        object.__setattr__(value, name, each)  # it may be frozen
    return value


class _Reader:
    """Reads one type from JSON, and writes it, through pydantic."""

    def __init__(self, kind: Any) -> None:
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter

        if isinstance(kind, _JSON):
            raise TypeError("it is a value, not a type")
        self.kind = kind
        self._boxed = False
        config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
        try:
            self._adapter = TypeAdapter[Any](kind, config=None if _is_model(kind) else config)
        except PydanticUserError:  # a dataclass takes a config only from what contains it
            self._adapter, self._boxed = TypeAdapter(tuple[kind], config=config), True
        self._adapter.rebuild(raise_errors=True)
        self._renames = dict(_renames(self._adapter.core_schema))

    def write(self, value: Any, changes: list[str], *, round_trip: bool = False) -> Any:
        value = _with_sorted_sets(value)
        options: Fields = {"by_alias": True, "round_trip": round_trip, "warnings": False}
        if self._boxed:
            data = self._adapter.dump_python((value,), mode="json", **options)[0]
        elif not _is_model(self.kind):
            data = self._adapter.dump_python(value, mode="json", **options)
        elif isinstance(value, self.kind):
            data = value.model_dump(mode="json", **options)
        else:
            raise TypeError(f"a {type(value).__name__} is not a {_name(self.kind)}")
        return _plain(data, changes, nan=True)

    def read(self, data: Any) -> Any:
        text = encode(self._renamed(data) if self._renames else data)
        if self._boxed:
            return self._read_boxed(text)
        if _is_model(self.kind):
            return self.kind.model_validate_json(text)
        return self._adapter.validate_json(text)

    def _read_boxed(self, text: bytes) -> Any:
        from pydantic_core import PydanticCustomError, ValidationError

        try:
            return self._adapter.validate_json(b"[%b]" % text)[0]
        except ValidationError as error:  # it names the tuple, which the user never wrote
            faults: list[Any] = [
                {**e, "type": PydanticCustomError(e["type"], e["msg"]), "loc": e["loc"][1:]}
                for e in error.errors()
            ]
            raise ValidationError.from_exception_data(_name(self.kind), faults) from None

    def _renamed(self, data: Any) -> Any:
        if isinstance(data, list):
            return [self._renamed(each) for each in data]
        if not isinstance(data, dict):
            return data
        names = self._renames.get(frozenset(data), {})
        renamed = ((names.get(key, key), each) for key, each in data.items())
        return {key: self._renamed(each) for key, each in renamed if key is not None}


def _renames(schema: Any) -> Iterator[tuple[frozenset[str], dict[str, str | None]]]:
    """For each class that pydantic writes with keys that it does not read: those keys, and the key
    to read each as. A computed field has None. An object with just those keys is of that class.
    """
    if isinstance(schema, dict):
        if schema.get("type") in ("model-fields", "typed-dict", "dataclass-args"):
            fields = schema["fields"]
            fields = fields if isinstance(fields, dict) else {f["name"]: f for f in fields}
            read = {name: _read_as(name, field) for name, field in fields.items()}
            written = {
                field.get("serialization_alias", name): read[name]
                for name, field in fields.items()
                if not field.get("serialization_exclude")
            }
            computed = schema.get("computed_fields", ())
            dropped = dict.fromkeys(each.get("alias", each["property_name"]) for each in computed)
            for names in (read, written, written | dropped):
                if any(key != name for key, name in names.items()):
                    yield frozenset(names), {**names}
        is_default = schema.get("type") == "default"  # that holds a user's value, not a schema
        schema = [schema["schema"]] if is_default else list(schema.values())
    for each in schema if isinstance(schema, list | tuple) else ():
        yield from _renames(each)


def _read_as(name: str, field: Fields) -> str:
    alias = field.get("validation_alias", name)
    if isinstance(alias, str):
        return alias
    paths = alias if isinstance(alias[0], list) else [alias]
    return next((path[0] for path in paths if len(path) == 1), name)


@lru_cache(maxsize=256)
def _cached_reader(kind: Any, _spelling: str) -> _Reader:
    return _Reader(kind)


def _reader(kind: Any) -> _Reader:
    try:
        hash(kind)
    except TypeError:  # `Annotated` may hold anything
        return _Reader(kind)
    return _cached_reader(kind, repr(kind))  # `A | B` equals `B | A`, but is read differently


def check_seconds(name: str, value: float, *, zero: bool = False) -> float:
    """Return a valid duration or raise. The codec would read NaN as null, and so as a default."""
    number = isinstance(value, _NUMBERS) and not isinstance(value, bool)
    if not number or not (0 if zero else 0.001) <= value <= MAX_SECONDS:
        least = "0" if zero else "0.001"
        raise ValueError(f"{name} is {value!r}; it must be from {least} to {MAX_SECONDS} seconds")
    return value


def as_tuple(names: str | Iterable[str]) -> Names:
    """`names` as a tuple. A lone string is one name, not a sequence of letters."""
    if isinstance(names, _SETS):
        return tuple(sorted(names, key=str))
    return (names,) if isinstance(names, str) else tuple(names)


def resource_names(resources: Iterable[str]) -> list[str]:
    """`resources` in Unicode NFC. The rules compare bytes, as Unicode tables vary by version."""
    names = list(resources)
    for name in names:
        if not isinstance(name, str):
            raise ValueError(f"a resource is named by a string, not by {name!r}")
    return [unicodedata.normalize("NFC", name) for name in names]
