"""Which all-reduces go through peer memory in one shot: small ones that compute would wait for."""

from collections.abc import Sequence
from dataclasses import replace

from fuser_dist.codegen.one_shot import MOST_BYTES, WIRE_FACTOR
from fuser_dist.codegen.peers import ONE_SHOT
from fuser_dist.ir.dtypes import FLOAT8S, compute_dtype
from fuser_dist.ir.fusion import Fusion, current_builder, rewrite
from fuser_dist.ir.nodes import Kind, Node, Tensor
from fuser_dist.ir.target import Rates
from fuser_dist.lowering.overlap.meetings import are_peers
from fuser_dist.lowering.spmd.moves import Collective
from fuser_dist.plan.cost import bus_share

_MOST_EXTRA = 0.1  # of the links' latency, that its additional bytes may take


def choose_one_shots(fusion: Fusion, rates: Rates, overlaps: bool) -> Fusion:
    """The nodes must be in their final order."""
    chosen = {
        node
        for at, node in enumerate(fusion.nodes if rates.peer else ())
        if _is_small(node, rates)
        and (rates.forces_peer or not overlaps or not _is_hidden(fusion.nodes, at, rates))
    }

    def mark(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if node not in chosen:
            return None
        assert isinstance(node.op, Collective)
        shardings = [tensor.sharding for tensor in node.outputs]
        op = replace(node.op, meeting=ONE_SHOT)
        return current_builder().emit(op, *inputs, shardings=shardings)

    return rewrite(fusion, mark) if chosen else fusion


def _is_small(node: Node, rates: Rates) -> bool:
    """One shot saves a kernel, but sends the whole term to each member."""
    op = node.op
    if type(op) is not Collective or op.routine != "allreduce":
        return False
    if op.meeting and not rates.forces_peer:  # a product hides it
        return False
    assert op.source.mesh is not None
    dtype = node.inputs[0].dtype
    if dtype in FLOAT8S or op.source.combine in ("max", "min"):
        dtype = compute_dtype(dtype)  # as it travels
    nbytes, members = op.nbytes(dtype), len(op.last_group)
    extra = nbytes * (WIRE_FACTOR * (members - 1) - bus_share(op.routine, members))
    gains = rates.forces_peer or extra < _MOST_EXTRA * rates.link_seconds * rates.link_bytes
    fits = nbytes <= MOST_BYTES
    return fits and gains and are_peers(op.source.mesh, op.mesh_axes, rates.node_ranks)


def _is_hidden(nodes: Sequence[Node], at: int, rates: Rates) -> bool:
    """Whether NCCL could run it behind work that lasts as long as the links' latency."""
    waiting = set(nodes[at].outputs)
    for i in range(at + 1, len(nodes)):
        node, is_view = nodes[i], nodes[i].op.kind is Kind.VIEW
        if not waiting.isdisjoint(node.inputs):
            if not is_view:
                return False
            waiting.update(node.outputs)
        elif not is_view:
            nbytes = sum(tensor.shard_bytes for tensor in (*node.inputs, *node.outputs))
            if nbytes > rates.link_seconds * rates.memory_bytes:
                return True
    return False
