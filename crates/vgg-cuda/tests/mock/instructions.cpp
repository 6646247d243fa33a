// A CPU emulation of `kernels/hopper/instructions.cu`, following the PTX manual. TMA copies and
// wgmma are synchronous, so this detects wrong results and deadlocks, but not data races.

#define TILED_KERNEL(name, threads) static void name
#define MAP_PARAMETER const TensorMap

alignas(1024) static unsigned char shared_memory[MAX_SHARED_BYTES];

static u32 get_shared_address(u32 offset) { return REQUIRE(offset < MAX_SHARED_BYTES), offset; }
static u32 get_warpgroup_index() { return threadIdx.x / 128; }
static void sync_warpgroup(u32 group) { sync_barrier(1 + group, 128); }
template <u32> static void increase_max_registers() {}
template <u32> static void decrease_max_registers() {}

static std::map<std::pair<u64, u32>, std::vector<float>> operand_cache;

struct Barrier { u32 arrival_count, pending_count, bytes, parity; };
static Barrier barriers[128];

static void decrement_barrier(u32 offset, u32 arrival_count, u32 bytes) {
    Barrier& barrier = barriers[offset / 8];
    REQUIRE(barrier.pending_count >= arrival_count && barrier.bytes >= bytes);
    barrier.pending_count -= arrival_count, barrier.bytes -= bytes, ++progress_count;
    if (!barrier.pending_count && !barrier.bytes) barrier.pending_count = barrier.arrival_count, barrier.parity ^= 1;
}

static void mbarrier_init(u32 offset, u32 arrival_count) {
    barriers[offset / 8] = {arrival_count, arrival_count, 0, 0};
}
static void mbarrier_arrive(u32 offset) { decrement_barrier(offset, 1, 0); }
static void mbarrier_arrive_expect_tx(u32 offset, u32 bytes) {
    barriers[offset / 8].bytes += bytes, mbarrier_arrive(offset);
}
static void mbarrier_wait_parity(u32 offset, u32 parity) {
    wait_until([=] { return barriers[offset / 8].parity != parity; });
}

// Returns the element at `offset` in swizzled rows of `row` bytes.
static Bf16& get_swizzled_element(u32 offset, u32 row) {
    return *(Bf16*)(shared_memory + get_shared_address(offset ^ (offset / 128 % (row / 16) * 16)));
}

static void tma_load_4d(u32 dst, u32 barrier, const TensorMap& map, int a, int b, int c, int d) {
    const int origin[4] = {a, b, c, d};
    const u32 count = map.box_dims[0] * map.box_dims[1] * map.box_dims[2] * map.box_dims[3];
    REQUIRE(dst % (16 * map.box_dims[0]) == 0);
    for (u32 i = 0; i < count; ++i) {
        size_t source_offset = 0;
        bool in_bounds = true;
        for (u32 axis = 0, remainder = i; axis < 4; remainder /= map.box_dims[axis++]) {
            const u32 coordinate = origin[axis] + remainder % map.box_dims[axis];
            in_bounds &= coordinate < map.dims[axis], source_offset += coordinate * map.strides[axis];
        }
        get_swizzled_element(dst + 2 * i, 2 * map.box_dims[0]) =
            in_bounds ? *(const Bf16*)(map.start + source_offset) : Bf16{0};
    }
    operand_cache.clear(), decrement_barrier(barrier, 0, 2 * count);
}

static void stmatrix_transposed(u32 row, Uint4 pairs) {
    const auto rows = warp_all_gather(row);
    const u32 lane = threadIdx.x % 32;
    UNROLLED(i, 8)
        ((uint16_t*)(shared_memory + rows[i / 2 * 8 + lane % 4 * 2 + i % 2]))[lane / 4] =
            pairs.elements[i / 2] >> 16 * (i % 2);
}

// wgmma is warp-synchronous, so no lane continues until all have executed it.
static void wgmma_fence() {}
static void wgmma_commit_and_wait_previous() { sync_barrier(100 + threadIdx.x / 32, 32); }
template <u32 N> static void wgmma_wait_all(float (&)[N]) {}

enum Transposed { NEITHER, A_ONLY, BOTH };

// Returns an operand's 16 K elements for each of its rows or columns. They are cached, since every
// lane reads them.
template <bool TRANSPOSED, u32 LINES> static const float* load_operand(u64 descriptor) {
    auto& values = operand_cache[{descriptor, LINES + TRANSPOSED}];
    if (!values.empty()) return values.data();
    const u32 row = 256 >> (descriptor >> 62), chunk_channels = row / 2, start = descriptor % 0x4000 * 16;
    const u32 leading = (descriptor >> 16) % 0x4000 * 16, stride = (descriptor >> 32) % 0x4000 * 16;
    for (u32 line = 0; line < LINES; ++line) {
        UNROLLED(k, 16) {
            const u32 offset =
                TRANSPOSED ? line / chunk_channels * leading + line % chunk_channels * 2 + k / 8 * stride + k % 8 * row
                           : line / 8 * stride + line % 8 * row + k * 2;
            values.push_back(to_float(get_swizzled_element(start + offset, row)));
        }
    }
    return values.data();
}

template <Transposed TRANSPOSED, u32 N>
static void wgmma(float (&d)[N], u64 descriptor_a, u64 descriptor_b, u32 accumulate) {
    const float* rows = load_operand<TRANSPOSED != NEITHER, 64>(descriptor_a) +
                        (threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4) * 16;
    const float* columns = load_operand<TRANSPOSED == BOTH, 2 * N>(descriptor_b) + threadIdx.x % 4 * 2 * 16;
    for (u32 i = 0; i < N; ++i) {
        const float *row = rows + i / 2 % 2 * 8 * 16, *column = columns + (i / 4 * 8 + i % 2) * 16;
        float sum = accumulate ? d[i] : 0.0f;
        UNROLLED(k, 16) sum += row[k] * column[k];
        d[i] = sum;
    }
}
