"""Small files that ask for too much, and how soon each is refused. From tests/: `python -m model_files.absurd`.

Each is loaded and run in a child process that may add only 256 MiB to its address space.
"""

import argparse
import functools
import sys
import time

import numpy as np
from model_files import capped
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx_format.onnx_models import Fixed, floats, one_node, parsed
from tflite_format import test_graphs
from tflite_format.oracle import Case, data, state, weights
from tflite_format.test_damaged_files import nested_composites
from tflite_format.writer import ModelWriter, options

from clinfer import ModelError, Session

MEMORY, SECONDS = 256 << 20, 60
X = {"x": np.ones(1, np.float32)}
BFLOAT16 = helper.tensor_dtype_to_np_dtype(TensorProto.BFLOAT16)


def node(operator, *inputs, **attrs):
    """Its inputs are all stored, so it is folded."""
    model, feeds = one_node(operator, [each if each is None else Fixed(each) for each in inputs], **attrs)
    return model.SerializeToString(), feeds


def text(body, stored="", functions=""):
    source = f"g (float[1] x) => (float[1] y) {f'<{stored}>' if stored else ''} {{ {body} }} {functions}"
    return parsed(source).SerializeToString(), X


def calls(depth, each_calls, innermost="b = Neg(a)"):
    def function(level):
        body = " ".join(f"t{at} = local.F{level + 1}(a)" for at in range(each_calls)) + " b = Identity(t0)"
        header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
        return f"{header} F{level}(a) => (b) {{ {body if level < depth else innermost} }}"

    return text("y = local.F0(x)", functions="\n".join(map(function, range(depth + 1))))


def field(number, content):
    """Protobuf's bytes, for what its library is too slow or too careful to write."""
    return bytes([number << 3 | 2, *(len(content) >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), 0]) + content


def with_nodes(nodes):
    """The later of two graphs in a file counts."""
    model = parsed("g (float[1] x) => (float[1] y) {}")
    return model.SerializeToString() + field(7, model.graph.SerializeToString() + nodes), X


NEG = helper.make_node("Neg", ["x"], ["y"]).SerializeToString()


def nested_graphs(depth):
    body, nodes = AttributeProto(name="body", type=AttributeProto.GRAPH).SerializeToString(), b""
    for _ in range(depth):
        nodes = field(1, NEG + field(5, body + field(6, nodes)))
    return with_nodes(nodes)


def medium_folds():
    """Each is 64 MiB, and all are needed at once."""
    made = " ".join(f"c{at} = ConstantOfShape<value = float[1] {{{at}}}>(n)" for at in range(1000))
    return text(f"{made} y = Sum(x, {', '.join(f'c{at}' for at in range(1000))})", "int64[1] n = {16777216}")


def doubling():
    return text(
        " ".join(f"c{at + 1} = Concat<axis = 0>(c{at}, c{at})" for at in range(33)) + " y = Add(x, c33)",
        "float[1] c0 = {1}",
    )


def doubling_text():
    steps = " ".join(f"s{at + 1} = StringConcat(s{at}, s{at})" for at in range(40))
    return text(f"{steps} y = Identity(s40)", 'string[1] s0 = {"a"}')


def sparse_giant():
    parts = numpy_helper.from_array(np.float32([7]), "t"), numpy_helper.from_array(np.array([1]))
    return node("Constant", sparse_value=helper.make_sparse_tensor(*parts, [2**16, 2**17]))


def loop(count, condition, step, going="Identity(c)"):
    body = f"b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {{ d = {going} {step} }}"
    return text(f"y = Loop({count}, {condition}, one) <body = {body}>", _LOOP_CONSTANTS)


_LOOP_CONSTANTS = "bool yes = {1}, float[1] one = {1}, int64 ages = {9223372036854775807}, int64 many = {99000}"
_INNER_LOOP = 'w = Loop(many, "", v) <body = n (int64 j, bool p, float[1] q) => (bool p, float[1] r) { r = Neg(q) }>'


def recurrence(steps):
    stored = f"float[1, 1, 1] w = {{1}}, int64[3] shape = {{{steps}, 1, 1}}"
    return text("s = Expand(x, shape) y = RNN<hidden_size = 1>(s, w, w)", stored)


def many_operations():
    """Each of 1,100 layers cuts its input into a thousand pieces."""
    cuts = " ".join(f"p{at} = SplitToSequence(e) c{at} = SequenceAt(p{at}, first)" for at in range(1100))
    total = f"y = Sum({', '.join(f'c{at}' for at in range(1100))})"
    return text(f"e = Expand(x, n) {cuts} {total}", "int64[1] n = {1000}, int64 first = {0}")


def layer(operator, *operands, settings=None, **fields):
    return Case(operator, list(operands), settings, **{"out": np.float32, **fields}).build()


def tflite_calls(depth, each_calls, deepest_first=False):
    """Subgraph n calls n + 1. With `deepest_first` the main one calls them all, so none is first met at depth."""
    model = ModelWriter()
    for level in range(depth + 1):
        graph = model.subgraph() if level else model.main
        x, yes = graph.input("x", (1,)), graph.constant(True)
        callees = range(depth, 0, -1) if deepest_first and not level else [level + 1] * each_calls * (level < depth)
        for callee in callees:
            x = graph.apply("IF", [yes, x], options("If", thenSubgraphIndex=callee, elseSubgraphIndex=depth))
        graph.output(x)
    return model.bytes(), X


def shared_vector():
    """A thousand operators whose inputs are all one vector of a million."""
    model = ModelWriter()
    graph, packed = model.main, {}
    x = graph.input("x", (1,))
    for _ in range(1000):
        graph.output(graph.apply("ADD_N", [x]))

    def pack(operator, builder):
        if not packed:
            packed["inputs"] = builder.CreateNumpyVector(np.zeros(10**6, np.int32))
        outputs = builder.CreateNumpyVector(np.int32(operator.outputs))
        builder.StartObject(3)
        builder.PrependUOffsetTRelativeSlot(1, packed["inputs"], 0)
        builder.PrependUOffsetTRelativeSlot(2, outputs, 0)
        return builder.EndObject()

    for operator in graph.table.operators:
        operator.Pack = functools.partial(pack, operator)
    return model.bytes(), X


def tflite_medium_folds():
    model = ModelWriter()
    graph = model.main
    filled = [graph.apply("FILL", [graph.constant([2**24]), graph.constant(float(at))]) for at in range(1000)]
    graph.output(graph.apply("ADD_N", [graph.input("x", (1,)), *filled]))
    return model.bytes(), X


def tflite_loop(increment, start):
    return test_graphs.looping(increment, grows=False), {"count": np.array(start, np.int32), "rows": test_graphs.X}


ONE, PIXEL, HUGE = np.ones(1, np.float32), floats(1, 1, 2, 2), np.array([2**33])
FOLDED, ELEMENTS = "computed from constants", "17,179,869,184 elements"
CASES = {
    "rank 33": (lambda: node("Reshape", ONE, [1] * 33), "rank: 33"),
    "a rank that grows": (lambda: node("Gather", *[np.zeros([1] * 20, int)] * 2), "rank: 39"),
    "a declared input of 2^40": (
        lambda: (parsed("g (float[1048576, 1048576] x) => (float y) { y = Neg(x) }").SerializeToString(), {}),
        ELEMENTS,
    ),
    "200,001 nodes": (lambda: with_nodes(field(1, NEG) * 200_001), "nodes: 200,001"),
    "a function that calls itself": (lambda: calls(2, 1, "b = local.F1(a)"), "calls itself"),
    "functions 40 deep": (lambda: calls(40, 1), "nesting"),
    "functions that expand to 2^30 nodes": (lambda: calls(30, 2), "functions expanded"),
    "a large function called often": (
        lambda: calls(1, 5000, f'b = Neg<note = "{"a" * 10**6}">(a)'),
        "expanded functions",
    ),
    "subgraphs 2,000 deep": (lambda: nested_graphs(2000), "nesting"),
    "ConstantOfShape 2^80": (lambda: node("ConstantOfShape", [2**40, 2**40]), ELEMENTS),
    "ConstantOfShape 2^33": (lambda: node("ConstantOfShape", HUGE), FOLDED),
    "Expand 2^33": (lambda: node("Expand", ONE, HUGE), FOLDED),
    "Tile 2^33": (lambda: node("Tile", ONE, HUGE), FOLDED),
    "Range 2^33": (lambda: node("Range", 0, 2**33, 1), FOLDED),
    "Range 10^38": (lambda: node("Range", *np.float32([0, 1e38, 1])), ELEMENTS),
    "Pad 2^33": (lambda: node("Pad", ONE, [0, 2**33]), FOLDED),
    "OneHot 2^33": (lambda: node("OneHot", [0] * 8, 2**30, np.float32([0, 1])), FOLDED),
    "Tile of bfloat16": (lambda: node("Tile", ONE.astype(BFLOAT16), HUGE), FOLDED),
    "Expand of strings": (lambda: node("Expand", np.array(["a"], object), HUGE), FOLDED),
    "a string doubled 40 times": (doubling_text, "characters"),
    "RandomNormal 2^33": (lambda: node("RandomNormal", shape=[2**33]), "elements that it makes"),
    "HannWindow 2^33": (lambda: node("HannWindow", 2**33), FOLDED),
    "a sparse tensor of 2^33": (sparse_giant, FOLDED),
    "1,000 folds of 2^24": (medium_folds, FOLDED),
    "a constant doubled 33 times": (doubling, FOLDED),
    "a product of large constants": (
        lambda: text("c = ConstantOfShape(n) p = MatMul(c, c) y = Add(x, p)", "int64[2] n = {16384, 16384}"),
        FOLDED,
    ),
    "Resize to 2^30": (lambda: node("Resize", ONE, None, None, [2**30]), "new extent"),
    "a window of 2^30": (lambda: node("MaxPool", PIXEL, kernel_shape=[2**15] * 2, pads=[2**14] * 4), "taps"),
    "padding of 2^32": (lambda: node("Conv", PIXEL, PIXEL, pads=[2**15] * 4, strides=[2**15] * 2), "padding"),
    "a million recurrent steps": (lambda: recurrence(10**6), "steps"),
    "Loop of 2^63 rounds": (lambda: loop("ages", '""', "w = Neg(v)"), "rounds"),
    "Loop whose condition is passed on": (lambda: loop('""', "yes", "w = Neg(v)"), "never end"),
    "Loop that changes nothing": (lambda: loop('""', "yes", "w = Abs(v)", "Equal(v, v)"), "never end"),
    "Loops of 99,000 rounds, nested": (lambda: loop("many", '""', _INNER_LOOP), "rounds"),
    "TFLite: a subgraph that calls itself": (lambda: (nested_composites(2, 1, 1), {}), "calls itself"),
    "TFLite: subgraphs 500 deep": (lambda: tflite_calls(500, 1, deepest_first=True), "nesting"),
    "TFLite: 2^30 calls": (lambda: tflite_calls(30, 2), "subgraphs expanded"),
    "TFLite: one vector shared 1,000 times": (shared_vector, "operands"),
    "TFLite: FILL 2^33": (lambda: layer("FILL", [2**16, 2**17], weights()), FOLDED),
    "TFLite: BROADCAST_TO 2^33": (lambda: layer("BROADCAST_TO", weights(1), [2**16, 2**17]), FOLDED),
    "TFLite: TILE 2^33": (lambda: layer("TILE", weights(8), [2**30]), FOLDED),
    "TFLite: RANGE 2^31": (lambda: layer("RANGE", 0.0, 2.0**31, 1.0), "its elements"),
    "TFLite: PAD 2^33": (lambda: layer("PAD", weights(1, 1), [[0, 2**16], [0, 2**17]]), FOLDED),
    "TFLite: a state of 2^33": (lambda: layer("ADD", data(1), state(2**16, 2**17)), FOLDED),
    "TFLite: 1,000 folds of 2^24": (tflite_medium_folds, FOLDED),
    "TFLite: WHILE that changes nothing": (lambda: tflite_loop(0, 0), "never end"),
    "an activation beyond the host's memory": (
        lambda: text("e = Expand(x, n) y = Neg(e)", "int64[1] n = {1073741824}"),
        "no memory",
    ),
}
COUNTED = {
    "Loop that never ends": (lambda: loop('""', "yes", "w = Neg(v)", "Equal(v, v)"), "rounds"),
    "TFLite: WHILE that never ends": (lambda: tflite_loop(-1, 0), "rounds"),
    "a million operations": (many_operations, "operations in a graph"),
}
"""These show only by counting up to the limit, which takes seconds."""


def refusal(name):
    build, complaint = (CASES | COUNTED)[name]
    model, feeds = build()
    start = time.process_time()
    try:
        with Session(model, backends=["reference"]) as session:
            session.run(feeds)
    except ModelError as error:
        return (time.process_time() - start, str(error)) if complaint in str(error) else f"refused otherwise: {error}"
    return "not refused"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counted", action="store_true", help="the cases that take seconds, with 1 GiB")
    cases, memory = (COUNTED, 4 * MEMORY) if parser.parse_args().counted else (CASES, MEMORY)
    found = capped.outcomes(refusal, list(cases), memory, SECONDS)
    for name, outcome in found.items():
        print(
            f"  FAULT  {name}: {outcome}" if isinstance(outcome, str) else f"{outcome[0]:6.2f} s {name}: {outcome[1]}"
        )
    sys.exit(any(isinstance(outcome, str) for outcome in found.values()))


if __name__ == "__main__":
    main()
