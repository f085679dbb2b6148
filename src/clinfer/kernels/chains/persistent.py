"""A chain for NVIDIA GPUs, with a barrier across the device between its links.

It has one work-group for each compute unit, so all are resident at once. A kernel's work-groups become teams in them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from clinfer.executable.tables import PERSISTENT_KERNEL, STALLED, UNIT
from clinfer.kernels.chains.functions import Link, arrays_in_pool, local_words, parameters_of
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.writer import KernelCode, program_text
from clinfer.targets.target import Target

# Beyond these, for each compute unit, a kernel outlasts its launch and is better off with the GPU's full occupancy.
MOST_FLOPS = 2_000_000
MOST_TENSOR_FLOPS = 8_000_000
MOST_BYTES = 64_000

MOST_TEAMS = 8
"""Each team needs one of the sixteen hardware barriers."""
MOST_CELLS = 1024
"""Of a chain's table, which each work-group copies to local memory."""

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


@dataclass(frozen=True)
class PersistentKernel:
    """A kernel that runs its links in turn, for any number of rounds.

    Its arguments are the first round and the count of rounds, the table and its own place in that, the arena, a counter
    that starts at zero, `fault`, and the weights of each link in turn.
    """

    MOST_WEIGHTS = 480
    ITEMS = 512
    _OWN_ARGUMENTS = 6
    """In units of 8 bytes."""

    target: Target

    @property
    def groups(self) -> int:
        return self.target.compute_units

    def takes(self, schedule: Schedule, code: KernelCode, flops: int, activation_bytes: int) -> bool:
        """Whether the kernel can be a link, and is short enough to gain by it."""
        most = MOST_TENSOR_FLOPS if schedule.name.startswith("tensor") else MOST_FLOPS
        short = flops <= most * self.groups and activation_bytes <= MOST_BYTES * self.groups
        return short and schedule.is_light and code.group_size % 32 == 0 and self._teams(code) > 0

    def room_for(self, links: Sequence[Link]) -> int:
        """How many of the first links one chain can hold."""
        most = min(self.MOST_WEIGHTS, self.target.max_parameter_size // 8 - self._OWN_ARGUMENTS)
        weights = itertools.accumulate(sum(not each.in_arena for each in link.code.operands) for link in links)
        cells = itertools.accumulate(map(_cells, links))
        return max(sum(w <= most and c <= MOST_CELLS for w, c in zip(weights, cells, strict=True)), 1)

    def source(self, links: Sequence[Link]) -> str:
        names = {link.code.source: f"{link.code.name}{link.number}" for link in reversed(links)}
        parameters = ["const int first_round", "const int rounds", "__global const int* table", "const int first_cell"]
        parameters += ["__global uchar* arena", "__global uint* counter", "__global int* fault"]
        calls, cells = [], (f"cells[{at}]" for at in itertools.count())
        for code, number, moving in links:
            groups, sizes, arguments = next(cells), [next(cells) for _ in code.sizes], []
            for each, moves in zip(code.operands, moving, strict=True):
                if each.in_arena:
                    place = next(cells) + (f" + (round & {next(cells)}) * {next(cells)}" if moves else "")
                    arguments.append(f"(__global {each.stored}*)(arena + (size_t)({place}) * {UNIT})")
                else:
                    arguments.append(f"link{number}_{each.name}")
                    parameters.append(f"__global const {each.stored}* {arguments[-1]}")
            calls.append(f"{names[code.source]}({', '.join([*arguments, *sizes])}, fault, {number}, pool, {groups});")
        head = f"__kernel __attribute__((reqd_work_group_size({self.ITEMS}, 1, 1)))\nvoid {PERSISTENT_KERNEL}("
        kernel = "\n".join([head, ",\n".join(parameters), ") {", self._body(links, calls), "}"])
        called = dict.fromkeys(function for link in links for function in link.code.functions)
        return program_text(
            [*called, *self._functions({names[link.code.source]: link.code for link in links}), kernel], self.target
        )

    def _teams(self, code: KernelCode) -> int:
        room = (self.target.local_memory - 256 - 4 * MOST_CELLS) // 16 // (local_words(code) or 1)
        return min(self.ITEMS // code.group_size, MOST_TEAMS, room)

    def _functions(self, codes: dict[str, KernelCode]) -> list[str]:
        teams = [
            f"""
            static inline void {name}_team({_parameters(code)}, int team, int team_item, int team_group) {{
                const int team_size = {code.group_size};
                {arrays_in_pool(code)}
                {code.body}
            }}"""
            for name, code in codes.items()
        ]
        return [_PREAMBLE, *teams, _MEET, *(self._dealer(name, code) for name, code in codes.items())]

    def _dealer(self, name: str, code: KernelCode) -> str:
        """Deals the kernel's work-groups to the teams, first one to each compute unit."""
        size, teams = code.group_size, self._teams(code)
        operands = ", ".join([*(each.name for each in code.operands), *(f"n{at}" for at in range(len(code.sizes)))])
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
        words, count = max(self._teams(link.code) * local_words(link.code) for link in links), sum(map(_cells, links))
        meeting = "\nif (!all_met(counter, fault, &met)) return;\n"
        return f"""
            __local uint4 pool[{words or 1}] __attribute__((aligned(128)));
            __local int met, cells[{count}];
            for (int at = get_local_id(0); at < {count}; at += {self.ITEMS}) cells[at] = table[first_cell + at];
            barrier(CLK_LOCAL_MEM_FENCE);
            for (int round = first_round; round < first_round + rounds; round++) {{
                if (round > first_round && !all_met(counter, fault, &met)) return;
                {meeting.join(calls)}
            }}"""


def _cells(link: Link) -> int:
    places = (3 if moves else 1 for each, moves in zip(link.code.operands, link.moving, strict=True) if each.in_arena)
    return 1 + len(link.code.sizes) + sum(places)


def _parameters(code: KernelCode) -> str:
    # Activations change during the chain, so they must not look read-only, or the compiler would cache them as such.
    changing = [each.in_arena and not each.written for each in code.operands]
    pairs = zip(code.operands, changing, strict=True)
    return parameters_of(
        code, [f"__global {each.stored}* {each.name}" if plain else each.declaration for each, plain in pairs]
    )
