"""Transfers of host memory, as messages between pairs of ranks.

Every rank combines the parts of a reduction in the group's order, so replicas agree bit for bit.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fuser_dist.collectives.network import Network
from fuser_dist.ir.dtypes import compute_dtype
from fuser_dist.ops.reduction import UFUNCS
from fuser_dist.plan.transfer import Transfer

_REDUCING = ("allreduce", "reduce_scatter", "reduce")


def start_on_host(
    network: Network,
    transfer: Transfer,
    sources: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
) -> Callable[[], None]:
    """Starts a transfer between flat arrays, and returns what waits for it."""
    routine, group, me = transfer.routine, transfer.group, network.rank
    count = len(group)
    if routine == "exchange":
        sends = dict(zip(transfer.sends, sources, strict=True))
        receives = dict(zip(transfer.receives, results, strict=True))
    elif routine == "broadcast":
        sends = dict.fromkeys(group, sources[0]) if sources else {}
        receives = {group[0]: results[0]}
    else:
        scatters = routine in ("reduce_scatter", "alltoall")
        parts = list(sources[0].reshape(count, -1)) if scatters else [sources[0]] * count
        sends = dict(zip(group[:1] if routine == "reduce" else group, parts, strict=False))
        slots = results[0]
        if routine in _REDUCING:
            slots = np.empty(count * slots.size, slots.dtype)
        receives = dict(zip(group, slots.reshape(count, -1), strict=True))
        if routine == "reduce" and me != group[0]:
            receives = {}
    if me in sends:
        receives[me][:] = sends[me]
    wait = network.exchange(
        *(
            [(peer, data.view(np.uint8)) for peer, data in messages.items() if peer != me]
            for messages in (sends, receives)
        )
    )

    def finish() -> None:
        wait()
        if routine in _REDUCING and receives:
            wide = slots.reshape(count, -1).astype(compute_dtype(slots.dtype), copy=False)
            with np.errstate(all="ignore"):
                # Without `initial=None` a sum starts from 0.0, and so loses the sign of -0.0.
                results[0][:] = UFUNCS[transfer.combine].reduce(wide, 0, wide.dtype, initial=None)

    return finish
