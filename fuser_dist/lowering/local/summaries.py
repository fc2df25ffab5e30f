"""What a plan tells its user about the program's collectives."""

from fuser_dist.ir.fusion import Fusion
from fuser_dist.ir.nodes import Node
from fuser_dist.lowering.overlap.chunks import Chunk
from fuser_dist.lowering.spmd.moves import Communicating
from fuser_dist.plan.plan import CollectiveSummary


def summarize_collectives(program: Fusion, rank: int) -> dict[Node | None, CollectiveSummary]:
    """The chunks of one collective share their summary."""
    found: dict[Node | None, CollectiveSummary] = {}
    shared: dict[Node, CollectiveSummary] = {}
    for node in program.nodes:
        whole, chunks = (node.op.whole, node.op.chunks) if isinstance(node.op, Chunk) else (node, 1)
        if isinstance(op := whole.op, Communicating):
            if whole not in shared:
                dtype = node.inputs[0].dtype
                shared[whole] = CollectiveSummary(
                    *(op.routine, op.mesh_axes, op.nbytes(dtype), dtype),
                    *(chunks, op.cause, node.line, op.group(rank)),
                )
            found[node] = shared[whole]
    return found
