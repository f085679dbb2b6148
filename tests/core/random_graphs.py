"""Seeded random ONNX models: odd sizes, ranks 0 to 6, empty tensors, broadcasts, shared tensors, several outputs.

Some have free extents. A model's shapes are then formulas, and it reads them with `Shape` where it needs them.
"""

import functools
import math
import random

import numpy as np
from core.onnx_builder import OnnxBuilder

from clinfer.graph.dims import Dim, exact_quotient, is_symbolic, symbol, symbols_in, terms_of, typical, value_of

LARGEST = 6000
EXTENTS = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17)
FREE = tuple(symbol(number, 7) for number in range(3))


def random_model(seed, steps=10):
    """The model and its inputs."""
    grower = _Grower(seed)
    outputs = grower.grow(steps)
    return grower.model(*outputs), grower.feeds


def random_free_model(seed, steps=8):
    """The model, and a function from three free extents to its inputs."""
    grower = _Grower(seed, free=True)
    outputs = grower.grow(steps)
    return grower.model(*outputs), grower.feeds_at


class _Grower(OnnxBuilder):
    """Each `_step` method extends a tensor, or gives None if it does not suit it. Values stay near 1."""

    def __init__(self, seed, free=False):
        super().__init__(seed)
        self.chance = random.Random(seed)
        self.shapes, self.read, self.free, self.draws = {}, set(), free, {}

    def grow(self, steps):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("_step")]
        moves += [self._step_binary, self._step_binary, self._step_reshape, self._step_transpose]
        moves += [self._free_positions, self._free_ratio, self._free_order] * self.free
        shape = self.any_shape(self.chance.choice((0, 1, 2, 3, 3, 4, 4, 4, 5, 6)))
        if self.free:
            shape = self.any_shape(self.chance.choice((1, 2, 3, 3, 4, 4)))
            for axis in self.chance.choices(range(len(shape)), k=3):
                shape[axis] = self.chance.choice(FREE)
        elif shape and self.chance.random() < 0.08:
            shape[self.chance.randrange(len(shape))] = 0
        made = [self.known(self.floats(*shape), shape)]
        while len(made) <= steps:
            x = made[-1] if self.chance.random() < 0.75 else self.chance.choice(made)
            shape = self.shapes[x]
            move = self.chance.choice(moves) if _size(shape) <= LARGEST else self._step_slice
            if result := move(x, list(shape)):
                made.append(result)
                self.read.add(x)
        return [each for each in made if each not in self.read or self.chance.random() < 0.12]

    def drawn(self, shape, draw):
        """An input. `draw` takes a generator, a shape and the free extents."""
        if not self.free:
            return self.feed(draw(self.random, shape, {}))
        declared = [n.text if n in FREE else None if is_symbolic(n) else n for n in shape]
        name = self.feed(draw(self.random, (), {each.text: 7 for each in FREE}), declared)
        self.draws[name] = tuple(shape), draw
        return name

    def feeds_at(self, extents, most):
        """None if some tensor would have more than `most` elements."""
        dims, random = {each.text: n for each, n in zip(FREE, extents, strict=True)}, np.random.default_rng(extents)
        shapes = [*self.shapes.values(), *(shape for shape, _ in self.draws.values())]
        if any(math.prod(value_of(shape, dims)) > most for shape in shapes):
            return None
        return {
            name: np.asarray(draw(random, np.maximum(value_of(shape, dims), 0).astype(int), dims))
            for name, (shape, draw) in self.draws.items()
        }

    def floats(self, *shape, scale=1.0):
        return self.drawn(shape, lambda random, shape, _: np.float32(random.standard_normal(shape) * scale))

    def weights(self, *shape, scale=1.0):
        if is_symbolic(shape):
            return self.floats(*shape, scale=scale)
        return self.stored(np.asarray(self.normal(*shape) * np.float32(scale)))

    def extents(self, sizes):
        """A tensor of them."""
        if not is_symbolic(sizes):
            return np.array(sizes, np.int64)
        return self.node("Concat", *map(self.extent, sizes), axis=0)

    def extent(self, size):
        if not isinstance(size, Dim):
            return self.stored(np.array([size], np.int64))
        if places := [(name, shape.index(size)) for name, shape in self.shapes.items() if size in shape]:
            name, axis = self.chance.choice(places)
            return self.node("Shape", name, start=axis, end=axis + 1)

        def factor(atom):
            return self.node("Div", *map(self.extent, atom.quotient)) if atom.quotient else self.extent(_free(atom))

        terms = ([self.extent(count), *map(factor, atoms)] for atoms, count in size.terms.items())
        products = (functools.reduce(functools.partial(self.node, "Mul"), each) for each in terms)
        return functools.reduce(functools.partial(self.node, "Add"), products)

    def known(self, name, shape):
        self.shapes[name] = tuple(shape)
        return name

    def any_shape(self, rank):
        while math.prod(shape := self.chance.choices(EXTENTS, k=rank)) > LARGEST // 3:
            pass
        return shape

    def operand(self, shape, scale=1.0):
        """An earlier tensor of that shape, a new input or a constant."""
        earlier = [name for name, each in self.shapes.items() if each == tuple(shape)]
        if earlier and scale == 1 and self.chance.random() < 0.7:
            return self.chance.choice(earlier)
        return (self.floats if self.chance.random() < 0.3 else self.weights)(*shape, scale=scale)

    def partner(self, shape):
        """An operand that broadcasts with the shape, and the shape of the result."""
        fitting = [name for name, each in self.shapes.items() if _broadcasts(shape, each)]
        if self.chance.random() < 0.5:
            name = self.chance.choice(fitting)
            return name, _broadcast(shape, self.shapes[name])
        other = [self.chance.choice((n, 1) if n != 1 else (1, 1, 1, 3)) for n in shape]
        other = other[self.chance.randint(0, len(shape)) :]
        return self.operand(other), _broadcast(shape, other)

    def _step_unary(self, x, shape):
        operator = self.chance.choice(("Relu", "Tanh", "Sigmoid", "Neg", "Abs", "LeakyRelu", "Erf", "Identity"))
        return self.known(self.node(operator, x), shape)

    def _step_binary(self, x, shape):
        other, result = self.partner(shape)
        operator = self.chance.choice(("Add", "Add", "Sub", "Mul", "Max"))
        return self.known(self.node(operator, *self.chance.sample((x, other), 2)), result)

    def _step_where(self, x, shape):
        other, result = self.partner(shape)
        condition = self.node("Less", self.floats(*shape[self.chance.randint(0, len(shape)) :]), 0.3)
        return self.known(self.node("Where", condition, x, other), result)

    def _step_transpose(self, x, shape):
        order = self.chance.sample(range(len(shape)), len(shape))
        return len(shape) > 1 and self.known(self.node("Transpose", x, perm=order), [shape[axis] for axis in order])

    def _step_reshape(self, x, shape):
        factors = [factor for extent in shape for factor in _factors(extent)]
        if self.chance.random() < 0.25:
            self.chance.shuffle(factors)
        new = []
        for factor in factors:
            if new and (len(new) == 6 or self.chance.random() < 0.5):
                new[-1] *= factor
            else:
                new.append(factor)
        while len(new) < 6 and self.chance.random() < 0.25:
            new.insert(self.chance.randint(0, len(new)), 1)
        wanted = list(new)
        if self.free and new and self.coin():
            wanted[self.chance.randrange(len(new))] = -1
        return self.known(self.node("Reshape", x, self.extents(wanted), allowzero=int(-1 not in wanted)), new)

    def _step_slice(self, x, shape):
        if not shape or 0 in shape:
            return None
        axis, step = self.chance.randrange(len(shape)), self.chance.choice((1, 1, 1, 2, 3, -1, -2))
        if is_symbolic(n := shape[axis]):
            forwards = [(0, 2**62, n), (n // 2, n, n - n // 2), (0, (n + 1) // 2, (n + 1) // 2), (-1, 2**62, 1)]
            start, stop, span = self.chance.choice([*forwards, (1, n, n - 1)]) if step > 0 else (-1, -(2**62), n)
            shape[axis] = -(-span // abs(step))
            return self.known(self.node("Slice", x, self.extents([start]), self.extents([stop]), [axis], [step]), shape)
        start = self.chance.randrange(shape[axis])
        stop = self.chance.randint(start + (self.chance.random() > 0.05), shape[axis]) if step > 0 else -100
        shape[axis] = len(range(shape[axis])[start:stop:step])
        return self.known(self.node("Slice", x, [start], [stop], [axis], [step]), shape)

    def _step_concat(self, x, shape):
        if not shape:
            return None
        axis, parts, total = self.chance.randrange(len(shape)), [x], 0
        for extent in self.chance.choices((shape[axis], shape[axis], 0, 1, 4), k=self.chance.randint(1, 2)):
            parts.append(self.operand([*shape[:axis], extent, *shape[axis + 1 :]]))
            total += extent
        shape[axis] += total
        return self.known(self.node("Concat", *self.chance.sample(parts, len(parts)), axis=axis), shape)

    def padded(self, x, shape, axes, mode):
        pads = [
            [self.chance.randint(0, min(typical(n) - 1, 4)) * (axis in axes) for axis, n in enumerate(shape)]
            for _ in "ab"
        ]
        padded = self.node("Pad", x, pads[0] + pads[1], self.chance.choice((0.0, 0.0, 1.5)), mode=mode)
        return self.known(padded, map(sum, zip(shape, *pads, strict=True)))

    def _step_pad(self, x, shape):
        mode = self.chance.choice(("constant", "constant", "edge", "reflect"))
        return shape and 0 not in shape and self.padded(x, shape, self.chance.choices(range(len(shape)), k=2), mode)

    def _step_expand(self, x, shape):
        new = [self.some_extent(1, 2, 4) if extent == 1 else extent for extent in [1] * (len(shape) < 6) + shape]
        return self.known(self.node("Expand", x, self.extents(new)), new)

    def _step_gather(self, x, shape):
        if not shape or 0 in shape:
            return None
        axis = self.chance.randrange(len(shape))
        picked = [self.some_extent(1, 2, 3) for _ in range(self.chance.randint(0, min(2, 7 - len(shape))))]

        def draw(random, picked, dims):
            extent = max(value_of(shape[axis], dims), 1) if dims or not self.free else 1
            return np.asarray(random.integers(-extent, extent, picked))

        fed = is_symbolic(picked) or self.coin()
        result = self.node("Gather", x, self.drawn(picked, draw) if fed else draw(self.random, picked, {}), axis=axis)
        return self.known(result, shape[:axis] + picked + shape[axis + 1 :])

    def _step_reduce(self, x, shape):
        if not shape:
            return None
        axes, keep = sorted(set(self.chance.choices(range(len(shape)), k=self.chance.randint(1, 3)))), self.coin()
        operator = "ReduceSum" if 0 in shape else self.chance.choice(("ReduceMean", "ReduceMax", "ReduceMin"))
        kept = [1 if axis in axes else extent for axis, extent in enumerate(shape) if keep or axis not in axes]
        return self.known(self.node(operator, x, axes, keepdims=keep), kept)

    def _step_along_axis(self, x, shape):
        if not shape or 0 in shape:
            return None
        axis, operator = self.chance.randrange(len(shape)), self.chance.choice(("Softmax", "LogSoftmax", "CumSum"))
        return self.known(
            self.node(operator, x, axis) if operator == "CumSum" else self.node(operator, x, axis=axis), shape
        )

    def _step_layer_norm(self, x, shape):
        if not shape or 0 in shape:
            return None
        scale, shift = self.weights(shape[-1]), self.weights(shape[-1])
        return self.known(self.node("LayerNormalization", x, scale, shift, epsilon=0.1), shape)

    def _step_matmul(self, x, shape):
        if not shape or 0 in shape:
            return None
        batch = [self.chance.choice((extent, 1)) for extent in shape[:-2]] * self.coin()
        columns = self.some_extent(*EXTENTS)
        right = self.operand([*batch, shape[-1], columns], self.chance.choice((1, typical(shape[-1]) ** -0.5)))
        return self.known(self.node("MatMul", x, right), [*shape[:-1], columns])

    def _step_projections(self, x, shape):
        """Siblings, as attention's queries and keys are."""
        if not 0 < len(shape) < 6 or 0 in shape:
            return None
        parts, new = [], [*shape[:-1], 2, 3]
        for _ in range(2):
            y = self.node("MatMul", x, self.weights(shape[-1], 6, scale=typical(shape[-1]) ** -0.5))
            y = self.node("Add", self.normal(6), y) if self.coin() else y
            parts.append(self.known(self.node("Reshape", y, self.extents(new)), new))
        return self.known(self.node("Mul", *parts), new)

    def _step_attention(self, x, shape):
        if len(shape) < 2 or 0 in shape or _size(shape[:-1]) > 200:
            return None
        *heads, queries, depth = shape
        keys, width = self.some_extent(queries, 3, 9), self.chance.choice((depth, 5))
        shared = [self.chance.choice((extent, extent, 1)) for extent in heads]
        scores, square = self.node("MatMul", x, self.operand([*shared, depth, keys])), [*heads, queries, keys]
        scores = self.node("Div", scores, float(typical(depth)))
        for _ in range(self.chance.randint(0, 2)):
            grouping = square if self.coin() else [math.prod(heads), 1, queries, keys]
            scores = scores if grouping is square else self.node("Reshape", scores, self.extents(grouping))
            mask = [self.chance.choice((extent, 1)) for extent in grouping]
            if self.coin():
                masking = "Add", scores, self.weights(*mask)
            else:
                masking = "Where", self.drawn(mask, lambda random, shape, _: random.random(shape) < 0.7), scores, -3e38
            scores = self.node(*masking)
            scores = scores if grouping is square else self.node("Reshape", scores, self.extents(square))
        weights = self.node("Softmax", scores)
        if self.chance.random() < 0.2:
            self.known(weights, square)
        return self.known(self.node("MatMul", weights, self.operand([*shared, keys, width])), [*heads, queries, width])

    def _step_window(self, x, shape):
        if not 3 <= len(shape) <= 5 or 0 in shape:
            return None
        if self.chance.random() < 0.3:
            x = self.padded(x, shape, range(2, len(shape)), "constant")
        batch, channels, *extents = self.shapes[x]
        window = [self.chance.randint(1, min(typical(extent), 3)) for extent in extents]
        strides = self.chance.choices((1, 1, 2), k=len(window))
        pads = [self.chance.randrange(size) for size in window * 2]
        axes = zip(extents, window, strides, pads, pads[len(window) :], strict=False)
        places = [(extent + before + after - size) // stride + 1 for extent, size, stride, before, after in axes]
        attrs = {"kernel_shape": window, "strides": strides, "pads": pads}
        if self.chance.random() < 0.3 or is_symbolic(channels):
            y = self.node(self.chance.choice(("MaxPool", "AveragePool")), x, **attrs)
            return self.known(y, [batch, channels, *places])
        groups = self.chance.choice((1, 1, channels, _factors(channels)[0]))
        filters, taps = groups * self.chance.choice((1, 2, 5)), [channels // groups, *window]
        y = self.node("Conv", x, self.operand([filters, *taps], 0.9 * math.prod(taps) ** -0.5), group=groups, **attrs)
        if self.coin():
            y = self.node("BatchNormalization", y, *self.normal(3, filters), np.abs(self.normal(filters)) + 1)
        return self.known(y, [batch, filters, *places])

    _step_window_again = _step_window

    def _free_positions(self, x, shape):
        if not shape:
            return None
        count = self.node("Cast", self.node("Squeeze", self.extent(shape[-1])), to=7)
        steps = self.node("Cast", self.node("Range", np.int64(0), count, np.int64(1)), to=1)
        return self.known(self.node("Add", x, self.node("Mul", steps, 0.03125)), shape)

    def _free_ratio(self, x, shape):
        size = shape and self.node("Cast", self.extent(self.chance.choice(shape)), to=1)
        return shape and self.known(self.node("Div", x, self.node("Sqrt", size)), shape)

    def _free_order(self, x, shape):
        if not shape or 0 in shape:
            return None
        axis = self.chance.randrange(len(shape))
        shape[axis] = self.chance.choice((1, shape[axis], (shape[axis] + 1) // 2))
        return self.known(self.node("TopK", x, self.extent(shape[axis]), axis=axis, outputs=2)[0], shape)

    def some_extent(self, *fixed):
        """Perhaps a free one that the first input has."""
        if self.free and self.chance.random() < 0.3:
            return self.chance.choice([n for n in self.shapes["x0"] if n in FREE])
        return self.chance.choice(fixed)

    def coin(self):
        return self.chance.randint(0, 1)


def _free(atom):
    return next(each for each in FREE if symbols_in(each) == [atom])


def _size(shape):
    return math.prod(map(typical, shape))


def _broadcast(a, b):
    rank = max(len(a), len(b))
    return [n if m == 1 else m for m, n in zip(*([1] * (rank - len(each)) + [*each] for each in (a, b)), strict=True)]


def _broadcasts(a, b):
    fits = all(m == n or 1 in (m, n) for m, n in zip(reversed(a), reversed(b), strict=False))
    return fits and _size(_broadcast(a, b)) <= max(LARGEST, _size(a))


def _factors(number):
    if isinstance(number, Dim):
        common = math.gcd(*terms_of(number).values())
        free = next((each for each in FREE if number != each and exact_quotient(number, each)), None)
        factor = common if common > 1 else free
        return [number] if factor is None else [*_factors(factor), *_factors(exact_quotient(number, factor))]
    smallest = next((each for each in range(2, number) if number % each == 0), None)
    return [number] if smallest is None else [smallest, *_factors(number // smallest)]
