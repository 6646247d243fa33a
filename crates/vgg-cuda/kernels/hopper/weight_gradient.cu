// The weight gradient (wgrad) of a 3×3 convolution. A block handles 64 output channels,
// CHUNK_CHANNELS input channels and every `gridDim.x`th tile. Each of three consumer warpgroups
// accumulates one filter row, and one further warp is the producer.

#define WGRAD_PARAMETERS \
    float *__restrict__ partials, u64 batch_size, u64 height, u64 width, u64 in_channels, u64 out_channels, \
        u64 tile_rows, u64 slot_count
#define WGRAD_ARGUMENTS partials, batch_size, height, width, in_channels, out_channels, tile_rows, slot_count

template <u32 CHUNK_CHANNELS>
INLINE void compute_weight_gradient(const TensorMap& input_map, const TensorMap& gradient_map, WGRAD_PARAMETERS) {
    const u32 warpgroup_index = get_warpgroup_index(), chunk_count = ceil_div(in_channels, CHUNK_CHANNELS);
    const u32 first_input = blockIdx.y % chunk_count * CHUNK_CHANNELS, first_output = blockIdx.y / chunk_count * 64;
    const Tiling tiling(batch_size, height, width, tile_rows);
    // A slot holds a tile of the output gradient, followed by the matching input tile with its
    // halo.
    const u32 gradient_row_bytes = 2 * get_pixel_bytes(64), input_row_bytes = 4 * get_pixel_bytes(CHUNK_CHANNELS);
    const u32 input_offset = tiling.tile_rows * gradient_row_bytes;
    RingBuffer ring =
        {0, BARRIER_BYTES, input_offset + (tiling.tile_rows + 2) * input_row_bytes, u32(slot_count), false, 0, 0};
    if (threadIdx.x == 0) ring.init_barriers(12);
    __syncthreads();

    if (warpgroup_index == 3) {
        if (threadIdx.x % 32) return;
        for (u32 tile = blockIdx.x; tile < tiling.count; tile += gridDim.x, ring.advance_slot()) {
            const TileOrigin origin = tiling.get_origin(tile);
            ring.producer_acquire();
            tma_load_4d(ring.offset(), ring.full_barrier(), gradient_map, first_output, origin.sample, origin.x,
                        origin.y);
            tma_load_4d(ring.offset() + input_offset, ring.full_barrier(), input_map, first_input, origin.sample,
                        origin.x - 1, origin.y - 1);
        }
        return;
    }
    float accumulators[3 * CHUNK_CHANNELS / 2] = {};
    for (u32 tile = blockIdx.x; tile < tiling.count; tile += gridDim.x, ring.advance_slot()) {
        ring.consumer_wait();
#pragma unroll 1
        for (u32 y = 0; y < tiling.tile_rows; ++y) {
            // Advancing N by CHUNK_CHANNELS and advancing K by 8 both move one pixel.
            wgmma_fence();
            wgmma<BOTH>(accumulators, make_matrix_descriptor(ring.offset() + y * gradient_row_bytes, 64),
                        make_matrix_descriptor(ring.offset() + input_offset + (y + warpgroup_index) * input_row_bytes,
                                               CHUNK_CHANNELS),
                        1);
            wgmma_commit_and_wait_previous();
            if (y == 0 && tile != blockIdx.x) ring.release_previous();
        }
    }
    wgmma_wait_all(accumulators);
    struct alignas(8) Pair { float low, high; };
    const u32 thread = threadIdx.x % 128, C = in_channels, K = out_channels;
    UNROLLED(i, 3 * CHUNK_CHANNELS / 4) {
        const u32 k = first_output + thread / 32 * 16 + thread % 32 / 4 + i % 2 * 8;
        const u32 s = i / 2 * 8 / CHUNK_CHANNELS, c = first_input + i / 2 * 8 % CHUNK_CHANNELS + thread % 4 * 2;
        const u32 index = ((blockIdx.x * K + k) * 9 + warpgroup_index * 3 + s) * C + c;
        if (k < K && c < C) *(Pair*)(partials + index) = {accumulators[2 * i], accumulators[2 * i + 1]};
    }
}

#define WGRAD_KERNEL_BODY(CHUNK_CHANNELS) \
    (MAP_PARAMETER input_map, MAP_PARAMETER gradient_map, WGRAD_PARAMETERS) { \
        compute_weight_gradient<CHUNK_CHANNELS>(input_map, gradient_map, WGRAD_ARGUMENTS); \
    }

TILED_KERNEL(conv_wgrad_16, 416) WGRAD_KERNEL_BODY(16)
TILED_KERNEL(conv_wgrad_32, 416) WGRAD_KERNEL_BODY(32)
TILED_KERNEL(conv_wgrad_64, 416) WGRAD_KERNEL_BODY(64)

// The split-K reduction of the blocks' partial sums. Each block reduces `lane_count` groups of 8
// elements.
KERNEL(reduce_splits)(const float* __restrict__ partials, Real* __restrict__ total, u64 split_count, u64 group_count,
                      u64 lane_count) {
    const u32 block_groups = lane_count, group = blockIdx.x * block_groups + threadIdx.x % block_groups;
    Float8 sum = splat8(0.0f);
#pragma unroll 4
    for (u32 split = threadIdx.x / block_groups; split < u32(split_count) && group < group_count;
         split += BLOCK_THREADS / block_groups) {
        Float8 addend = load(partials, split * u32(group_count) + group);
        UNROLLED(i, 8) sum[i] += addend[i];
    }
    block_reduce_sum(sum.elements, block_groups);
    if (threadIdx.x < block_groups && group < group_count) store(total, group, sum);
}
