// Wrappers for the sm_90a PTX instructions that the tiled kernels use. Shared memory locations are
// byte offsets into `shared_memory`. The tests' mock has its own version of this file.

#define TILED_KERNEL(name, threads) extern "C" __global__ void __launch_bounds__(threads, 1) name

// The TMA descriptor of an array and of the box that one copy loads from it.
struct alignas(64) TensorMap { u64 opaque[16]; };
#define MAP_PARAMETER const __grid_constant__ TensorMap

extern __shared__ __align__(1024) unsigned char shared_memory[];

INLINE u32 get_shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared_memory)) + offset; }

// The shuffle tells the compiler that the value is warp-uniform.
INLINE u32 get_warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

INLINE void sync_warpgroup(u32 warpgroup_index) {
    asm volatile("bar.sync %0, 128;" ::"r"(warpgroup_index + 1) : "memory");
}

template <u32 COUNT> INLINE void increase_max_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <u32 COUNT> INLINE void decrease_max_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

INLINE void mbarrier_init(u32 barrier, u32 arrival_count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.proxy.async.shared::cta;"
                 ::"r"(get_shared_address(barrier)), "r"(arrival_count) : "memory");
}

INLINE void mbarrier_arrive(u32 barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(get_shared_address(barrier)) : "memory");
}

INLINE void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(get_shared_address(barrier)), "r"(bytes) : "memory");
}

// Waits for the phase with this `parity` to complete. It traps on timeout, so a deadlock is an
// error and does not hang the GPU.
INLINE void mbarrier_wait_parity(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred done, retry; .reg .u32 attempts; mov.u32 attempts, 0;\n"
                 "WAIT: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @done bra DONE;\n"
                 "add.u32 attempts, attempts, 1; setp.lt.u32 retry, attempts, 0x400000; @retry bra WAIT; trap;\n"
                 "DONE: }" ::"r"(get_shared_address(barrier)), "r"(parity) : "memory");
}

// Starts a TMA load of the box at these coordinates. Out-of-bounds elements are zero-filled.
INLINE void tma_load_4d(u32 dst, u32 barrier, const TensorMap& map, int a, int b, int c, int d) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%3, %4, %5, %6}], [%2];"
                 ::"r"(get_shared_address(dst)), "l"(&map), "r"(get_shared_address(barrier)),
                   "r"(a), "r"(b), "r"(c), "r"(d)
                 : "memory");
}

// A warp stores four 8×8 matrices, each transposed. Lane `8m + r` supplies the offset of row `r` of
// matrix `m`.
INLINE void stmatrix_transposed(u32 row, Uint4 pairs) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(get_shared_address(row)), "r"(pairs.elements[0]), "r"(pairs.elements[1]),
                   "r"(pairs.elements[2]), "r"(pairs.elements[3])
                 : "memory");
}

INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Commits the current wgmma group, and waits for the previous group.
INLINE void wgmma_commit_and_wait_previous() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
}

template <u32 N> INLINE void wgmma_wait_all(float (&accumulators)[N]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    UNROLLED(i, N) asm volatile("" : "+f"(accumulators[i])::"memory");
}

// Which operands are MN-major instead of K-major in shared memory.
enum Transposed { NEITHER, A_ONLY, BOTH };

#define ACCUM_GROUP(i) \
    "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), \
    "+f"(d[i + 6]), "+f"(d[i + 7])
#define ACCUM_48 ACCUM_GROUP(0), ACCUM_GROUP(8), ACCUM_GROUP(16)
#define ACCUM_96 ACCUM_48, ACCUM_GROUP(24), ACCUM_GROUP(32), ACCUM_GROUP(40)
#define ACCUM_128 ACCUM_96, ACCUM_GROUP(48), ACCUM_GROUP(56)
#define ACCUM_192 ACCUM_128, ACCUM_GROUP(64), ACCUM_GROUP(72), ACCUM_GROUP(80), ACCUM_GROUP(88)
#define ACCUM_224 ACCUM_192, ACCUM_GROUP(96), ACCUM_GROUP(104)
#define OPERANDS_48 "%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26"
#define OPERANDS_96 OPERANDS_48 ",%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38" \
                                ",%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define OPERANDS_128 OPERANDS_96 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define OPERANDS_192 OPERANDS_128 ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82" \
                            ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define OPERANDS_224 OPERANDS_192 ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114"
// The three inputs are listed as outputs so that their operand numbers come first.
#define WGMMA_CASE(COLUMNS, TRANSPOSE_MODE, flags) \
    if constexpr (2 * N == COLUMNS && TRANSPOSED == TRANSPOSE_MODE) \
        asm volatile("{ .reg .pred scale_d; setp.ne.u32 scale_d, %2, 0;\n" \
                     "wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.bf16.bf16 {" OPERANDS_##COLUMNS "}," \
                     " %0, %1, scale_d, 1, 1, " flags "; }" \
                     : "+l"(descriptor_a), "+l"(descriptor_b), "+r"(accumulate), ACCUM_##COLUMNS); \
    else

// A warpgroup issues a 64 × 16 by 16 × 2N matrix multiplication, which is added to `d` if
// `accumulate` is nonzero and otherwise overwrites it. Thread `t` holds row `t / 32 * 16 + t % 32 /
// 4` and the row 8 below, and of every 8 columns the two that start at `t % 4 * 2`.
template <Transposed TRANSPOSED, u32 N>
INLINE void wgmma(float (&d)[N], u64 descriptor_a, u64 descriptor_b, u32 accumulate) {
    WGMMA_CASE(128, NEITHER, "0, 0") WGMMA_CASE(224, NEITHER, "0, 0")
    WGMMA_CASE(128, A_ONLY, "1, 0") WGMMA_CASE(224, A_ONLY, "1, 0")
    WGMMA_CASE(48, BOTH, "1, 1") WGMMA_CASE(96, BOTH, "1, 1") WGMMA_CASE(192, BOTH, "1, 1")
    static_assert(N == 0, "no WGMMA_CASE matches N and TRANSPOSED");
}
