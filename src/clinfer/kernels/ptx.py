"""NVIDIA's instructions that OpenCL C has no name for, as functions of inline PTX. All need compute capability 8.0."""

_COPY = """
    // Starts a copy that bypasses the registers. If the source is not `present`, zeros are written.
    static inline void cp_async$N(__local void* target, __global const void* source, int present) {
        __asm__ volatile("cp.async.$CACHE.shared.global [%0], [%1], $N, %2;"
            :: "r"((uint)(size_t)target), "l"(source), "r"(present ? $N : 0) : "memory");
    }"""

_LOAD = """
    // A warp loads 16 x 16 halves as four 8 x 8 quarters. Each thread points at one row of a quarter.
    static inline uint4 $NAME(__local const half* row) {
        uint a, b, c, d;
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4$TURN.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"((uint)(size_t)row) : "memory");
        return (uint4)(a, b, c, d);
    }"""


def _early_load(words: int) -> str:
    kind, names, loads = f"uint{words}".removesuffix("1"), "abcdefgh"[:words], ""
    for start in range(0, words, 4):
        four = names[start : start + 4]
        places, outputs = ", ".join(f"%{at}" for at in range(len(four))), ", ".join(f'"=r"({x})' for x in four)
        instruction = f"ld.global{f'.v{len(four)}' * (words > 1)}.u32 {{{places}}}, [%{len(four)} + {4 * start}];"
        loads += f'__asm__ volatile("{instruction}" : {outputs} : "l"(source));\n'
    return f"""
        // A load that the compiler leaves where it stands.
        static inline {kind} early_load{words}(__global const void* source) {{
            uint {", ".join(names)};
            {loads}
            return ({kind})({", ".join(names)});
        }}"""


def _store_if(words: int) -> str:
    kind, names = f"uint{words}".removesuffix("1"), [f"bits.s{at}" for at in range(words)] if words > 1 else ["bits"]
    places = ", ".join(f"%{2 + at}" for at in range(words))
    return f"""
        static inline void store_if{words}(__global void* target, {kind} bits, int wanted) {{
            __asm__ volatile("{{ .reg .pred p; setp.ne.b32 p, %1, 0; "
                "@p st.global{f".v{words}" * (words > 1)}.u32 [%0], {{{places}}}; }}"
                :: "l"(target), "r"(wanted), {", ".join(f'"r"({each})' for each in names)} : "memory");
        }}"""


PTX_FUNCTIONS = {
    **{f"store_if{words}": _store_if(words) for words in (1, 2, 4)},
    **{f"early_load{words}": _early_load(words) for words in (1, 2, 4, 8)},
    "warp_uniform": """
        // A value that a warp's threads agree on. The compiler then knows so, and keeps what follows from it once.
        static inline int warp_uniform(int value) {
            __asm__ volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
            return value;
        }""",
    "two_halves": """
        static inline uint two_halves(float low, float high) {
            uint both;
            __asm__("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
            return both;
        }""",
    **{f"cp_async{n}": _COPY.replace("$N", str(n)).replace("$CACHE", "cg" if n == 16 else "ca") for n in (4, 8, 16)},
    "ldmatrix_x4": _LOAD.replace("$NAME", "ldmatrix_x4").replace("$TURN", ""),
    "ldmatrix_x4_trans": _LOAD.replace("$NAME", "ldmatrix_x4_trans").replace("$TURN", ".trans"),
    "mma_m16n8k16": """
        // A warp adds a (16 x 16) times b (16 x 8) to the sums.
        static inline float4 mma_m16n8k16(uint4 a, uint2 b, float4 sums) {
            float x = sums.x, y = sums.y, z = sums.z, w = sums.w;
            __asm__ volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                : "+f"(x), "+f"(y), "+f"(z), "+f"(w) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
            return (float4)(x, y, z, w);
        }""",
    "and_or": """
        // (x & mask) | set in one instruction. Given two constants, the compiler makes two.
        static inline uint and_or1(uint x, uint mask, uint set) {
            uint result;
            __asm__("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(x), "r"(mask), "r"(set));
            return result;
        }
        static inline uint4 and_or(uint4 x, uint m, uint s) {
            return (uint4)(and_or1(x.x, m, s), and_or1(x.y, m, s), and_or1(x.z, m, s), and_or1(x.w, m, s));
        }""",
    "load_once": """
        // Two words that will not be read again, so the caches give them up first.
        static inline uint2 load_once(__global const uint* source) {
            uint x, y;
            __asm__ volatile("ld.global.cs.v2.u32 {%0, %1}, [%2];" : "=r"(x), "=r"(y) : "l"(source));
            return (uint2)(x, y);
        }""",
    "warp_max": """
        static inline uint warp_max(uint mine) {
            uint most;
            __asm__ volatile("redux.sync.max.u32 %0, %1, -1;" : "=r"(most) : "r"(mine));
            return most;
        }""",
    "shfl_bfly": """
        // The value of the thread whose number in the warp differs by these bits.
        static inline float2 shfl_bfly(float2 mine, int bits) {
            float x, y;
            __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(x) : "f"(mine.x), "r"(bits));
            __asm__ volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(y) : "f"(mine.y), "r"(bits));
            return (float2)(x, y);
        }""",
}
