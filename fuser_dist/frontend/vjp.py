"""`vjp`. Outside `jit`, forward and backward are lowered together and run as two plans."""

from collections.abc import Callable, Hashable, Sequence, Set
from dataclasses import replace
from typing import Any

from fuser_dist import ops
from fuser_dist.collectives.communicator import CALL
from fuser_dist.errors import TraceError, public
from fuser_dist.frontend.array import ShardedArray
from fuser_dist.frontend.array_type import ArrayType, array_type
from fuser_dist.frontend.compiled import Compiled, build_results, plan_of
from fuser_dist.frontend.differentiate import chosen_positions, paired, traced_vjp
from fuser_dist.frontend.jit import Jitted, planned_for
from fuser_dist.frontend.session import current_session
from fuser_dist.frontend.signature import Arguments, Static
from fuser_dist.frontend.tracing import Traced, Tracer, result_views
from fuser_dist.ir import trees
from fuser_dist.ir.dtypes import FLOATS, DType
from fuser_dist.ir.fusion import Fusion, active_builder
from fuser_dist.ir.nodes import Tensor
from fuser_dist.lowering.pipeline import Program
from fuser_dist.lowering.spmd.partition import split
from fuser_dist.lowering.spmd.unused import without_unused
from fuser_dist.mesh.sharding import Sharding
from fuser_dist.mesh.spec import spell
from fuser_dist.ops.placement import Reshard, follow
from fuser_dist.ops.tensor_view import TensorView, apply
from fuser_dist.report.plan import Plan


class _Halves:
    """Both programs. Backward takes what forward saved, then the `used` of all values: the
    arguments', the captured arrays, and the cotangents."""

    def __init__(self, f: Jitted, arguments: Arguments, has_aux: bool, varied: Set[int]) -> None:
        with Tracer() as tracer:
            args, _ = tracer.arguments(arguments)
            fixed = {i for i, arg in enumerate(arguments.args) if isinstance(arg, Static)}
            result, pullback, aux = traced_vjp(f.inline, args, has_aux, varied - fixed)
            structure, outputs = result_views((result, aux))
            phase = tracer.scope.phase + 1
            tracer.scope = tracer.scope._replace(phase=phase)
            seeds: list[Tensor] = []

            def cotangent(out: Any) -> TensorView | None:
                if not isinstance(out, TensorView) or out.dtype not in FLOATS:
                    return None
                seeds.append(Tensor(out.shape, out.dtype))
                return follow(TensorView(seeds[-1]), out)

            grad_structure, grads = result_views(pullback(trees.tree_map(cotangent, result)))
        whole = tracer.lowered([*outputs, *grads], f.overlap, seeds)
        first, second, self.used = split(whole, len(outputs), phase)
        self.results = len(outputs)
        self.cotangents = whole.inputs[len(tracer.inputs) :]

        def program(fusion: Fusion, views: Sequence[TensorView]) -> Program:
            return Program(fusion, tracer.schedules(views), overlap=f.overlap)

        first = replace(first, inputs=first.inputs[: len(tracer.inputs)])
        inputs = (tracer.types, tracer.names, tracer.captured)
        self.forward = Traced(
            program(first, outputs), *inputs, (), structure, tracer.spellings(outputs, first)
        )
        self._backward = Traced(
            program(second, grads), (), (), (), (), grad_structure, tracer.spellings(grads, second)
        )

    def backward(
        self, plan: Plan, cotangents: Sequence[ArrayType], unused: Set[int] = frozenset()
    ) -> Traced:
        """For the layouts in which the forward `plan` leaves what it saves."""
        saved = zip(plan.program.outputs[self.results :], plan.results[self.results :], strict=True)
        types = [array_type(t.placed, t.dtype, spell(t.placed), place.layout) for t, place in saved]
        names = [f"saved result {i}" for i in range(len(types))]
        all_types = [*self.forward.types, *cotangents]
        all_names = [*self.forward.names, *(f"cotangent {i}" for i in range(len(cotangents)))]
        types += [all_types[i] for i in self.used]
        program, first = self._backward.program, len(self.forward.types)
        if unused:
            pairs = zip(self.used, program.fusion.inputs[len(names) :], strict=True)
            given = {tensor: i - first not in unused for i, tensor in pairs if i >= first}
            program = replace(program, fusion=without_unused(program.fusion, given))
        names += [all_names[i] for i in self.used]
        return replace(self._backward, program=program, types=types, names=names)


class _CompiledHalves:
    def __init__(self, f: Jitted, arguments: Arguments, has_aux: bool, varied: Set[int]) -> None:
        assert arguments.session is not None
        self.halves, self.facts = _Halves(f, arguments, has_aux, varied), f.facts(arguments)
        self.forward = Compiled(arguments.session, self.halves.forward, self.facts)
        self._backward: dict[Hashable, Compiled] = {}

    def backward(self, cotangents: Sequence[ShardedArray], unused: frozenset[int]) -> Compiled:
        types = [array.type for array in cotangents]
        key = unused, *types
        if key not in self._backward:
            facts = self.facts | {CALL: f"the pullback of {self.facts[CALL]}"}
            traced = self.halves.backward(self.forward.plan, types, unused)
            self._backward[key] = Compiled(self.forward.session, traced, facts)
        return self._backward[key]


def _converted(x: TensorView, sharding: Sharding, dtype: DType) -> TensorView:
    x = ops.astype(x, dtype)
    return x if sharding.mesh is None else apply(Reshard(sharding), x)


_convert = Jitted(_converted, ("sharding", "dtype"))


class Pullback:
    """Maps a cotangent like the result to a tuple with a gradient for each argument."""

    def __init__(self, compiled: _CompiledHalves, result: Any, saved: list[Any], values: list[Any]):
        self._compiled, self._inputs = compiled, len(values)
        # All that backward reads, cotangents aside. Nothing else is kept alive.
        self.reads = saved + [values[i] for i in compiled.halves.used if i < len(values)]
        compiled.forward.session.pullbacks.add(self)
        self._result = trees.tree_map(
            lambda x: Tensor(x.shape, x.dtype) if type(x) is ShardedArray else x, result
        )

    def _cotangents(self, cotangent: Any) -> list[ShardedArray]:
        if active_builder() is not None:
            raise TraceError("a pullback made outside jit cannot be called inside it")
        arrays = []
        pairs = paired(self._result, cotangent)
        for wanted, (_, given) in zip(self._compiled.halves.cotangents, pairs, strict=True):
            sharding = wanted.placed
            if type(given) is not ShardedArray or given.dtype != wanted.dtype:
                given = _convert(given, sharding, wanted.dtype)
            own = given.type.sharding
            if sharding.mesh is None and own.mesh is not None:
                given = _convert(given.gather(), sharding, wanted.dtype)
            elif own != sharding and not own.same_owners(sharding):
                given = _convert(given, sharding, wanted.dtype)
            arrays.append(given)
        return arrays

    def __call__(self, cotangent: Any) -> Any:
        return self.without(frozenset(), cotangent)

    def without(self, unused: frozenset[int], cotangent: Any) -> Any:
        """As a call, where the floating results at these positions were not used and have zeros."""
        cotangents = self._cotangents(cotangent)
        first = self._inputs
        used = [cotangents[i - first] for i in self._compiled.halves.used if i >= first]
        return self._compiled.backward(cotangents, unused)(self.reads + used)


@public
def vjp(
    f: Callable[..., Any],
    *args: Any,
    has_aux: bool = False,
    argnums: int | Sequence[int] | None = None,
) -> tuple[Any, ...]:
    """`(f(*args), pullback)`, then the auxiliary result with `has_aux`.

    With `argnums`, the other arguments' gradients are None. Outside `jit`, pass a jitted `f` to
    have its plans kept from call to call.
    """
    varied = frozenset(range(len(args)) if argnums is None else chosen_positions(argnums, args))
    if active_builder() is not None:
        return traced_vjp(f, args, has_aux, varied)[: 2 + has_aux]
    jitted = f if isinstance(f, Jitted) else Jitted(f)
    arguments = Arguments(jitted.parameters, args, {}, current_session())
    compiled = jitted.cached(
        ("vjp", has_aux, varied, arguments.key),
        arguments,
        lambda a: _CompiledHalves(jitted, a, has_aux, varied),
    )
    forward, halves = compiled.forward, compiled.halves
    outputs = forward.run(arguments.values)
    result, aux = build_results(halves.forward.structure, outputs)
    values = arguments.values + forward.captured
    return (result, Pullback(compiled, result, outputs[halves.results :], values), aux)[
        : 2 + has_aux
    ]


@public
def vjp_plans(
    f: Callable[..., Any], *args: Any, rank: int | None = None, backend: str | None = None
) -> tuple[Plan, Plan]:
    """The plans of `vjp(f, *args)` and of its pullback. As `plan`, it runs nothing."""
    jitted = f if isinstance(f, Jitted) else Jitted(f)
    halves = _Halves(
        jitted, Arguments(jitted.parameters, args, {}, None), False, set(range(len(args)))
    )
    where = planned_for(rank, backend)
    forward = plan_of(halves.forward, *where)
    cotangents = [array_type(t.placed, t.dtype, spell(t.placed), None) for t in halves.cotangents]
    return forward, plan_of(halves.backward(forward, cotangents), *where)
