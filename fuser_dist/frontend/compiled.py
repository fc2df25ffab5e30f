"""`Compiled`: a traced program, loaded on one rank for one signature."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fuser_dist.collectives.communicator import Intent
from fuser_dist.errors import TraceError, user_line
from fuser_dist.frontend.array import ShardedArray, Storage
from fuser_dist.frontend.array_type import ArraySpec, ArrayType, array_type
from fuser_dist.frontend.donation import donate, prepare_donation
from fuser_dist.frontend.replicas import check_replicas
from fuser_dist.frontend.session import Session
from fuser_dist.frontend.sharing import replicated
from fuser_dist.frontend.tracing import Traced
from fuser_dist.ir import trees
from fuser_dist.ir.digest import digest
from fuser_dist.ir.target import Target, current_rates
from fuser_dist.lowering.pipeline import dump, plan_rank
from fuser_dist.mesh.spec import spell
from fuser_dist.report.plan import Plan
from fuser_dist.runtime.nans import check_setting


def plan_of(traced: Traced, rank: int, target: Target, alone: bool = False) -> Plan:
    layouts = [own.layout_on(rank) for own in traced.types]
    plan = Plan.of(plan_rank(traced.program, rank, layouts, target, alone, traced.names))
    dump("plan", plan)
    return plan


class Compiled:
    def __init__(self, session: Session, traced: Traced, facts: Mapping[str, str]) -> None:
        """`facts` name the call, for the message if ranks disagree."""
        self.session, self.traced = session, traced
        fusion, world = traced.program.fusion, session.world
        tensors = [*fusion.inputs, *(t for node in fusion.nodes for t in node.outputs)]
        meshes = list(dict.fromkeys(tensor.placed.mesh for tensor in tensors))
        for mesh in meshes:
            session.check_mesh(mesh, "a tensor of this function")
        self.captured = [self._captured(value) for value in traced.captured]
        self.plan = plan_of(traced, world.rank, session.backend.target, world.alone)
        if not session.backend.open_libraries(self.plan):
            self.plan = plan_of(traced, world.rank, session.backend.target, world.alone)

        facts = dict(facts)
        self.checks = check_setting() == "1" and world.size > 1 and not world.alone
        if world.size > 1:
            pairs = zip(traced.names, traced.types, strict=True)
            facts |= {f"the argument {name}": str(own) for name, own in pairs}
            facts["the meshes"] = ", ".join(str(mesh) for mesh in meshes if mesh)
            facts["the backend"] = session.backend.target.backend
            facts["FUSER_DIST_CHECK"] = check_setting()
            facts["FUSER_DIST_TARGET"] = str(current_rates())
            facts["the option overlap"] = str(traced.program.overlap)
            facts["the donated arguments"] = str([traced.names[i] for i in traced.donated])
            facts["what the function computes"] = f"the program {digest(str(fusion)):014x}"
        numbers = [i for i, own in enumerate(traced.types) if own.weak]
        self.intent = Intent(facts)
        self.executable = session.backend.load(self.plan, self.intent, numbers)
        self.result_types = [self._result_type(i) for i in range(len(fusion.outputs))]
        self.results = [
            (own, place.buffer.slot - len(fusion.inputs))
            for own, place in zip(self.result_types, self.plan.results, strict=True)
        ]

    def _captured(self, value: Any) -> ShardedArray:
        if isinstance(value, ArraySpec):
            raise TraceError(f"the function closes over {value}, which has no data")
        if isinstance(value, np.ndarray):
            return replicated(self.session, self.session.backend.upload(value))
        array: ShardedArray = value
        return array

    def _result_type(self, i: int) -> ArrayType:
        traced, place = self.traced, self.plan.results[i]
        sharding = traced.program.fusion.outputs[i].placed
        if i in traced.program.donations:
            given = traced.types[traced.program.donations[i]]
            if given.sharding.mesh is not None:
                return array_type(given.sharding, given.dtype, given.spec, place.layout)
        mesh, spec = traced.spellings[i] if i < len(traced.spellings) else (None, None)
        if mesh is not None and mesh == sharding.mesh:
            sharding = sharding._replace(mesh=mesh)  # with the user's names
        return array_type(sharding, place.dtype, spec or spell(sharding), place.layout)

    def run(self, values: list[Any]) -> list[ShardedArray]:
        """The outputs, for the arguments' arrays and numbers."""
        session, donated, bases, numbers = self.session, self.traced.donated, [], []
        if self.captured:
            values = values + self.captured
        overwriting = None
        if donated:
            prepare_donation(values, donated, self.traced.names)
            inherited: list[Any] = []
            overwriting = partial(self._donate, values, inherited)
        stream, elsewhere = session.backend.current_stream(), False
        for value in values:
            if type(value) is not ShardedArray:
                numbers.append(value)
                bases.append(0)
                continue
            storage = value.storage
            if storage.donated_at or storage.session is not session:
                self._check_storage(storage, self.traced.names[len(bases)])
            if storage.stream is not stream:
                elsewhere = True
            bases.append(storage.base)
        held = self._claim(values) if elsewhere else None
        if self.checks:
            check_replicas(session, self.intent, self.traced.names, values)
        try:
            memory = self.executable(bases, numbers, overwriting)
        except BaseException as error:
            session.world.abandon_call(error)
            raise
        finally:
            if held:
                session.backend.hold(held)
        # Before Python 3.12 a comprehension is a call, which is dear for a few items.
        made, arrays = [], []
        for owner, base in memory:
            made.append(Storage(session, owner, base, stream))
        if donated:
            made += inherited  # negative slots are those of inputs
        for own, slot in self.results:
            arrays.append(ShardedArray(own, made[slot]))
        return arrays

    def __call__(self, values: list[Any]) -> Any:
        return build_results(self.traced.structure, self.run(values))

    def _check_storage(self, storage: Storage, name: str) -> None:
        if storage.donated_at:
            raise storage.donated_error(f"the argument {name}")
        ours, theirs = (
            f"rank {s.world.rank} of {s.world.size} on {s.backend.target.backend}"
            for s in (self.session, storage.session)
        )
        if ours != theirs:
            raise TraceError(f"the argument {name} was made by {theirs}, but this is {ours}")

    def _claim(self, values: Sequence[Any]) -> list[Any]:
        """Waits for other streams that use the arguments, and gives the memory to hold on to."""
        read = [value.storage for value in values if type(value) is ShardedArray]
        return self.session.backend.claim(read, [values[i].storage for i in self.traced.donated])

    def _donate(self, values: Sequence[Any], inherited: list[Any]) -> None:
        inherited += donate(self.session, values, self.traced.donated, user_line())


def build_results(structure: Any, outputs: Sequence[Any]) -> Any:
    if type(structure) is int:
        return outputs[structure]
    return trees.unflatten(
        structure, lambda leaf: outputs[leaf] if type(leaf) is int else leaf.value
    )
