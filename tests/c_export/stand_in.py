"""A persistent kernel in plain OpenCL C, which reads the real one's table. As one work-item it needs no barrier."""

from contextlib import contextmanager
from unittest import mock

from clinfer.engine.engine import Engine
from clinfer.executable.tables import FIRST_ADDRESS, HEADER, PERSISTENT_KERNEL, STALLED, UNIT
from clinfer.kernels.chains import PersistentKernel
from clinfer.kernels.chains.functions import arrays_in_pool, local_words
from clinfer.kernels.chains.persistent import _call, _parameters
from clinfer.kernels.writer import program_text

WRONG, STALLS = 48, 49


class StandIn(PersistentKernel):
    """If the first of its first link's int64 is `WRONG` it leaves out its last link, and if `STALLS` it stalls."""

    ITEMS = 1
    groups = 1

    def takes(self, schedule, code, flops, activation_bytes):
        return code.group_size == 1

    def program(self, links, arguments, prefetches):
        keys = [(link.code.source, link.moving, link.passed) for link in links]
        kinds = list(dict(zip(keys, links, strict=True)).values())
        functions = [
            f"""int link{at}({_parameters(link.code)}, __global uint* counter, int this_group) {{
                {arrays_in_pool(link.code)}
                {link.code.body.replace("return;", "return 0;")}
                return 0;
            }}"""
            for at, link in enumerate(kinds)
        ]
        cases = "\n".join(f"case {at}: {_call(f'link{at}', link)[0]} break;" for at, link in enumerate(kinds))
        kernel = f"""
            __kernel __attribute__((reqd_work_group_size(1, 1, 1))) void {PERSISTENT_KERNEL}(
                int first_round, int rounds, __global const int* table, int first_cell, __global uchar* arena,
                __global uint* counter, __global int* fault
                {"".join(f", __global uchar* argument{at}" for at in range(arguments))}
            ) {{
                __local uint4 pool[{max(local_words(each.code) for each in kinds) or 1}];
                __global ulong* const arguments = (__global ulong*)counter + {FIRST_ADDRESS};
                {"".join(f"if (argument0) arguments[{at}] = (ulong)argument{at};" for at in range(arguments))}
                const int end = first_cell + table[first_cell];
                const long order = {_order(links[0].code)};
                for (int round = first_round; round < first_round + rounds; round++) {{
                    for (int at = first_cell + 1; at < end; at += table[at]) {{
                        __global const int* const row = table + at + {HEADER} + 3 * table[at + 4];
                        const int number = table[at + 2];
                        if (order == {STALLS}) *fault = {STALLED};
                        if (*fault == {STALLED} || (order == {WRONG} && at + table[at] == end)) return;
                        for (int places = 0; places < table[at + 5]; places++) switch (table[at + 1]) {{
                            {cases}
                        }}
                    }}
                }}
            }}"""
        meanings = {"get_local_id": "0", "get_group_id": "this_group", "get_global_id": "this_group"}
        parts = [
            *dict.fromkeys(function for each in kinds for function in each.code.functions),
            "\n".join(f"#define {name}(axis) {meaning}" for name, meaning in meanings.items()),
            "#define warp_uniform(x) (x)",
            *functions,
            kernel,
        ]
        return program_text(parts, self.target), list(map(list(dict.fromkeys(keys)).index, keys))


def _order(code):
    cells = (HEADER + len(code.sizes) + at for at, each in enumerate(code.operands) if each.stored == "long")
    return next((f"*(__global long*)(arena + table[first_cell + 1 + {cell}] * {UNIT})" for cell in cells), 0)


@contextmanager
def persistent_chains():
    """Sessions on the CPU that are opened meanwhile chain with the stand-in."""
    with mock.patch.object(Engine, "_chain", lambda engine: StandIn(engine.target)):
        yield
