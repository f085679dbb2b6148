"""A rig that gives each tensor a buffer of exactly its size, so that a simulator sees its bounds."""

import dataclasses
import itertools
import re
from types import SimpleNamespace

import numpy as np
from clinfer.runtime.binding import Place, bind

from clinfer.compiler.fusion import stored
from clinfer.diagnosis.fixture import Fixture
from clinfer.errors import InputError
from clinfer.opencl import Image

# Oclgrind reports no read outside an image, so a buffer stands in for it.
_TEXEL = """
float4 texel(__global const float4* image, int2 at) {{
    return image[(uint)at.x < {width} ? at.y * {width} + at.x : -1];
}}
"""


def _with_buffers_for_images(source, width):
    source = source.replace("__read_only image2d_t", "__global const float4*").replace("read_imagef(", "texel(")
    return _TEXEL.format(width=width) + source


def _with_single_arithmetic(source):
    """Oclgrind has no half arithmetic. The same kernel with wider registers touches the same memory."""
    return re.sub(r"\b(convert_)?half(\d*)\b(?!\*)", r"\1float\2", source)


def _without_assembly(source):
    """x86's product of pairs in plain C."""
    product = r"sums = (\1)[0] * (weights[j] << 16 >> 16) + (\1)[1] * (weights[j] >> 16);"
    return re.sub(r'__asm__\("vpmaddwd .*\*\)\((left \+ [^()]*)\).*;', product, source)


def _without_swizzles(source):
    """Oclgrind takes the upper half of a wide vector for uninitialised, even in a kernel that only copies it."""
    source = re.sub(r"(const \w+) (\w+) = (\w+)\.lo;", r"\1 \2 = ((\1*)&\3)[0];", source)
    return re.sub(r"(const \w+) (\w+) = (\w+)\.hi;", r"\1 \2 = ((\1*)&\3)[1];", source)


class ExactFixture(Fixture):
    """Nothing is written to a buffer but by an upload or a kernel, so the rest counts as uninitialised.

    It needs a context of its own.
    """

    def __init__(self, context, configuration):
        super().__init__(context, configuration)
        extras = {
            "mobile": {"half_arithmetic": True},
            "cpu": {"pair_product": "vpmaddwd", "lanes": 8 if self.half else 16},
        }
        self.target = dataclasses.replace(self.target, **extras.get(configuration.family, {}))
        self.launched = []
        # Oclgrind mistakes a new buffer's state for that of a released one, so all stay until the context closes.
        self._held = []

    def run(self, graph, feeds, choose=None):
        compiler, context = self.compiler, self.context
        compiler.choose = choose
        blueprint = compiler.draw_up(graph)
        assert not any(group.refusal for group in blueprint.groups)
        scheduled = dict(zip(blueprint.work, compiler.schedule(blueprint), strict=True))
        buffers = {tensor: context.buffer(blueprint.nbytes(tensor)) for tensor in blueprint.memory.offsets}
        for name, tensor in blueprint.graph.inputs.items():
            if tensor in buffers:
                context.queue.write(buffers[tensor], feeds[name])
        fault = context.upload(np.zeros(1, np.int32))
        self._held += [fault, *buffers.values()]
        for group, each in scheduled.items():
            work = blueprint.work[group]
            pairs = itertools.zip_longest((*work.inputs, *group.outputs), compiler.weights.of(work, each.code))
            self._launch(each.code, [Place(held) if held else Place(buffers[own], 0) for own, held in pairs], fault)
            self.launched.append(each)
        if self._read(fault, (), np.int32):
            raise InputError("an index is out of range")
        outputs = blueprint.graph.outputs.items()
        results = {name: self._read(buffers[stored(each)], each.shape, each.dtype) for name, each in outputs}
        return results, SimpleNamespace(scheduled=scheduled)

    def _launch(self, code, places, fault):
        self._held += places
        source = _without_swizzles(_without_assembly(_with_single_arithmetic(code.source)))
        for at, place in enumerate(places):
            if isinstance(image := place.memory, Image):
                places[at] = Place(self.context.upload(self._read(image, image.shape, image.dtype).astype("f4")))
                self._held.append(places[at])
                source = _with_buffers_for_images(source, image.shape[1])
        (program,) = self.compiler.build([source])
        self.context.queue.run([bind(self.context.device, program, code, places, fault, 1)])
        self.context.queue.wait()

    def _read(self, buffer, shape, dtype):
        array = np.empty(shape, dtype)
        self.context.queue.read(buffer, array)
        return array
