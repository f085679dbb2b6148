"""Joins short kernels into one that stays resident on an NVIDIA GPU, with a barrier across the device between them.

A launch costs the host more than a small layer costs the GPU. The chain has one work-group for each compute unit, so
all are resident at once. Each kernel becomes a function, and its work-groups become teams inside the chain's.
"""

from collections.abc import Sequence
from typing import NamedTuple

from clinfer.kernels.target import Target
from clinfer.kernels.writer import KernelCode, program_text

NAME = "run_chain"
ITEMS = 512
MOST_TEAMS = 8
"""Each team needs one of the sixteen hardware barriers."""
MOST_ARGUMENT_BYTES = 4000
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
            __asm__ volatile("atom.add.release.gpu.global.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(share) : "memory");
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
    """A kernel in a chain. `number` is what it reports an index out of range as."""

    code: KernelCode
    number: int


def can_join(code: KernelCode) -> bool:
    return code.group_size[0] % 32 == 0 and code.group_size[0] <= ITEMS and not code.scalars


def argument_bytes(code: KernelCode) -> int:
    return sum(4 if each.in_arena else 8 for each in code.operands) + 8


def chain_source(links: Sequence[Link], target: Target) -> str:
    """The arguments are the arena, the counter and `fault`; the weights of each link in turn; then for each link its
    count of work-groups and where its inputs and outputs start, in elements, as ints."""
    functions: dict[str, tuple[str, KernelCode]] = {}
    weights: list[str] = []
    numbers: list[str] = []
    calls = []
    for place, (code, number) in enumerate(links):
        function, _ = functions.setdefault(code.source, (f"{code.name}{len(functions)}", code))
        numbers.append(f"const int groups{place}")
        arguments = []
        for each in code.operands:
            name = f"link{place}_{each.name}"
            if each.in_arena:
                numbers.append(f"const int {name}")
                arguments.append(f"(__global {each.stored}*)arena + {name}")
            else:
                weights.append(f"__global const {each.stored}* {name}")
                arguments.append(name)
        calls.append(f"{function}({', '.join(arguments)}, fault, {number}, pool, groups{place});")
    parameters = ",\n".join(
        ["__global uchar* arena", "__global uint* counter", "__global int* fault", *weights, *numbers]
    )
    steps = "\nif (!all_met(counter, fault, &met)) return;\n".join(calls)
    kernel = f"""
        __kernel __attribute__((reqd_work_group_size({ITEMS}, 1, 1)))
        void {NAME}(
            {parameters}
        ) {{
            __local uint4 pool[{max(_teams(code, target) * _local_words(code) for code, _ in links) or 1}] __attribute__((aligned(128)));
            __local int met;
            {steps}
        }}"""
    bodies = [_body(name, code) for name, code in functions.values()]
    runners = [_runner(name, code, target) for name, code in functions.values()]
    return program_text([_PREAMBLE, *bodies, _MEET, *runners, kernel])


def _local_words(code: KernelCode) -> int:
    """Of 16 bytes."""
    return sum(array.words for array in code.local_arrays)


def _teams(code: KernelCode, target: Target) -> int:
    return min(ITEMS // code.group_size[0], MOST_TEAMS, target.local_memory // 16 // (_local_words(code) or 1))


def _parameters(code: KernelCode) -> str:
    # Activations change during the chain, so they must not look read-only, or the compiler would cache them as such.
    pointers = (
        f"__global {each.stored}* {each.name}" if each.in_arena and not each.written else each.declaration
        for each in code.operands
    )
    return ", ".join([*pointers, "__global int* fault", "const int launch", "__local uint4* pool"])


def _body(name: str, code: KernelCode) -> str:
    arrays, start = [], 0
    for array in code.local_arrays:
        arrays.append(f"__local {array.type}* const {array.name} = (__local {array.type}*)(pool + {start});")
        start += array.words
    head = f"static inline void {name}_team({_parameters(code)}, int team, int team_item, int team_group) {{"
    return "\n".join([head, f"const int team_size = {code.group_size[0]};", *arrays, code.body, "}"])


def _runner(name: str, code: KernelCode, target: Target) -> str:
    """Deals the kernel's work-groups to the teams, first one to each compute unit."""
    size, teams, units = code.group_size[0], _teams(code, target), target.compute_units
    operands = ", ".join(each.name for each in code.operands)
    return f"""
        __attribute__((noinline)) void {name}({_parameters(code)}, const int groups) {{
            const int team = (uint)get_local_id(0) / {size}, item = (uint)get_local_id(0) % {size};
            if (team >= {teams}) return;
            for (int group = team * {units} + get_group_id(0); group < groups; group += {teams * units}) {{
                {name}_team({operands}, fault, launch, pool + team * {_local_words(code)}, team, item, group);
                {f'__asm__ volatile("bar.sync %0, {size};" :: "r"(team + 1) : "memory");' * bool(code.local_arrays)}
            }}
        }}"""
