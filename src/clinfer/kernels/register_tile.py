"""The innermost loop of a contraction on a CPU."""

from clinfer.kernels.loops import unrolled
from clinfer.kernels.values import BYTES, Memory, vector_type
from clinfer.kernels.writer import KernelWriter

CACHE_LINE = 64


def register_tile(
    kernel: KernelWriter,
    scalar: str,
    weights: Memory,
    shape: tuple[int, int, int],
    strides: tuple[int, int],
    prefetched: int = 0,
) -> str:
    """Defines a function that adds left × right to a tile, and gives its name.

    The tile's `shape` is rows, vectors and lanes; `strides` are those of the left operand's rows and of its k.
    It is kept out of line, or the compiler would give its registers to the constants of the fused arithmetic around it.
    At each k it prefetches `prefetched` more elements of the weights, from `ahead` on.
    """
    (rows, vectors, lanes), (stride, step) = shape, strides
    kind, width = vector_type(scalar, lanes), vectors * lanes
    name = f"tile_{rows}x{vectors}_{kind}_by{stride}x{step}_{weights.space.strip('_')}_{weights.stored}_{prefetched}"
    weight = weights._replace(name="right").load(f"k * {width} + j * {lanes}", lanes, aligned=True).converted(scalar)
    prefetches = "\n".join(
        f"__builtin_prefetch((const void*)(size_t)(right + ahead + k * {prefetched} + {line}), 0, 2);"
        for line in range(0, prefetched, CACHE_LINE // BYTES[weights.stored])
    )

    def each(statement: str) -> str:
        return f"{unrolled('i', rows)} {{\n{unrolled('j', vectors)} {statement}\n}}"

    kept = f"((__local {kind}*)tile)[i * {vectors} + j]"
    kernel.functions.append(f"""
        {kernel.target.attributes}__attribute__((noinline))
        void {name}(
            __local const {scalar}* left, {weights.space} const {weights.stored}* right, __local {scalar}* tile,
            int depth, int fresh, int ahead
        ) {{
            {kind} total[{rows}][{vectors}] = {{0}};
            if (!fresh) {{
                {each(f"total[i][j] = {kept};")}
            }}
            #pragma unroll 2
            for (long k = 0; k < depth; k++) {{
                {prefetches}
                {kind} weights[{vectors}];
                {unrolled("j", vectors)} weights[j] = {weight};
                {each(f"total[i][j] += left[i * {stride} + k * {step}] * weights[j];")}
            }}
            {each(f"{kept} = total[i][j];")}
        }}""")
    return name
