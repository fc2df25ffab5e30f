"""`LruFusionCache`: equal definitions share their compiled plans."""

import functools
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from fuser_dist.errors import ShapeError, TraceError, public
from fuser_dist.nvfuser.definition import FusionDefinition
from fuser_dist.nvfuser.values import Fusion, Twin
from fuser_dist.ops.arguments import as_int


@public
class LruFusionCache:
    """Decorates a function that returns a definition. Definitions are equal if their `repr` is."""

    def __init__(self, max_fusions: int = 16384) -> None:
        self.max_fusions = as_int(max_fusions, "max_fusions")
        if self.max_fusions < 1:
            raise ShapeError(f"max_fusions must be 1 or more, got {max_fusions}")
        self._known: OrderedDict[str, tuple[Fusion, int]] = OrderedDict()  # with its edits then
        self._lock = threading.Lock()
        self._hits = self._lookups = 0

    def __call__(self, define: Callable[..., FusionDefinition]) -> Any:
        @functools.wraps(define)
        def shared(*args: Any, **kwargs: Any) -> FusionDefinition:
            fd = define(*args, **kwargs)
            if not isinstance(fd, FusionDefinition):
                raise TraceError(
                    f"LruFusionCache: the function must return its definition, got {fd!r}"
                )
            with self._lock:
                self._share(repr(fd), fd.fusion)
            return fd

        vars(shared).update(num_fusions=self.num_fusions, stats=self.stats)
        return shared

    def _share(self, source: str, fusion: Fusion) -> None:
        self._lookups += 1
        first, edits = self._known.get(source, (fusion, -1))
        if first.edits == edits:
            self._hits += 1
            fusion.twin = None if first is fusion else Twin(first, edits, fusion.edits)
        else:
            self._known[source] = fusion, fusion.edits
        self._known.move_to_end(source)
        if len(self._known) > self.max_fusions:
            self._known.popitem(last=False)

    def num_fusions(self) -> int:
        return len(self._known)

    def stats(self) -> str:
        return (
            f"{len(self._known)} of at most {self.max_fusions} fusions are cached; "
            f"{self._hits} of {self._lookups} lookups were hits"
        )
