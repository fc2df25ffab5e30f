"""`PlanCache`: what one function has compiled in one session."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from fuser_dist.frontend.statics import is_known_by_identity, without_values
from fuser_dist.frontend.watch import Watch, hold


class PlanCache(dict[Any, Any]):
    """An entry is made anew if an object that it read has changed, and goes when one is deleted."""

    def __init__(self) -> None:
        super().__init__()
        self._watches: dict[Any, tuple[Watch, list[Any]]] = {}

    def is_current(self, key: Any, objects: Sequence[Any]) -> bool:
        return key in self._watches and self._watches[key][0].still_holds(objects)

    def add(self, key: Any, objects: Sequence[Any], make: Callable[[], Any]) -> Any:
        key = without_values(key)
        self.drop(key)  # first, so that its memory is free
        if objects:
            watch, this = Watch(), weakref.ref(self)
            with watch.compiling(objects):
                made = make()

            def forget(_: Any) -> None:
                if (cache := this()) is not None:
                    cache.drop(key)

            owners = [hold(own, forget) for own in objects if is_known_by_identity(own)]
            self._watches[key] = watch, owners
        else:
            made = make()
        self[key] = made
        return made

    def drop(self, key: Any) -> None:
        self.pop(key, None)
        self._watches.pop(key, None)
