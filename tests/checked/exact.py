"""A fixture that gives each tensor a buffer of exactly its size, so that a simulator sees its bounds."""

import dataclasses
import re

import numpy as np

from clinfer.diagnosis.fixture import Fixture
from clinfer.executable import Cache, Scratch, Weights
from clinfer.executable.tables import IMAGE_ROW
from clinfer.kernels.values import STORED_AS
from clinfer.opencl import Launch
from clinfer.runtime.executor import Executor
from clinfer.runtime.recording import Recorder
from clinfer.targets.mobile_costs import VALHALL

# Oclgrind reports no read outside an image, so a buffer stands in for it.
_TEXELS = "".join(f"#define read_image{each}(image, at) image##_texel(image, at)\n" for each in ("f", "h", "ui"))
_TEXEL = """
{value}4 {name}_texel(__global const {stored}* image, int2 at) {{
    return {load}((uint)at.x < {width} ? at.y * {width} + at.x : -1, image);
}}
"""
_HALVES = """
float{0} from_bits{0}(ushort{0} bits) {{ return vload_half{0}(0, (const half*)&bits); }}
ushort{0} to_bits{0}(float{0} x) {{ ushort{0} bits; vstore_half{0}(x, 0, (half*)&bits); return bits; }}
#define bits_as_floats{0}(x) from_bits{0}(as_ushort{0}(x))
"""


def _with_buffer_for_image(source, name, width, dtype):
    stored = STORED_AS[dtype.name]
    value, load = ("float", "vload_half4") if stored == "half" else (stored, "vload4")
    source = source.replace(f"__read_only image2d_t {name}", f"__global const {stored}* {name}")
    return _TEXELS + _TEXEL.format(name=name, width=width, stored=stored, value=value, load=load) + source


def _with_single_arithmetic(source):
    """Oclgrind has no half arithmetic. The same kernel with wider registers touches the same memory."""
    source = re.sub(r"as_ushort(\d+)\(convert_half\d+\(x\)\)", r"to_bits\1(x)", source)
    source = re.sub(r"\b(convert_)?half(\d*)\b(?!\*)", r"\1float\2", source.replace("as_half", "bits_as_floats"))
    return "".join(map(_HALVES.format, sorted({*re.findall(r"(?:to_bits|bits_as_floats)(\d+)", source)}))) + source


def _pair_of_bytes(first):
    return " + ".join(f"({{0}} >> {8 * at} & 255) * ({{1}} << {24 - 8 * at} >> 24)" for at in (first, first + 1))


_IN_C = {
    "vpaddd": "{0} + {1}",
    "vpaddw": "({0} + {1}) & 65535 | (({0} >> 16) + ({1} >> 16)) << 16",
    "vpmaddwd": "({0} << 16 >> 16) * ({1} << 16 >> 16) + ({0} >> 16) * ({1} >> 16)",
    "vpmaddubsw": f"({_pair_of_bytes(0)}) & 65535 | ({_pair_of_bytes(2)}) << 16",
}


def _without_assembly(source):
    """x86's products of pairs, and their sums, in plain C."""
    product = r"sums = (\1)[0] * (weights[j] << 16 >> 16) + (\1)[1] * (weights[j] >> 16);"
    source = re.sub(r'__asm__\("vpmaddwd .*\*\)\((left \+ [^()]*)\).*;', product, source)
    instruction = r'__asm__\("(\w+) %2, %1, %0" : "=v"\((\w+)\) : "v"(\(.*\)), "v"(\(.*\))\);'
    return re.sub(instruction, lambda found: f"{found[2]} = {_IN_C[found[1]].format(found[3], found[4])};", source)


def _without_frexp(source):
    """Oclgrind's check for uninitialised values cannot follow its write to private memory."""
    return re.sub(r"frexp\((\w+), &(\w+)\)", r"ldexp(\1, -(\2 = isfinite(\1) && \1 != 0 ? ilogb(\1) + 1 : 0))", source)


def _without_swizzles(source):
    """Oclgrind takes the upper half of a wide vector for uninitialised, even in a kernel that only copies it.

    It crashes on the even and odd lanes.
    """

    def through_pointers(line):
        return re.sub(r"(\w+)\.(lo|hi)", lambda half: f"(({line[1]}*)&{half[1]})[{int(half[2] == 'hi')}]", line[0])

    def alternate_lanes(found):
        scalar, lanes, *sides = found.groups()
        taken = ((x, at) for x, which in (sides[:2], sides[2:]) for at in range(which == "odd", int(lanes), 2))
        return f"({scalar}{lanes})({', '.join(f'(({scalar}*)&{x})[{at}]' for x, at in taken)})"

    source = re.sub(r"\(([a-z]+)(\d+)\)\((\w+)\.(even|odd), (\w+)\.(even|odd)\)", alternate_lanes, source)
    return re.sub(r"(const \w+) \w+ = (\w+\.(lo|hi)[ +>?:]*)+;", through_pointers, source)


class ExactFixture(Fixture):
    """Nothing is written to a buffer but by an upload or a kernel, so the rest counts as uninitialised.

    It needs a context of its own.
    """

    def __init__(self, context, configuration):
        super().__init__(context, configuration)
        extras = {
            # Even small cases get tiles. Halves come as on Mali under Mesa, and floats through images.
            "mobile": {"half_arithmetic": True, "mobile": VALHALL._replace(resident=1), "buffer_images": not self.half},
            "cpu": {"pair_product": "vpmaddwd", "lanes": 8 if self.half else 16},
        }
        self.target = dataclasses.replace(self.target, chains=False, **extras.get(configuration.family, {}))
        self.launched = []
        # Oclgrind mistakes a new buffer's state for that of a released one, so all stay until the context closes.
        self.held = []

    def rewritten(self, source):
        return _without_swizzles(_without_assembly(_with_single_arithmetic(_without_frexp(source))))

    def _load(self, compilation):
        assert not compilation.refused
        executor = _ExactExecutor(compilation, self)
        self.engine.compilations[executor] = compilation
        return executor

    def _run_poisoned(self, executor, feeds, numbers):
        return executor.run(feeds, numbers, Recorder())


class _ExactExecutor(Executor):
    """Each run has new buffers."""

    def __init__(self, compilation, fixture):
        super().__init__(compilation.executable, compilation.linkage)
        self._fixture, self._context = fixture, fixture.context
        self._scheduled = {each.code.source: each for each in compilation.scheduled.values()}

    def run(self, values, numbers, recorder):
        self.bind(numbers)
        self._memory, caches = {}, {}
        for number, each in enumerate(self.executable.buffers):
            if isinstance(each, Scratch):
                self._memory[number] = self._context.buffer(self.value(each.nbytes) or 1)
            elif isinstance(each, Cache):
                shape = [*map(self.value, each.shape)]
                caches[number] = np.zeros([shape.pop(each.axis), *shape], each.stored)
                if each.input:
                    past = np.moveaxis(values[each.input], each.axis, 0)
                    caches[number][: len(past)] = past
                self._memory[number] = self._context.upload(caches[number])
            elif isinstance(each, Weights):
                (array,) = self.linkage.weights(each)
                if each.image:
                    array = np.resize(array.ravel().view(each.image[2]), (*each.image[1::-1], 4))
                self._memory[number] = self._context.upload(array)
        self._fixture.held += self._memory.values()
        for name, operand in self.executable.inputs.items():
            if operand.buffer in self._memory:
                self._write_scratch(operand, values[name], 0)
        outputs = super().run(values, numbers, recorder)
        for number, array in caches.items():
            cache = self.executable.buffers[number]
            self._context.queue.read(self._memory[number], array)
            outputs[cache.output] = np.moveaxis(array, 0, cache.axis).astype(cache.dtype)
        return outputs

    def _launch(self, stretch, first_round, rounds):
        for turn in range(first_round, first_round + rounds):
            for dispatch in stretch.dispatches:
                self._dispatch(dispatch, turn)

    def _dispatch(self, dispatch, turn):
        context, source, starts = self._context, self._fixture.rewritten(dispatch.kernel.source), []
        names = [each.name for each in self._scheduled[dispatch.kernel.source].code.operands]
        for at in dispatch.kernel.images:
            source = _with_buffer_for_image(source, f"{names[at]}_image", IMAGE_ROW, dispatch.operands[at].dtype)
        for name, operand in zip(names, dispatch.operands, strict=True):
            storage = self.executable.buffers[operand.buffer]
            if isinstance(storage, Scratch | Cache):
                starts.append(np.int64(self.offset(operand, turn) // operand.dtype.itemsize))
            elif storage.image:
                source = _with_buffer_for_image(source, name, storage.image[0], storage.image[2])
        fault, sizes = (context.upload(np.int32(each or [0])) for each in ([0], [*map(self.value, dispatch.sizes)]))
        self._fixture.held += [fault, sizes]
        self._fixture.launched.append(self._scheduled[dispatch.kernel.source])
        kernel = self._fixture.engine.resources.build([source])[0].kernel(dispatch.kernel.name)
        kernel.bind(
            *(self._memory[each.buffer] for each in dispatch.operands),
            *starts,
            *(fault, np.int32(dispatch.number)) * dispatch.kernel.checks_indices,
            *(sizes, np.int32(0)) * bool(dispatch.sizes),
            *(self._memory[dispatch.operands[at].buffer] for at in dispatch.kernel.images),
        )
        context.queue.run([Launch(kernel, (self.value(dispatch.groups),), (dispatch.kernel.group_size,))])
        context.queue.read(fault, code := np.empty(1, np.int32))
        if code[0]:
            raise self._out_of_range(dispatch.number)

    def _read_scratch(self, operand, turn):
        array = np.empty(self.shape(operand), operand.dtype)
        self._context.queue.read(self._memory[operand.buffer], array, offset=self.offset(operand, turn))
        return array

    def _write_scratch(self, operand, array, turn):
        self._context.queue.write(self._memory[operand.buffer], array, offset=self.offset(operand, turn))
