"""Checks a reader of the protocol: ours, or any program that behaves like `roomlog replay`."""

import io
import re
import signal
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice
from pathlib import Path
from random import Random
from typing import Protocol, TypeVar

import msgspec

from roomlog.bus.maintenance.exports import replay
from roomlog.conformance.reader.compare import blame, difference
from roomlog.conformance.reader.generated_vectors import long_vectors
from roomlog.conformance.reader.program import Program, Run
from roomlog.conformance.reader.streams import stream_cases
from roomlog.conformance.reader.vectors import Case as Case
from roomlog.conformance.reader.vectors import Json, Vector, load_vectors
from roomlog.conformance.report import Result, Status, shorten
from roomlog.protocol.export_format import to_line
from roomlog.protocol.rules import judge
from roomlog.protocol.state import RoomState
from roomlog.simulator.hostile import hostile_entries

HANGS_ALLOWED = 3
UNASSIGNED_PROTOCOL = 999
THEME_LENGTH = 100
_POLL_SECONDS = 0.1


def vector_cases(protocol: int = 1) -> list[Case]:
    """For a reader of `protocol`, which also reads rooms on the earlier ones."""
    topics = load_vectors(1) | {"limits": long_vectors(protocol)}
    for vector in topics["room"]:
        # Protocol 1's vectors take 2 for a protocol that no reader has. Some readers have it.
        first = vector.steps[0]
        if first.verdict is None and first.entry.get("protocol") == 2:
            first.entry["protocol"] = UNASSIGNED_PROTOCOL
    if protocol > 1:
        topics |= load_vectors(2)
    cases = [_case_of(topic, vector) for topic, vectors in topics.items() for vector in vectors]
    return cases + stream_cases(protocol)


def generated_cases(seeds: Iterable[int], length: int, protocol: int = 1) -> Iterator[Case]:
    """Hostile logs, with this implementation's verdicts as the expected ones.

    For protocol 2, every fourth starts on protocol 1 and is upgraded half way.
    """
    for seed in seeds:
        if protocol > 1 and seed % 4 == 0:
            kind = {"upgrade_at": max(2, length // 2)}
        else:
            kind = {"protocol": protocol}
        log = hostile_entries(Random(seed), mix_every=THEME_LENGTH, **kind)
        entries = list(islice(log, length))
        room = RoomState()
        verdicts = [msgspec.json.encode(judge(room, entry).verdict) for entry in entries]
        lines = [to_line(entry) + b"\n" for entry in entries]
        yield Case("generated", f"seed {seed}", (), lines, list(map(msgspec.json.decode, verdicts)))


class _Named(Protocol):
    @property
    def group(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def rules(self) -> tuple[str, ...]: ...


_N = TypeVar("_N", bound=_Named)


def select(cases: Sequence[_N], wanted: Sequence[str]) -> list[_N]:
    """The cases that any of `wanted` names: by a rule, a group, or words in the name."""

    def matches(case: _Named, word: str) -> bool:
        if re.fullmatch(r"[A-Za-z]\d+", word):
            return word.upper() in case.rules
        return word == case.group if word in groups else word.lower() in case.name.lower()

    groups = {case.group for case in cases}
    for word in wanted:
        if not any(matches(case, word) for case in cases):
            raise ValueError(f"no check has the rule, group or name {word!r}")
    return [case for case in cases if any(matches(case, word) for word in wanted)]


def check(
    cases: Sequence[Case],
    program: Program | None = None,
    *,
    jobs: int = 1,
    save_in: Path | None = None,
    on_result: Callable[[Result], None] = lambda result: None,
) -> list[Result]:
    """Run each case through `program`, or without one through the rules in this process."""
    hangs: list[Case] = []

    def check_one(case: Case) -> Result:
        if len(hangs) >= HANGS_ALLOWED:
            why = f"the program had hung {HANGS_ALLOWED} times"
            return Result(case.group, case.name, "skipped", case.rules, why)
        data, started = b"".join(case.lines), time.monotonic()
        run = program.run(data, len(case.verdicts), case.hold_input) if program else _replay(data)
        if run.stopped == "silent":
            hangs.append(case)
        result = _grade(case, run, program.timeout_seconds if program else 0)
        result.seconds = round(time.monotonic() - started, 3)
        if save_in is not None and result.status != "passed":
            result.evidence["saved"] = str(_save(case, result, save_in))
        return result

    results = []
    with ThreadPoolExecutor(jobs if program else 1) as pool:
        try:
            for future in [pool.submit(check_one, case) for case in cases]:
                # A Ctrl-C that reaches another thread does not wake this one.
                while not wait([future], _POLL_SECONDS).done:
                    pass
                results.append(future.result())
                on_result(results[-1])
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            if program:
                program.abandon()
            raise
    return results


def _case_of(group: str, vector: Vector) -> Case:
    lines = [msgspec.json.encode(step.entry) + b"\n" for step in vector.steps]
    verdicts = [step.verdict for step in vector.steps if step.verdict is not None]
    return Case(group, vector.name, tuple(vector.rules), lines, verdicts)


def _replay(data: bytes) -> Run:
    run = Run()
    try:
        for judged in replay(io.BytesIO(data), "the input"):
            run.lines.append(msgspec.json.encode(judged.verdict))
    except ValueError as error:
        run.exit_code, run.stderr = 2, str(error)
    except Exception:
        # A bug in the rules is a finding like any other, and must not hide the rest.
        run.exit_code, run.stderr = 1, traceback.format_exc()
    return run


def _grade(case: Case, run: Run, timeout_seconds: float) -> Result:
    def problem(status: Status, message: str, index: int) -> Result:
        result = Result(case.group, case.name, status, case.rules, message)
        if index < len(case.lines):
            entry = shorten(case.lines[index].decode(errors="replace").strip(), 4000)
            result.evidence |= {"line": index + 1, "entry": entry}
        if index < len(case.verdicts):
            result.evidence["expected"] = case.verdicts[index]
        if index < len(run.lines):
            result.evidence["got"] = shorten(run.lines[index].decode(errors="replace"), 4000)
        if run.stderr:
            result.evidence["stderr"] = "\n".join(run.stderr.splitlines()[-8:])
        return result

    for index, (expected, line) in enumerate(zip(case.verdicts, run.lines, strict=False)):
        try:
            actual = msgspec.json.decode(line, type=Json)
            wrong = difference(expected, actual)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, OverflowError):
            return problem("error", f"output line {index + 1} is not a JSON verdict", index)
        if wrong is not None:
            result = problem("failed", f"{expected['id']}: {wrong}", index)
            result.rules = case.rules or blame(case.lines[index], expected, actual)
            return result

    given, wanted = len(run.lines), len(case.verdicts)
    must_stop = wanted < len(case.lines)
    progress = f"after {given} of {wanted} verdicts"
    if given > wanted and must_stop:
        return problem("failed", f"it must stop at line {wanted + 1}, but gave a verdict", wanted)
    if given > wanted:
        return problem("error", f"it wrote more than {wanted} lines for {wanted} entries", wanted)
    if run.stopped == "silent" and case.hold_input and given < wanted:
        message = f"no verdict came in {timeout_seconds:g} s while the input was open; flush each"
        return problem("failed", message, given)
    if run.stopped == "silent":
        waited = "wrote no verdict" if given < wanted else "did not exit"
        return problem("error", f"it hung {progress}: it {waited} in {timeout_seconds:g} s", given)
    if run.exit_code < 0:
        name = signal.strsignal(-run.exit_code)
        return problem("error", f"it died of signal {-run.exit_code} ({name}) {progress}", given)
    if given < wanted or (run.exit_code != 0 and not must_stop):
        return problem("error", f"it exited with code {run.exit_code} {progress}", given)
    if must_stop and run.exit_code == 0:
        return problem("failed", f"it must stop at line {wanted + 1}, but exited with 0", wanted)
    return Result(case.group, case.name, "passed", case.rules)


def _save(case: Case, result: Result, folder: Path) -> Path:
    """The input, as far as the line that went wrong."""
    path = folder / f"{re.sub(r'[^a-z0-9]+', '-', f'{case.group} {case.name}'.lower())}.jsonl"
    path.write_bytes(b"".join(case.lines[: result.evidence.get("line")]))
    return path
