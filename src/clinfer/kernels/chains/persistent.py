"""A chain for NVIDIA GPUs, with a barrier across the device between links that depend on each other.

It has one work-group for each compute unit, so all are resident at once. A kernel's work-groups become teams in them.
The links are rows of a table, so the source holds each kind of link once, however many layers repeat it.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from clinfer.executable.tables import FIRST_ADDRESS, HEADER, MOST_PREFETCHES, PERSISTENT_KERNEL, PREFETCH_UNIT, UNIT
from clinfer.kernels.chains.functions import Link, arrays_in_pool, local_words, parameters_of
from clinfer.kernels.chains.global_barrier import GLOBAL_BARRIER, WAITING_ITEM
from clinfer.kernels.loops import unrolled
from clinfer.kernels.schedule import Schedule
from clinfer.kernels.sizes import typical
from clinfer.kernels.writer import COPIES_UNDER_WAY, WEIGHTS_ONLY_ABOVE, KernelCode, program_text
from clinfer.retargeting import MARK
from clinfer.targets.target import Target

# Beyond these, for each compute unit, a kernel outlasts its launch and is better off with the GPU's full occupancy.
MOST_FLOPS = 2_000_000
MOST_TENSOR_FLOPS = 8_000_000
MOST_BYTES = 400_000
MOST_TURNS = 20
"""The work-groups that one team takes after each other."""

MOST_TEAMS = 8
"""Each team needs one of the sixteen hardware barriers."""
WINDOW = 1024
"""The cells of the table that a work-group holds in local memory at a time."""

_PLACE = """
    // What a warp remembers across a link. In registers it would spill, to a cache that each barrier empties.
    typedef volatile __local struct {
        int next, end, held, round;
        int unit, groups, arrives;
        uint phase, before;
    } Place;

    // Read afresh, so that nothing which follows from it is kept in a register.
    static inline int this_item(void) {
        int item;
        __asm__ volatile("mov.u32 %0, %%tid.x;" : "=r"(item));
        return item;
    }

    static inline int this_warp(void) {
        return warp_uniform(this_item() >> 5);
    }"""

_PREAMBLE = """
    #define get_local_id(axis) team_item
    #define get_group_id(axis) team_group
    #define get_global_id(axis) (team_group * team_size + team_item)
    #define barrier(flags) __asm__ volatile("bar.sync %0, %1;" :: "r"(team + 1), "r"(team_size) : "memory")
"""

_RESTORE = """
    #undef get_local_id
    #undef get_group_id
    #undef get_global_id
    #undef barrier
"""

_WARP_BARRIER = '__asm__ volatile("bar.warp.sync -1;" ::: "memory");'
_RETURN_IF_STALLED = "if (stalls(counter, before, fault)) return 1;"


@dataclass(frozen=True)
class PersistentKernel:
    """A kernel that runs its links in turn, for any number of rounds.

    Its arguments are the first round and the count of rounds, the table and its own place in that, the arena, a counter
    that starts at zero, `fault`, and each other buffer that its links use. Null ones are the last launch's.
    """

    ITEMS = 512
    MOST_INLINED = 36
    """Kinds of link. The time to compile one function grows faster than its length."""
    _OWN_ARGUMENTS = 6
    """In units of 8 bytes."""

    target: Target

    @property
    def groups(self) -> int:
        return self.target.compute_units

    @property
    def most_arguments(self) -> int:
        """Of buffers outside the arena."""
        return min(self.target.max_parameter_size, 4096) // 8 - self._OWN_ARGUMENTS

    def takes(self, schedule: Schedule, code: KernelCode, flops: int, activation_bytes: int) -> bool:
        """Whether the kernel can be a link, and loses nothing by it."""
        most = MOST_TENSOR_FLOPS if schedule.name.startswith("tensor") else MOST_FLOPS
        short = flops <= most * self.groups and activation_bytes <= MOST_BYTES * self.groups
        fits = schedule.is_light and code.group_size % 32 == 0 and self._teams(code) > 0
        short = short and fits and typical(code.groups) <= MOST_TURNS * self._teams(code) * self.groups
        return short or (fits and not schedule.needs_occupancy)

    def inlines(self, code: KernelCode) -> bool:
        """Whether a link must be part of the kernel's own function. In another, each wgmma would wait for the last."""
        return MARK in code.source

    def program(self, links: Sequence[Link], arguments: int, prefetches: bool) -> tuple[str, list[int]]:
        """The source, and which of its kinds each link is."""
        keys = [(link.code.source, link.moving, link.passed) for link in links]
        kinds = dict(zip(keys, links, strict=True))
        codes = {link.code.source: link.code for link in links}
        names = {source: f"{code.name}{at}" for at, (source, code) in enumerate(codes.items())}
        parameters = ["const int first_round", "const int rounds", "__global const int* table", "const int first_cell"]
        parameters += ["__global uchar* arena", "__global uint* counter", "__global int* fault"]
        parameters += [f"__global uchar* argument{at}" for at in range(arguments)]
        head = f"__kernel __attribute__((reqd_work_group_size({self.ITEMS}, 1, 1)))\nvoid {PERSISTENT_KERNEL}("
        body = self._body([(names[each.code.source], each) for each in kinds.values()], arguments, prefetches)
        called = dict.fromkeys(function for code in codes.values() for function in code.functions)
        functions = self._functions({names[source]: code for source, code in codes.items()})
        source = program_text([*called, *functions, f"{head}\n{', '.join(parameters)}\n) {{{body}\n}}"], self.target)
        return source, list(map(list(kinds).index, keys))

    def _teams(self, code: KernelCode) -> int:
        own = 1024 + 4 * WINDOW + 8 * self.most_arguments
        room = (self.target.local_memory - own) // 16 // (local_words(code) or 1)
        return min(self.ITEMS // code.group_size, 1 if COPIES_UNDER_WAY in code.body else MOST_TEAMS, room)

    def _functions(self, codes: dict[str, KernelCode]) -> list[str]:
        teams = [
            f"""
            static inline {"__attribute__((always_inline)) " * self.inlines(code)}int {name}_team(
                {_parameters(code)}, __global uint* counter, uint before, int team, int team_item, int team_group
            ) {{
                const int team_size = {code.group_size};
                {arrays_in_pool(code)}
                {_waiting(code.body.replace("return;", "return 0;"))}
            }}"""
            for name, code in codes.items()
        ]
        dealers = (self._dealer(name, code) for name, code in codes.items())
        return [GLOBAL_BARRIER, _PLACE, _PREAMBLE, *teams, _RESTORE, *dealers]

    def _dealer(self, name: str, code: KernelCode) -> str:
        """Deals the kernel's work-groups to the teams, first one to each compute unit, beginning with unit 0."""
        size, teams = code.group_size, self._teams(code)
        operands = ", ".join([*(each.name for each in code.operands), *(f"n{at}" for at in range(len(code.sizes)))])
        waits_itself, stride = WEIGHTS_ONLY_ABOVE in code.body or COPIES_UNDER_WAY in code.body, teams * self.groups
        is_inlined, is_last = self.inlines(code), f"(group += {stride}) >= places[this_item() >> 5].groups"
        inlining = "static inline __attribute__((always_inline))" if is_inlined else "__attribute__((noinline))"
        return f"""
            {inlining} int {name}({_parameters(code)}, __global uint* counter, Place* places) {{
                const uint start = this_item(), warp = {"this_warp()" if is_inlined else "start / 32"};
                const int groups = places[warp].groups;
                uint before = places[warp].before;
                int group = warp / {size // 32} * {self.groups} + places[warp].unit;
                if (warp >= {size // 32 * teams}) group = groups;
                {"if (group >= groups)" * waits_itself} {_RETURN_IF_STALLED}
                if (group >= groups) return 0;
                for (;; before = 0) {{
                    const uint whole = {"this_item()" if waits_itself else "start"};
                    const int team = whole / {size} % {teams}, item = whole % {size};
                    __local uint4* const own = pool + team * {local_words(code)};
                    if ({name}_team({operands}, fault, launch, own, counter, before, team, item, group)) return 1;
                    if ({"true" if COPIES_UNDER_WAY in code.body else is_last}) return 0;
                    {f'__asm__ volatile("bar.sync %0, {size};" :: "r"(team + 1) : "memory");' * bool(code.local_arrays)}
                }}
            }}"""

    def _body(self, kinds: Sequence[tuple[str, Link]], arguments: int, prefetches: bool) -> str:
        words = max(self._teams(link.code) * local_words(link.code) for _, link in kinds)
        calls = [_call(name, link) for name, link in kinds]
        cases = "\n".join(f"case {at}: {call} break;" for at, (call, _) in enumerate(calls))
        safe = WINDOW - HEADER - 3 * MOST_PREFETCHES - max(width for _, width in calls)
        return f"""
            __local uint4 pool[{words or 1}] __attribute__((aligned(128)));
            __global uchar* __local arguments[{arguments or 1}];
            __local int cells[{WINDOW}];
            Place places[{self.ITEMS // 32}];
            {{
                const int item = get_local_id(0);
                Place* const own = places + item / 32;
                // The counter cannot flip before this work-group has arrived.
                own->phase = (item >= {WAITING_ITEM} ? *(volatile __global uint*)counter : 0) | 1;
                own->next = own->end = first_cell + table[first_cell];
                own->round = first_round - 1;
                own->held = -{WINDOW};
                own->unit = own->groups = own->arrives = 0;
                {self._note(arguments) * bool(arguments)}
            }}
            while (true) {{
                const int item = this_item();
                Place* const own = places + this_warp();
                const int end = own->end, waits = own->arrives;
                const uint phase = own->phase;
                int at = own->next, held = own->held, round = own->round;
                // A link that does not wait for the last starts on the compute units that that one left idle.
                int unit = (uint)(own->unit + {self.groups} - (uint)own->groups % {self.groups}) % {self.groups};
                if (waits) unit = get_group_id(0);
                {_WARP_BARRIER}
                if (at == end) {{
                    own->round = ++round;
                    if (round == first_round + rounds) break;
                    at = first_cell + 1;
                    unit = get_group_id(0);
                }}
                if (at < held || at > held + {safe}) {{
                    own->held = held = at;
                    barrier(CLK_LOCAL_MEM_FENCE);
                    {unrolled("turn", WINDOW // self.ITEMS)} {{
                        cells[turn * {self.ITEMS} + item] = table[min(at + turn * {self.ITEMS} + item, end - 1)];
                    }}
                    barrier(CLK_LOCAL_MEM_FENCE);
                }}
                __local const int* row = cells + (at - held);
                // Passes quickly over links that hold nothing for this work-group.
                while (!waits && !(row[3] | row[4]) & (unit >= row[5]) & (at + row[0] < min(end, held + {safe}))) {{
                    unit -= row[5];
                    at += row[0];
                    row += row[0];
                }}
                const int kind = row[1], number = row[2], ranges = row[4], groups = row[5];
                own->next = at += row[0];
                own->arrives = at == end ? round + 1 < first_round + rounds : row[3];
                own->unit = unit;
                own->groups = groups;
                own->before = waits ? phase : 0;
                own->phase = waits ? phase ^ 0x80000000u : phase;
                {self._prefetch() * prefetches}
                row += {HEADER} + 3 * ranges;
                if (waits || unit < groups) {{
                    if (!waits) barrier(CLK_LOCAL_MEM_FENCE);
                    switch (kind) {{
                        {cases}
                    }}
                }}
                if (places[this_warp()].arrives) arrive(counter);
                {_WARP_BARRIER}
            }}"""

    def _note(self, arguments: int) -> str:
        """Lists the buffers outside the arena in local memory, and after the counter for the next launch."""
        given = "\n".join(f"arguments[{at}] = argument{at};" for at in range(arguments))
        return f"""
            __global ulong* const addresses = (__global ulong*)counter + {FIRST_ADDRESS};
            if (argument0) {{
                if (item == 0) {{
                    {given}
                }}
                barrier(CLK_LOCAL_MEM_FENCE);
                if (item < {arguments} && get_group_id(0) == 0) addresses[item] = (ulong)arguments[item];
            }} else if (item < {arguments}) {{
                arguments[item] = (__global uchar*)addresses[item];
            }}"""

    def _prefetch(self) -> str:
        """Each of some warps asks for this work-group's share of one range."""
        return f"""
            if (item % 32 == 0 && item / 32 < ranges) {{
                __local const int* const range = row + {HEADER} + item / 32 * 3;
                const uint each = (uint)(range[2] + {self.groups - 1}) / {self.groups}, first = each * get_group_id(0);
                const int nbytes = min((int)each, range[2] - (int)first) * {PREFETCH_UNIT};
                __global uchar* const start = arguments[range[0]] + (size_t)(range[1] + first) * {PREFETCH_UNIT};
                if (nbytes > 0) {{
                    __asm__ volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(start), "r"(nbytes));
                }}
            }}"""


def _waiting(body: str) -> str:
    """A link's statements, with the wait for the last link in its place. They return whether that stalled."""
    if COPIES_UNDER_WAY in body:
        waiting = body.replace(COPIES_UNDER_WAY, "const int stalled = stalls(counter, before, fault);")
        return f"{waiting}\nreturn stalled;"
    return f"{body.replace(WEIGHTS_ONLY_ABOVE, _RETURN_IF_STALLED)}\nreturn 0;"


def _call(name: str, link: Link) -> tuple[str, int]:
    """The statement that runs a link from its row, and how many cells it reads."""
    code, cells = link.code, itertools.count()
    sizes, pointers = [f"row[{next(cells)}]" for _ in code.sizes], []
    for each, moves, passed in zip(code.operands, link.moving, link.passed, strict=True):
        place = f"row[{next(cells)}]" + (f" + (round & row[{next(cells)}]) * row[{next(cells)}]" if moves else "")
        address = f"arguments[{place}]" if passed else f"(arena + (size_t)({place}) * {UNIT})"
        pointers.append(f"(__global {each.stored}*){address}")
    arguments = ", ".join([*pointers, *sizes, "fault, number, pool, counter, places"])
    return f"if (warp_uniform({name}({arguments}))) return;", next(cells)


def _parameters(code: KernelCode) -> str:
    # Activations change during the chain, so they must not look read-only, or the compiler would cache them as such.
    changing = [each.in_arena and not each.written for each in code.operands]
    pairs = zip(code.operands, changing, strict=True)
    return parameters_of(
        code, [f"__global {each.stored}* {each.name}" if plain else each.declaration for each, plain in pairs]
    )
