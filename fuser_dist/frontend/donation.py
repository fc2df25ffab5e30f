"""What a call does so that overwriting its donated arguments harms nobody else."""

from collections.abc import Iterator, Sequence
from typing import Any

from fuser_dist.errors import TraceError
from fuser_dist.frontend.array import ShardedArray, Storage, stored
from fuser_dist.frontend.session import Session

Span = tuple[int, int]  # an array's first address, and the one past its end


def prepare_donation(values: list[Any], donated: Sequence[int], names: Sequence[str]) -> None:
    """Checks that nothing else in the call reads that memory, and swaps plain arrays for copies.

    A plain array cannot be marked as donated, so its owner could go on using it unawares.
    """
    for i in donated:
        if not values[i].storage.writable:
            raise TraceError(f"the argument {names[i]} is donated, but it is read-only")
    # A rank whose shard is empty has no addresses to compare, and must still raise as the others.
    owners = {values[i].storage: i for i in donated if not values[i].storage.donated_at}
    twice = [
        (i, owners[value.storage])
        for i, value in enumerate(values)
        if type(value) is ShardedArray and owners.get(value.storage, i) != i
    ]
    for kept, lost in twice or _overlaps(values, set(donated)):
        first, second = sorted((kept, lost))
        raise TraceError(
            f"the arguments {names[first]} and {names[second]} share memory, "
            "so neither can be donated"
        )
    for i in donated:
        array, session = values[i], values[i].storage.session
        if array.storage.is_plain:
            values[i] = ShardedArray(array.type, stored(session, session.backend.copy(array.block)))


def donate(session: Session, values: Sequence[Any], donated: Sequence[int], line: str) -> list[Any]:
    """New storage for the memory of each donated value, at its position; None for the others."""
    if session.pullbacks:  # they may know the same memory through another array
        arrays = [values[i] for i in donated]
        arrays += [read for pullback in list(session.pullbacks) for read in pullback.reads]
        for kept, _ in _overlaps(arrays, set(range(len(donated)))):
            arrays[kept].storage.donated_at = line
    wrapped = [_span(values[i]) for i in donated if values[i].storage.is_wrapped]
    if wrapped:  # an earlier donation may have given the same memory to a result
        heirs = [(heir, span) for heir, span in session.heirs.items() if not heir.donated_at]
        for kept, _ in _meeting(wrapped + [span for _, span in heirs], set(range(len(wrapped)))):
            heirs[kept - len(wrapped)][0].donated_at = line
    inherited: list[Storage | None] = [None] * len(values)
    for i in donated:
        old = values[i].storage
        inherited[i] = new = Storage(session, old.owner, old.base, old.stream)
        old.donated_at, old.owner, new.tensors = line, None, old.tensors
        if old.is_wrapped:
            session.heirs[new] = _span(values[i])
        elif old in session.heirs:
            session.heirs[new] = session.heirs.pop(old)
        if old.tensors:
            _tell_autograd([tensor for known in old.tensors if (tensor := known()) is not None])
    return inherited


def _tell_autograd(tensors: Sequence[Any]) -> None:
    import torch  # it is loaded, since these are its tensors

    torch.autograd.graph.increment_version([t for t in tensors if not t.is_inference()])


def _span(array: ShardedArray) -> Span:
    low, high = array.type.byte_span(array.storage.session.world.rank)
    return array.storage.base + low, array.storage.base + high


def _overlaps(values: Sequence[Any], donated: set[int]) -> Iterator[tuple[int, int]]:
    """The positions of each array and of a donated one whose memory it meets."""
    spans = [
        _span(value) if type(value) is ShardedArray and not value.storage.donated_at else (0, 0)
        for value in values
    ]
    return _meeting(spans, donated)


def _meeting(spans: Sequence[Span], donated: set[int]) -> Iterator[tuple[int, int]]:
    begun: list[tuple[int, int]] = []  # the ends and positions of the spans that reach this far
    for low, high, i in sorted((*span, i) for i, span in enumerate(spans) if span[0] < span[1]):
        begun = [own for own in begun if own[0] > low]
        for _, other in begun:
            if i in donated or other in donated:
                yield (other, i) if i in donated else (i, other)
        begun.append((high, i))
