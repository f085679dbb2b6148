"""A chain for NVIDIA GPUs, with a barrier across the device between its links.

It has one work-group for each compute unit, so all are resident at once. A kernel's work-groups become teams in them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from clinfer.kernels.chains.functions import arrays_in_pool, local_words, parameters_of
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.target import Target
from clinfer.kernels.writer import KernelCode, program_text

# Beyond these, for each compute unit, a kernel outlasts its launch and is better off with the GPU's full occupancy.
MOST_FLOPS = 2_000_000
MOST_TENSOR_FLOPS = 8_000_000
MOST_BYTES = 64_000

MOST_TEAMS = 8
"""Each team needs one of the sixteen hardware barriers."""
STALLED = -1
"""What the chain writes to `fault` when a work-group has waited in vain."""

_PREAMBLE = """
    #define get_local_id(axis) team_item
    #define get_group_id(axis) team_group
    #define get_global_id(axis) (team_group * team_size + team_item)
    #define barrier(flags) __asm__ volatile("bar.sync %0, %1;" :: "r"(team + 1), "r"(team_size) : "memory")
"""

_MEET = f"""
    #undef get_local_id
    #undef get_group_id
    #undef get_global_id
    #undef barrier

    // The first work-group's share makes the counter's top bit flip when all have arrived, so it needs no resetting.
    __attribute__((noinline)) int all_met(__global uint* counter, __global int* fault, __local int* met) {{
        barrier(CLK_LOCAL_MEM_FENCE);
        if (get_local_id(0) == 0) {{
            const uint share = get_group_id(0) == 0 ? 0x80000001u - get_num_groups(0) : 1;
            uint before, now, polls = 0;
            __asm__ volatile("atom.add.release.gpu.global.u32 %0, [%1], %2;"
                : "=r"(before) : "l"(counter), "r"(share) : "memory");
            do {{
                __asm__ volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(now) : "l"(counter) : "memory");
            }} while ((int)(before ^ now) >= 0 && ++polls < 1000000);
            *met = (int)(before ^ now) < 0;
            if (!*met) *fault = {STALLED};
        }}
        barrier(CLK_LOCAL_MEM_FENCE);
        return *met;
    }}"""


class Link(NamedTuple):
    """A kernel in a chain. It reports an index out of range as `number`; `starts` place its operands in the arena."""

    code: KernelCode
    number: int
    starts: Sequence[int]


@dataclass(frozen=True)
class Resident:
    """Its arguments are the arena, a counter that starts at zero, `fault`, and the weights of each link in turn."""

    NAME = "run_chain"
    MOST_WEIGHTS = 480
    ITEMS = 512
    target: Target

    @property
    def groups(self) -> int:
        return self.target.compute_units

    def takes(self, schedule: Schedule, code: KernelCode, flops: int, activation_bytes: int) -> bool:
        """Whether the kernel can be a link, and is short enough to gain by it."""
        most = MOST_TENSOR_FLOPS if schedule.name.startswith("tensor") else MOST_FLOPS
        short = flops <= most * self.groups and activation_bytes <= MOST_BYTES * self.groups
        return short and schedule.is_light and code.group_size[0] % 32 == 0 and self._teams(code) > 0

    def source(self, links: Sequence[Link]) -> str:
        names = {link.code.source: f"{link.code.name}{link.number}" for link in reversed(links)}
        parameters = ["__global uchar* arena", "__global uint* counter", "__global int* fault"]
        calls = []
        for code, number, starts in links:
            arguments, remaining = [], iter(starts)
            for each in code.operands:
                if each.in_arena:
                    arguments.append(f"(__global {each.stored}*)arena + {next(remaining)}")
                else:
                    arguments.append(f"link{number}_{each.name}")
                    parameters.append(f"__global const {each.stored}* {arguments[-1]}")
            calls.append(f"{names[code.source]}({', '.join(arguments)}, fault, {number}, pool, ")
        head = f"__kernel __attribute__((reqd_work_group_size({self.ITEMS}, 1, 1)))\nvoid {self.NAME}("
        kernel = "\n".join([head, ",\n".join(parameters), ") {", self._body(links, calls), "}"])
        called = dict.fromkeys(function for link in links for function in link.code.functions)
        return program_text(
            [*called, *self._functions({names[link.code.source]: link.code for link in links}), kernel], self.target
        )

    def _teams(self, code: KernelCode) -> int:
        room = (self.target.local_memory - 256) // 16 // (local_words(code) or 1)
        return min(self.ITEMS // code.group_size[0], MOST_TEAMS, room)

    def _functions(self, codes: dict[str, KernelCode]) -> list[str]:
        teams = [
            f"""
            static inline void {name}_team({_parameters(code)}, int team, int team_item, int team_group) {{
                const int team_size = {code.group_size[0]};
                {arrays_in_pool(code)}
                {code.body}
            }}"""
            for name, code in codes.items()
        ]
        return [_PREAMBLE, *teams, _MEET, *(self._dealer(name, code) for name, code in codes.items())]

    def _dealer(self, name: str, code: KernelCode) -> str:
        """Deals the kernel's work-groups to the teams, first one to each compute unit."""
        size, teams = code.group_size[0], self._teams(code)
        operands = ", ".join(each.name for each in code.operands)
        return f"""
            __attribute__((noinline)) void {name}({_parameters(code)}, const int groups) {{
                const int team = (uint)get_local_id(0) / {size}, item = (uint)get_local_id(0) % {size};
                if (team >= {teams}) return;
                const int first = team * {self.groups} + get_group_id(0);
                for (int group = first; group < groups; group += {teams * self.groups}) {{
                    {name}_team({operands}, fault, launch, pool + team * {local_words(code)}, team, item, group);
                    {f'__asm__ volatile("bar.sync %0, {size};" :: "r"(team + 1) : "memory");' * bool(code.local_arrays)}
                }}
            }}"""

    def _body(self, links: Sequence[Link], calls: Sequence[str]) -> str:
        """Each call lacks only its last argument and bracket."""
        words = max(self._teams(link.code) * local_words(link.code) for link in links)
        steps = (f"{call}{link.code.groups[0]});" for link, call in zip(links, calls, strict=True))
        opening = f"__local uint4 pool[{words or 1}] __attribute__((aligned(128)));\n__local int met;\n"
        return opening + "\nif (!all_met(counter, fault, &met)) return;\n".join(steps)


def _parameters(code: KernelCode) -> str:
    # Activations change during the chain, so they must not look read-only, or the compiler would cache them as such.
    changing = [each.in_arena and not each.written for each in code.operands]
    pairs = zip(code.operands, changing, strict=True)
    return parameters_of(
        [f"__global {each.stored}* {each.name}" if plain else each.declaration for each, plain in pairs]
    )
