"""Idempotency keys: an applied message is applied once, however often it is sent (rule J3)."""

from heapq import heappop, heappush

from msgspec import Raw, Struct, json
from msgspec.structs import replace

from roomlog.protocol.codec import canonical, decode_object
from roomlog.protocol.packing import Packed
from roomlog.protocol.times import SECOND
from roomlog.protocol.verdicts import Verdict

GRACE = 60 * SECOND
_KEPT_WHOLE = 512


class KeyUse(Struct, array_like=True, gc=False):
    sender: str
    key: str
    until: int
    body: bytes  # a short body itself, to spare hashing what is rarely repeated; else its digest
    verdict: Verdict  # packed if it carries arrays or objects: read it with `answer`
    weight: int = 0  # rule O6; 0 if it was kept on protocol 1

    def answer(self) -> Verdict:
        kept: Packed = self.verdict
        return kept if isinstance(kept, Verdict) else json.decode(kept, type=Verdict)

    def stored(self) -> object:
        """As a snapshot has it. Protocol 1's have no weights."""
        return self if self.weight else (self.sender, self.key, self.until, self.body, self.verdict)

    def same_body(self, body: bytes, *, ignore_meta: bool) -> bool:
        if body == self.body:
            return True
        kept = self.body if self.body[0] == 0 else digest(self.body)
        return (ignore_meta and digest(body, ignore_meta=True) == kept) or digest(body) == kept


class Keys:
    """A key stops counting at `until`; the memory goes a little later, a second's worth at once."""

    __slots__ = ("_by_second", "_seconds", "uses", "weights")

    def __init__(self) -> None:
        self.uses: dict[tuple[str, str], KeyUse] = {}
        self.weights: dict[str, int] = {}  # by sender; ended keys count until they are dropped
        self._by_second: dict[int, list[KeyUse]] = {}
        self._seconds: list[int] = []

    def keep(self, use: KeyUse, clock: int) -> None:
        if len(use.body) > _KEPT_WHOLE:
            use.body = digest(use.body)
        verdict = use.verdict
        if verdict.steps or verdict.late_results or type(verdict.payload) in (dict, list):
            packed: Packed = Raw(json.encode(verdict))
            use.verdict = packed
        else:  # the original is about to get its entry's events, which no duplicate repeats
            use.verdict = replace(verdict)
        self.uses[use.sender, use.key] = use
        if use.weight:
            self.weights[use.sender] = self.weights.get(use.sender, 0) + use.weight
        second = use.until // SECOND
        batch = self._by_second.get(second)
        if batch is not None:
            batch.append(use)
            return
        self._by_second[second] = [use]
        heappush(self._seconds, second)
        self._drop_old(clock)

    def weight_of(self, sender: str, clock: int) -> int:
        """The exact weight of a sender's live keys. `weights` is a quicker upper bound."""
        self._drop_old(clock)
        ending = self._by_second.get(clock // SECOND, ())
        ended = sum(use.weight for use in ending if use.sender == sender and use.until <= clock)
        return self.weights.get(sender, 0) - ended

    def _drop_old(self, clock: int) -> None:
        while self._seconds and self._seconds[0] < clock // SECOND:
            for old in self._by_second.pop(heappop(self._seconds)):
                if self.uses.get((old.sender, old.key)) is old:
                    del self.uses[old.sender, old.key]
                if old.weight and (left := self.weights.pop(old.sender) - old.weight):
                    self.weights[old.sender] = left


def digest(body: bytes, *, ignore_meta: bool = False) -> bytes:
    """Starts with a zero byte, as no JSON text can."""
    from hashlib import blake2b  # slow to import, and most readers never need it

    fields = {key: value for key, value in decode_object(body).items() if value is not None}
    if ignore_meta:
        fields.pop("meta", None)
    return b"\0" + blake2b(canonical(fields), digest_size=16).digest()
