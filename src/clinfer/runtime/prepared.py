"""A blueprint with its kernels written and its weights on the device: what either way of running it starts from."""

import itertools

from clinfer.backends.fusion import Group, stored
from clinfer.errors import DeviceError, InputError
from clinfer.runtime.blueprint import Blueprint
from clinfer.runtime.compiler import Compiler


class Prepared:
    def __init__(self, blueprint: Blueprint, compiler: Compiler) -> None:
        _check_activations(blueprint, compiler.target.max_allocation)
        self.blueprint = blueprint
        self.scheduled = dict(zip(blueprint.work, compiler.schedule(blueprint), strict=True))
        self.numbers = {group: number for number, group in enumerate(self.scheduled, 1)}
        """By which a kernel reports a fault."""
        self.weights = {
            group: compiler.weights.of(blueprint.work[group], each.code) for group, each in self.scheduled.items()
        }
        computed = {tensor for group in blueprint.work for tensor in group.outputs}
        self.outputs = [
            (name, each, blueprint.memory.locate(stored(each)) if stored(each) in computed else None)
            for name, each in blueprint.graph.outputs.items()
        ]
        """Each with its place in the arena, if a kernel computes it."""

    def stretches(self) -> list[tuple[list[Group], list[Group]]]:
        """Kernels, then the groups that the host computes before the next kernel."""
        stretches: list[tuple[list[Group], list[Group]]] = []
        for on_device, groups in itertools.groupby(self.blueprint.groups, self.scheduled.__contains__):
            if on_device or not stretches:
                stretches.append(([], []))
            stretches[-1][not on_device].extend(groups)
        return stretches

    def out_of_range(self, number: int) -> InputError:
        group = list(self.scheduled)[number - 1]
        suspects = [
            f"{', '.join(map(str, node.layers))} (an axis of {node.inputs[0].shape[node.attrs['axis']]})"
            for node in (*group.members, *group.loose)
            if node.op in ("gather", "gather_elements", "scatter") and node.inputs[1].constant is None
        ]
        return InputError(f"an index is out of range in {' or '.join(dict.fromkeys(suspects))}")


def _check_activations(blueprint: Blueprint, limit: int) -> None:
    if max(blueprint.memory.buffers) > limit:
        largest = max(blueprint.memory.offsets, key=blueprint.nbytes)
        what = f"the result of {largest.layers[0]}" if largest.layers else "a tensor"
        raise DeviceError(
            f"{what} of shape {largest.shape} needs {blueprint.nbytes(largest):,} bytes, "
            f"and the device allows {limit:,} in one buffer: use a smaller batch"
        )
