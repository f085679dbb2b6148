"""A chain for CPUs. Each thread works through its share of a kernel's work-groups, then steals from the others'.

A thread waits only for work that a running thread has taken, so the chain ends however the driver schedules it.
"""

from collections.abc import Sequence

from clinfer.kernels.chains.base import Chain, Link, arrays_in_pool, local_words, parameters_of
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.writer import KernelCode

MOST_THREADS = 16
MOST_FLOPS = 50_000_000
"""Of a link, where the device has more threads than the chain would use."""
LINE = 32
"""Counters are this many apart, each in a cache line of its own."""


class Stealing(Chain):
    MOST_WEIGHTS = 480
    ITEMS = 1

    @property
    def groups(self) -> int:
        return min(self.target.compute_units, MOST_THREADS)

    def takes(self, schedule: Schedule, code: KernelCode, flops: int, activation_bytes: int) -> bool:
        # Long kernels gain too: threads that are woken for each launch often share a core until it is nearly over.
        return code.group_size[0] == 1 and (self.groups == self.target.compute_units or flops <= MOST_FLOPS)

    def _functions(self, codes: dict[str, KernelCode]) -> list[str]:
        functions = [
            f"""
            {self.target.attributes}__attribute__((noinline))
            void {name}({_parameters(code)}, int this_group) {{
                {arrays_in_pool(code)}
                {code.body}
            }}"""
            for name, code in codes.items()
        ]
        meanings = {"get_local_id": "0", "get_group_id": "this_group", "get_global_id": "this_group"}
        defined = "\n".join(f"#define {name}(axis) {meaning}" for name, meaning in meanings.items())
        return [defined, *functions, "\n".join(f"#undef {name}" for name in meanings)]

    def _body(self, links: Sequence[Link], calls: Sequence[str]) -> str:
        threads = self.groups
        cases = "\n".join(f"case {place}: {call}group); break;" for place, call in enumerate(calls))
        return f"""
            __local uint4 pool[{max(local_words(link.code) for link in links) or 1}] __attribute__((aligned(128)));
            const int counts[] = {{{", ".join(str(link.code.groups[0]) for link in links)}}};
            __global uint* const done = counter + {threads * LINE};
            __global uint* const gone = done + {LINE};
            uint first = 0;
            for (int link = 0; link < {len(links)}; link++) {{
                const uint share = (counts[link] + {threads - 1}) / {threads}, end = first + share;
                uint mine = 0;
                for (int turn = 0; turn < {threads}; turn++) {{
                    const int owner = (get_group_id(0) + turn) % {threads};
                    __global uint* const next = counter + owner * {LINE};
                    uint ticket;
                    while ((ticket = __atomic_load_n(next, __ATOMIC_RELAXED)) < end) {{
                        if (!__sync_bool_compare_and_swap(next, ticket, ticket + 1)) continue;
                        const int group = owner * share + ticket - first;
                        mine++;
                        if (group < counts[link]) switch (link) {{
                            {cases}
                        }}
                    }}
                }}
                __sync_fetch_and_add(done, mine);
                while (__atomic_load_n(done, __ATOMIC_ACQUIRE) < end * {threads}) {{}}
                first = end;
            }}
            if (__sync_fetch_and_add(gone, 1) == {threads - 1}) {{
                for (int line = 0; line < {threads + 2}; line++) counter[line * {LINE}] = 0;
            }}"""


def _parameters(code: KernelCode) -> str:
    return parameters_of([each.declaration for each in code.operands])
