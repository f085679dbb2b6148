"""Seeded random ONNX models: odd sizes, ranks 0 to 6, empty tensors, broadcasts, shared tensors, several outputs."""

import math
import random

import numpy as np
from core.onnx_builder import OnnxBuilder

LARGEST = 6000
EXTENTS = (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 12, 16, 17)


def random_model(seed, steps=10):
    """The model and its inputs."""
    grower = _Grower(seed)
    outputs = grower.grow(steps)
    return grower.model(*outputs), grower.feeds


class _Grower(OnnxBuilder):
    """Each `_step` method extends a tensor, or gives None if it does not suit it. Values stay near 1."""

    def __init__(self, seed):
        super().__init__(seed)
        self.chance = random.Random(seed)
        self.shapes, self.read = {}, set()

    def grow(self, steps):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("_step")]
        moves += [self._step_binary, self._step_binary, self._step_reshape, self._step_transpose]
        shape = self.any_shape(self.chance.choice((0, 1, 2, 3, 3, 4, 4, 4, 5, 6)))
        if shape and self.chance.random() < 0.08:
            shape[self.chance.randrange(len(shape))] = 0
        made = [self.known(self.floats(*shape), shape)]
        while len(made) <= steps:
            x = made[-1] if self.chance.random() < 0.75 else self.chance.choice(made)
            shape = self.shapes[x]
            move = self.chance.choice(moves) if math.prod(shape) <= LARGEST else self._step_slice
            if result := move(x, list(shape)):
                made.append(result)
                self.read.add(x)
        return [each for each in made if each not in self.read or self.chance.random() < 0.12]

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
        values = np.asarray(self.normal(*shape) * np.float32(scale))
        return self.feed(values) if self.chance.random() < 0.3 else self.stored(values)

    def partner(self, shape):
        """An operand that broadcasts with the shape, and the shape of the result."""
        fitting = [name for name, each in self.shapes.items() if _broadcasts(shape, each)]
        if self.chance.random() < 0.5:
            name = self.chance.choice(fitting)
            return name, np.broadcast_shapes(shape, self.shapes[name])
        other = [self.chance.choice((n, 1) if n != 1 else (1, 1, 1, 3)) for n in shape]
        other = other[self.chance.randint(0, len(shape)) :]
        return self.operand(other), np.broadcast_shapes(shape, other)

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
        return self.known(self.node("Reshape", x, np.array(new, np.int64), allowzero=1), new)

    def _step_slice(self, x, shape):
        if not shape or 0 in shape:
            return None
        axis, step = self.chance.randrange(len(shape)), self.chance.choice((1, 1, 1, 2, 3, -1, -2))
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
        pads = [[self.chance.randint(0, min(n - 1, 4)) * (axis in axes) for axis, n in enumerate(shape)] for _ in "ab"]
        padded = self.node("Pad", x, pads[0] + pads[1], self.chance.choice((0.0, 0.0, 1.5)), mode=mode)
        return self.known(padded, map(sum, zip(shape, *pads, strict=True)))

    def _step_pad(self, x, shape):
        mode = self.chance.choice(("constant", "constant", "edge", "reflect"))
        return shape and 0 not in shape and self.padded(x, shape, self.chance.choices(range(len(shape)), k=2), mode)

    def _step_expand(self, x, shape):
        new = [self.chance.choice((1, 2, 4)) if extent == 1 else extent for extent in [1] * (len(shape) < 6) + shape]
        return self.known(self.node("Expand", x, new), new)

    def _step_gather(self, x, shape):
        if not shape or 0 in shape:
            return None
        axis = self.chance.randrange(len(shape))
        picked = self.chance.choices((1, 2, 3), k=self.chance.randint(0, min(2, 7 - len(shape))))
        indices = np.asarray(self.random.integers(-shape[axis], shape[axis], picked))
        result = self.node("Gather", x, self.chance.choice((self.feed, self.stored))(indices), axis=axis)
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
        scale, shift = self.normal(shape[-1]), self.normal(shape[-1])
        return self.known(self.node("LayerNormalization", x, scale, shift, epsilon=0.1), shape)

    def _step_matmul(self, x, shape):
        if not shape or 0 in shape:
            return None
        batch = [self.chance.choice((extent, 1)) for extent in shape[:-2]] * self.coin()
        columns = self.chance.choice(EXTENTS)
        right = self.operand([*batch, shape[-1], columns], self.chance.choice((1, shape[-1] ** -0.5)))
        return self.known(self.node("MatMul", x, right), [*shape[:-1], columns])

    def _step_projections(self, x, shape):
        """Siblings, as attention's queries and keys are."""
        if not 0 < len(shape) < 6 or 0 in shape:
            return None
        parts, new = [], [*shape[:-1], 2, 3]
        for _ in range(2):
            y = self.node("MatMul", x, self.normal(shape[-1], 6) / shape[-1] ** 0.5)
            y = self.node("Add", self.normal(6), y) if self.coin() else y
            parts.append(self.known(self.node("Reshape", y, new), new))
        return self.known(self.node("Mul", *parts), new)

    def _step_attention(self, x, shape):
        if len(shape) < 2 or 0 in shape or math.prod(shape[:-1]) > 200:
            return None
        *heads, queries, depth = shape
        keys, width = self.chance.choice((queries, 3, 9)), self.chance.choice((depth, 5))
        shared = [self.chance.choice((extent, extent, 1)) for extent in heads]
        scores, square = self.node("MatMul", x, self.operand([*shared, depth, keys])), [*heads, queries, keys]
        scores = self.node("Div", scores, float(depth))
        for _ in range(self.chance.randint(0, 2)):
            grouping = square if self.coin() else [math.prod(heads), 1, queries, keys]
            scores = scores if grouping is square else self.node("Reshape", scores, grouping)
            mask = self.normal(*(self.chance.choice((extent, 1)) for extent in grouping))
            masking = ("Add", scores, mask) if self.coin() else ("Where", self.feed(mask < 0.5), scores, -3e38)
            scores = self.node(*masking)
            scores = scores if grouping is square else self.node("Reshape", scores, square)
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
        window = [self.chance.randint(1, min(extent, 3)) for extent in extents]
        strides = self.chance.choices((1, 1, 2), k=len(window))
        pads = [self.chance.randrange(size) for size in window * 2]
        axes = zip(extents, window, strides, pads, pads[len(window) :], strict=False)
        places = [(extent + before + after - size) // stride + 1 for extent, size, stride, before, after in axes]
        attrs = {"kernel_shape": window, "strides": strides, "pads": pads}
        if self.chance.random() < 0.3:
            y = self.node(self.chance.choice(("MaxPool", "AveragePool")), x, **attrs)
            return self.known(y, [batch, channels, *places])
        groups = self.chance.choice((1, 1, channels, _factors(channels)[0]))
        filters, taps = groups * self.chance.choice((1, 2, 5)), [channels // groups, *window]
        y = self.node("Conv", x, self.operand([filters, *taps], 0.9 * math.prod(taps) ** -0.5), group=groups, **attrs)
        if self.coin():
            y = self.node("BatchNormalization", y, *self.normal(3, filters), np.abs(self.normal(filters)) + 1)
        return self.known(y, [batch, filters, *places])

    _step_window_again = _step_window

    def coin(self):
        return self.chance.randint(0, 1)


def _broadcasts(a, b):
    fits = all(m == n or 1 in (m, n) for m, n in zip(reversed(a), reversed(b), strict=False))
    return fits and math.prod(np.broadcast_shapes(a, b)) <= max(LARGEST, math.prod(a))


def _factors(number):
    smallest = next((each for each in range(2, number) if number % each == 0), None)
    return [number] if smallest is None else [smallest, *_factors(number // smallest)]
