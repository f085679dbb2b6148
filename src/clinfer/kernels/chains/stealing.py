"""A chain for CPUs. Each thread works through its share of a kernel's work-groups, then steals from the others'.

A thread waits only for work that a running thread has taken, so the chain ends however few of them turn up. Operands
and extents come from a table, so one program serves every plan that has the same kernels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clinfer.kernels.chains.functions import arrays_in_pool, local_words, parameters_of
from clinfer.kernels.target import Target
from clinfer.kernels.values import STORED_AS
from clinfer.kernels.writer import KernelCode, program_text

# The table holds 64-bit numbers. Its counters only ever rise, and each has a cache line of its own.
LINE = 16
POSTED, LINKS, CYCLE, ENTRY, FAULT, ECHO = range(6)
"""Links that the leader has opened; links and tickets in one run; the address of `lead`; the link that met a fault;
the sum of the addresses that `lead` was given when it had no link to run."""
DONE, TICKETS = LINE, 2 * LINE
KIND, GROUPS, FIRST, NUMBER, ARGUMENTS = range(5)
"""The columns of a link's row."""

PATIENCE = 1 << 16
"""The pauses, a millisecond or two in all, for which a helper stays after a run: waking it costs a tenth of that."""

_PAUSE = r"""
    // A thread that waits long may be keeping the one that it waits for from its core.
    // Out of line, since assembly in a kernel's own body crashes PoCL 5 and 6.
    __attribute__((noinline)) void pause(uint count) {
        #if defined(__x86_64__)
        long call = 24; // sched_yield
        if (count % 4096 == 4095) __asm__ volatile("syscall" : "+a"(call) :: "rcx", "r11", "memory");
        __asm__ volatile("pause");
        #elif defined(__aarch64__)
        if (count % 4096 == 4095) __asm__ volatile("mov x8, 124\nsvc 0" ::: "x0", "x8", "memory");
        __asm__ volatile("isb");
        #endif
    }"""


class Step(NamedTuple):
    """A kernel and the addresses of its operands. It reports an index out of range as `number`."""

    code: KernelCode
    number: int
    addresses: Sequence[int]


@dataclass(frozen=True)
class Stealing:
    """The function `lead` is thread 0, and the kernel `NAME` has a work-group for each of the others."""

    NAME = "help_chain"
    target: Target

    @property
    def threads(self) -> int:
        return self.target.compute_units

    def takes(self, code: KernelCode) -> bool:
        return code.group_size[0] == 1

    def table(self, codes: Sequence[KernelCode], steps: Sequence[Step]) -> NDArray[np.uint64]:
        """For the program that was made from `codes`."""
        kinds, width = {code.source: kind for kind, code in enumerate(_distinct(codes))}, _row_width(codes)
        table = np.zeros(self._rows + len(steps) * width, np.uint64)
        tickets = 0
        for row, (code, number, addresses) in zip(table[self._rows :].reshape(-1, width), steps, strict=True):
            scalars = (int.from_bytes(each.tobytes(), "little") for each in code.scalars)
            cells = [kinds[code.source], code.groups[0], tickets, number, *addresses, *scalars]
            row[: len(cells)] = cells
            tickets += -(-code.groups[0] // self.threads)
        table[LINKS], table[CYCLE] = len(steps), tickets
        return table

    def first_operands(self, codes: Sequence[KernelCode], links: int) -> range:
        """Where in the table each link's addresses begin."""
        width = _row_width(codes)
        return range(self._rows + ARGUMENTS, self._rows + links * width, width)

    @property
    def _rows(self) -> int:
        return TICKETS + self.threads * LINE

    def source(self, codes: Sequence[KernelCode]) -> str:
        codes = _distinct(codes)
        meanings = {"get_local_id": "0", "get_group_id": "this_group", "get_global_id": "this_group"}
        parts = [
            *dict.fromkeys(function for code in codes for function in code.functions),
            "\n".join(f"#define {name}(axis) {meaning}" for name, meaning in meanings.items()),
            *(self._function(kind, code) for kind, code in enumerate(codes)),
            "\n".join(f"#undef {name}" for name in meanings),
            _PAUSE,
            self._work(codes),
            self._entries(max(map(local_words, codes)) or 1),
        ]
        return program_text(parts, self.target)

    def _function(self, kind: int, code: KernelCode) -> str:
        scalars = [f"const {STORED_AS[each.dtype.name]} n{at}" for at, each in enumerate(code.scalars)]
        parameters = parameters_of([*(each.declaration for each in code.operands), *scalars])
        return f"""
            {self.target.attributes}__attribute__((noinline))
            void {code.name}{kind}({parameters}, int this_group) {{
                {arrays_in_pool(code)}
                {code.body}
            }}"""

    def _work(self, codes: Sequence[KernelCode]) -> str:
        threads, cases = self.threads, []
        for kind, code in enumerate(codes):
            arguments = [f"(__global {each.stored}*)row[{at}]" for at, each in enumerate(code.operands, ARGUMENTS)]
            for at, each in enumerate(code.scalars, ARGUMENTS + len(code.operands)):
                arguments.append(f"*(__global {STORED_AS[each.dtype.name]}*)(row + {at})")
            cases.append(f"case {kind}: {code.name}{kind}({', '.join(arguments)}, fault, number, pool, group); break;")
        return f"""
            // Links are counted across runs. A thread that comes late finds their tickets gone, and catches up.
            __attribute__((noinline)) void work(__global ulong* table, ulong link, int thread, __local uint4* pool) {{
                __global const ulong* const row = table + {self._rows} + link % table[{LINKS}] * {_row_width(codes)};
                __global int* const fault = (__global int*)(table + {FAULT});
                const int groups = row[{GROUPS}], number = row[{NUMBER}], share = (groups + {threads - 1}) / {threads};
                const ulong first = link / table[{LINKS}] * table[{CYCLE}] + row[{FIRST}], end = first + share;
                ulong mine = 0, ticket;
                for (int turn = 0; turn < {threads}; turn++) {{
                    const int owner = (thread + turn) % {threads};
                    __global ulong* const next = table + {TICKETS} + owner * {LINE};
                    while ((ticket = __atomic_load_n(next, __ATOMIC_RELAXED)) < end) {{
                        if (!__sync_bool_compare_and_swap(next, ticket, ticket + 1)) continue;
                        const int group = owner * share + (int)(ticket - first);
                        mine++;
                        if (group < groups) switch (row[{KIND}]) {{
                            {chr(10).join(cases)}
                        }}
                    }}
                }}
                if (mine) __sync_fetch_and_add(table + {DONE}, mine);
                for (uint n = 0; __atomic_load_n(table + {DONE}, __ATOMIC_ACQUIRE) < end * {threads}; n++) pause(n);
            }}"""

    def _entries(self, words: int) -> str:
        return f"""
            // The host calls this itself, to run the next `count` links. With none, it shows what arrived.
            __attribute__((noinline)) void lead(__global ulong* table, __local uint4* pool, ulong count) {{
                if (count == 0) table[{ECHO}] = (ulong)table + (ulong)pool;
                const ulong first = __sync_fetch_and_add(table + {POSTED}, count);
                for (ulong link = first; link < first + count; link++) work(table, link, 0, pool);
            }}
            // OpenCL C has no pointers to functions.
            extern __constant char start_of_lead[] __asm__("lead");

            // Helpers stay while `*wanted` is their `call`. With no call, the kernel only tells where `lead` is.
            __kernel __attribute__((reqd_work_group_size(1, 1, 1)))
            void {self.NAME}(__global ulong* table, __global ulong* wanted, const ulong call) {{
                __local uint4 pool[{words}] __attribute__((aligned(128)));
                if (call == 0) {{
                    lead(table, pool, table[{POSTED}]);
                    table[{ENTRY}] = (ulong)start_of_lead;
                    return;
                }}
                ulong link = __atomic_load_n(table + {POSTED}, __ATOMIC_ACQUIRE);
                link -= link < table[{LINKS}] ? link : table[{LINKS}];
                for (uint idle = 0; idle < {PATIENCE}; idle++) {{
                    for (; link < __atomic_load_n(table + {POSTED}, __ATOMIC_ACQUIRE); link++, idle = 0) {{
                        work(table, link, get_group_id(0) + 1, pool);
                    }}
                    // They give notice a while before they leave, or a run that begins just then would go without.
                    if (idle == {PATIENCE - PATIENCE // 16}) __sync_bool_compare_and_swap(wanted, call, 0);
                    const ulong now = __atomic_load_n(wanted, __ATOMIC_RELAXED);
                    if (now != call && now != 0) return;
                    pause(idle);
                }}
            }}"""


def _distinct(codes: Sequence[KernelCode]) -> list[KernelCode]:
    return list({code.source: code for code in codes}.values())


def _row_width(codes: Sequence[KernelCode]) -> int:
    return ARGUMENTS + max(len(code.operands) + len(code.scalars) for code in codes)
