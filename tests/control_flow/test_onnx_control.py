"""Loop, Scan and If as commands, and what is left for the host to drive."""

import numpy as np
import pytest
from control_flow.sessions import EACH_EXECUTOR, agree, assert_compiled, opened
from onnx import numpy_helper
from onnx_format.onnx_models import floats, parsed

from clinfer import InputError, ModelError
from clinfer.session import internals

pytestmark = EACH_EXECUTOR
STORED = "<bool yes = {1}, int64 zero = {0}, int64 one = {1}, int64 three = {3}, int64[1] first = {0}, float bar = {9}>"


def graph(signature, nodes):
    return parsed(f"g {signature} {STORED} {{ {nodes} }}")


def counts(*values):
    return [{"x": floats(3, 5), "n": np.array(each)} for each in values]


def test_states_swap_pass_through_or_go_unused(executor, context_on):
    model = graph(
        "(float[3, 5] x, int64 n) => (float[3, 5] a, float[3, 5] b, float[3, 5] k, float[K, 3, 5] t, int64[K] at)",
        """minus = Neg(x)
        a, b, idle, k, t, unread, at = Loop(n, yes, x, minus, x, x) <body = f (int64 i, bool c, float[3, 5] p,
                float[3, 5] q, float[3, 5] r, float[3, 5] s) => (bool d, float[3, 5] p2, float[3, 5] q2, float[3, 5] r2,
                float[3, 5] s2, float[3, 5] row, float[3, 5] other, int64 j) {
            d = Identity(c)  p2 = Identity(q)  sum = Add(p, r)  q2 = Tanh(sum)  r2 = Sin(r)  s2 = Identity(s)
            row = Mul(p, s)  other = Abs(q)  j = Identity(i)
        }>""",
    )
    with opened(model, executor, context_on) as session:
        agree(session, model, counts(4, 1, 2, 7, 33, 200))
        assert_compiled(session, 1, loops=1)
        agree(session, model, counts(0, -2))


def test_a_condition_ends_a_loop_and_sets_the_length_of_its_scan_outputs(executor, context_on):
    model = graph(
        "(float[3, 5] x, int64 n) => (float[3, 5] y, float[K, 5] z)",
        """step = Abs(x)
        y, trail = Loop(n, yes, x) <body = f (int64 i, bool c, float[3, 5] v) => (bool d, float[3, 5] w, float[5] row) {
            w = Add(v, step)  peak = ReduceMax<keepdims = 0>(w)  d = Less(peak, bar)
            row = ReduceSum<keepdims = 0>(w, first)
        }>
        z = Neg(trail)""",
    )
    runs = [{"x": floats(3, 5) / scale, "n": np.array(n)} for n in (50, 1, 2, 5) for scale in (1, 2, 3, 0.1)]
    with opened(model, executor, context_on) as session:
        agree(session, model, runs)
        assert_compiled(session, 2, loops=1)


@pytest.mark.slow
def test_a_computed_count_is_a_dimension_and_an_index_is_checked(executor, context_on):
    model = graph(
        "(float[3, 5] x, int64 n) => (float[5] y)",
        """count = Sub(n, one)  start = Gather(x, zero)
        y = Loop(count, "", start) <body = f (int64 i, bool c, float[5] v) => (bool d, float[5] w) {
            d = Identity(c)  row = Gather(x, i)  w = Mul(v, row)
        }>""",
    )
    with opened(model, executor, context_on) as session:
        agree(session, model, counts(3, 2, 4))
        assert_compiled(session, 2, loops=1)
        with pytest.raises(InputError, match="out of range"):
            session.run(*counts(5))
        agree(session, model, counts(4))


def test_loops_and_branches_nest(executor, context_on):
    """The inner count is the outer counter, and the second loop starts only in some rounds."""
    model = graph(
        "(float[3, 5] x, int64 n) => (float[3, 5] y, float[K, 3, 3, 5] z)",
        """y, z = Loop(n, yes, x) <body = f (int64 i, bool c, float[3, 5] v) => (bool d, float[3, 5] w,
                float[3, 3, 5] rows) {
            d = Identity(yes)
            u = Loop(i, yes, v) <body = g (int64 j, bool e, float[3, 5] p) => (bool e2, float[3, 5] q) {
                e2 = Identity(e)  s = Add(p, v)  q = Sin(s)
            }>
            last, rows = Loop(three, "", u) <body = h (int64 k, bool o, float[3, 5] r) => (bool o2, float[3, 5] r2,
                    float[3, 5] seen) {
                o2 = Identity(o)  r2 = Cos(r)  seen = Mul(r, v)
            }>
            rest = Mod(i, three)  often = Cast<to = 9>(rest)
            w = If(often) <then_branch = a () => (float[3, 5] t) { t = Identity(v) }, else_branch = b () => (
                    float[3, 5] t) {
                t = Loop(three, "", last) <body = m (int64 l, bool g, float[3, 5] a) => (bool g2, float[3, 5] a2) {
                    g2 = Identity(g)  a2 = Sub(x, a)
                }>
            }>
        }>""",
    )
    with opened(model, executor, context_on) as session:
        agree(session, model, counts(5, 1, 2, 8))
        assert_compiled(session, 1, loops=4, branches=1)


@pytest.mark.parametrize("directions", ["1, 0", pytest.param("0, 1", marks=pytest.mark.slow)])
def test_a_scan_of_any_length_along_any_axis(directions, executor, context_on):
    model = graph(
        "(float[3, length] x, float[length, 3] u, float[3] s) => (float[3] total, float[3, L] p, float[L, 3] q)",
        f"""total, p, q = Scan(s, x, u) <num_scan_inputs = 2, scan_input_axes = [-1, 0],
            scan_input_directions = [{directions}], scan_output_axes = [1, 0], scan_output_directions = [1, 0],
            body = f (float[3] v, float[3] a, float[3] b) => (float[3] w, float[3] m, float[3] n) {{
                t = Mul(v, a)  r = Add(t, b)  w = Tanh(r)  m = Neg(w)  n = Identity(a)
            }}>""",
    )
    with opened(model, executor, context_on) as session:
        agree(session, model, [{"x": floats(3, n), "u": floats(n, 3), "s": floats(3)} for n in (7, 2, 3, 16, 47)])
        assert_compiled(session, 1, loops=1)


def test_a_list_that_is_appended_to_and_stacked_stays_on_the_device(executor, context_on):
    model = graph(
        "(float[3, 5] x, int64 n) => (float[3, K, 5] y, float[3, 5] z, float[K, 3, 5] u)",
        """none = SequenceEmpty()
        rows, z, more = Loop(n, yes, none, x, none) <body = f (int64 i, bool c, seq(float[3, 5]) s, float[3, 5] v,
                seq(float[3, 5]) p) => (bool d, seq(float[3, 5]) t, float[3, 5] w, seq(float[3, 5]) q) {
            d = Identity(c)  w = Cos(v)  t = SequenceInsert(s, w)  q = SequenceInsert(p, v)
        }>
        y = ConcatFromSequence<axis = -2, new_axis = 1>(rows)
        u = ConcatFromSequence<axis = 0, new_axis = 1>(more)""",
    )
    with opened(model, executor, context_on) as session:
        agree(session, model, counts(4, 1, 9))
        assert_compiled(session, 1, loops=1)


def test_an_untaken_branch_does_not_run(executor, context_on):
    """Both guard the same gather, which is out of range when they are not taken."""
    branch = """If(fits) <then_branch = a () => (float[5] r, float k) { r = Gather(x, n)  k = Identity(bar) },
        else_branch = b () => (float[5] r, float k) { r = Gather(x, zero)  k = ReduceMax<keepdims = 0>(x) }>"""
    model = graph(
        "(float[3, 5] x, int64 n) => (float[5] y, float j, float[5] z)",
        f"fits = Less(n, three)  y, j = {branch}  z, unread = {branch}",
    )
    with opened(model, executor, context_on) as session:
        agree(session, model, counts(1, 3, 2, 99))
        assert_compiled(session, 1, branches=2)


@pytest.mark.slow
def test_a_branch_that_cannot_be_traced_fails_only_if_it_is_taken(executor, context_on):
    model = graph(
        "(float[3, 5] x, int64 n) => (float[A, B] y)",
        """fits = Less(n, three)
        y = If(fits) <then_branch = a () => (float[A, B] r) { r = Neg(x) },
                      else_branch = b () => (float[A, B] r) { r = MatMul(x, x) }>""",
    )
    with opened(model, executor, context_on) as session:
        np.testing.assert_array_equal(session.run(*counts(1))["y"], -floats(3, 5))
        with pytest.raises(ModelError, match="MatMul"):
            session.run(*counts(4))


@pytest.mark.slow
def test_a_body_that_the_host_drives_is_not_compiled_for_each_round(executor, context_on):
    model = graph(
        "(float[3, 5] x, int64 n) => (float[A, 5] y, float[B, 5] z)",
        """none = SequenceEmpty()
        y, rows = Loop(n, yes, x, none) <body = f (int64 i, bool c, float[A, 5] v, seq(float[A, 5]) s)
                => (bool d, float[B, 5] w, seq(float[A, 5]) t) {
            d = Identity(c)  stop = Unsqueeze(i, first)  part = Slice(v, first, stop)  top = ReduceSum(part, first)
            row = Sin(top)  w = Concat<axis = 0>(v, row)  t = SequenceInsert(s, row)
        }>
        z = ConcatFromSequence<axis = 0>(rows)""",
    )
    with opened(model, executor, context_on) as session:
        agree(session, model, counts(4))
        compiled = internals(session)[1].compiled
        agree(session, model, counts(9, 30), tolerance=1e-4)
        assert executor == "reference" or internals(session)[1].compiled == compiled


@pytest.mark.slow
def test_an_endless_loop_is_an_error(executor, context_on, monkeypatch):
    for module in ("graph.limits", "runtime.executor"):
        monkeypatch.setattr(f"clinfer.{module}.MAX_ROUNDS", 500)
    model = graph(
        "(float[3, 5] x, int64 n) => (float[3, 5] y)",
        """y = Loop("", yes, x) <body = f (int64 i, bool c, float[3, 5] v) => (bool d, float[3, 5] w) {
            d = Less(i, n)  w = Neg(v)
        }>""",
    )
    with opened(model, executor, context_on) as session:
        with pytest.raises(ModelError, match=r"Loop.*the rounds of a loop"):
            session.run(*counts(2**40))
        agree(session, model, counts(400, 401))


@pytest.mark.slow
def test_half_precision_in_a_body(executor, context_on):
    model = graph(
        "(float[2, 96] x, int64 n) => (float[2, 96] y, float[K, 2, 96] z)",
        """start = Tanh(x)
        y, rows = Loop(n, yes, start) <body = f (int64 i, bool c, float[2, 96] v) => (bool d, float[2, 96] w,
                float[2, 96] row) {
            d = Identity(c)  p = MatMul(v, m)  row = Tanh(p)  q = MatMul(row, m)  w = Add(q, start)
        }>
        z = Neg(rows)""",
    )
    model.graph.initializer.append(numpy_helper.from_array(floats(96, 96) / 20, "m"))
    with opened(model, executor, context_on, precision="fp16") as session:
        agree(session, model, [{"x": floats(2, 96), "n": np.array(n)} for n in (3, 10)], tolerance=5e-3)
        assert_compiled(session, 1, loops=1)
        if executor != "reference":
            assert session.profile({"x": floats(2, 96), "n": np.array(4)})
