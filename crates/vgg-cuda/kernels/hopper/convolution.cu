// 3×3 convolution fused with the following epilogue (fprop), and its input gradient fused with the
// preceding epilogue's backward pass (dgrad).
//
// Two consumer warpgroups each multiply 64 channels of weights by ROWS × 2 pixels of 8 images. They
// compute adjacent channels of the same pixels or, if `split_rows` is set, the same channels of two
// tiles. A third warpgroup is the producer. A consumer stages its accumulators in shared memory as
// bf16, and runs the epilogue on a few positions at a time while the tensor cores compute its next
// tile.

// Matches `Fusion` in `conv.rs`.
enum Fusion { NO_FUSION, BIAS_RELU, BIAS_RELU_POOL };

// `height` and `width` are the convolution's, and the `unpooled` ones those of the pool's input.
#define CONVOLUTION_PARAMETERS \
    Real* __restrict__ output, unsigned char* __restrict__ activation_mask, const float* bias, double* partials, \
    u64 fusion, u64 relu, u64 batch_size, u64 height, u64 width, u64 unpooled_height, u64 unpooled_width, \
    u64 in_channels, u64 out_channels, u64 lane_count, u64 chunk_channels, u64 split_rows, u64 pixel_slot_count, \
    u64 weight_slot_count
#define CONVOLUTION_ARGUMENTS \
    output, activation_mask, bias, partials, fusion, relu, batch_size, height, width, unpooled_height, unpooled_width, \
    in_channels, out_channels, lane_count, chunk_channels, split_rows, pixel_slot_count, weight_slot_count

// One thread's part of a warpgroup's epilogue: 8 channels of one image, at every `stride`th
// position. Positions index the tile's pixels in row-major order, or the windows of a forward pool.
template <u32 ROWS, bool BACKWARD> struct TileEpilogue {
    static constexpr u32 BYTES = 2 * ROWS * 1024, UNROLL = 2;
    Real* output;
    unsigned char* activation_mask;
    u32 fusion, relu, batch_size, h, w, unpooled_h, unpooled_w, group_count, group, valid_channels;
    u32 start, thread_offset, image, first_position, stride, position_count, position;
    TileOrigin origin;
    u32 prefetched_masks[UNROLL];
    Affine affine;
    BackwardState backward_state;

    INLINE TileEpilogue(u32 start, u32 first_channel, CONVOLUTION_PARAMETERS)
        : output(output),
          activation_mask(activation_mask),
          fusion(fusion),
          relu(relu),
          batch_size(batch_size),
          h(height),
          w(width),
          unpooled_h(unpooled_height),
          unpooled_w(unpooled_width),
          group_count(count_groups(out_channels)),
          start(start),
          stride(16 / u32(lane_count)),
          backward_state() {
        const u32 lane = threadIdx.x % u32(lane_count), lane_group = threadIdx.x % 128 / u32(lane_count);
        group = first_channel / 8 + lane, valid_channels = u32(out_channels) - group * 8;
        image = lane_group / 2 % TILE_IMAGES, first_position = lane_group % 2 + lane_group / 16 * 2;
        thread_offset = start + get_swizzled_offset(image, lane);
        position = position_count = is_pooling() ? ROWS / 2 : 2 * ROWS;
        affine = {splat8(0.0f), splat8(1.0f),
                  load_or(BACKWARD ? nullptr : bias, group < group_count ? group : 0, 0.0f)};
    }

    INLINE static u32 get_swizzled_offset(u32 image, u32 lane) { return image * 128 + (lane ^ image) * 16; }
    INLINE bool is_pooling() const { return !BACKWARD && fusion == BIAS_RELU_POOL; }
    INLINE bool is_busy() const { return position < position_count; }
    INLINE const Real* get_staged_pointer(u32 pos) const {
        return (const Real*)(shared_memory + thread_offset + pos * 1024);
    }
    INLINE u32 get_index(u32 y, u32 x, u32 row_count, u32 column_count) const {
        return (((origin.sample + image) * row_count + y) * column_count + x) * group_count + group;
    }

    // The previous tile's epilogue must be complete.
    INLINE void stage_accumulators(float (&accumulators)[8 * ROWS], TileOrigin next, u32 warpgroup_index) {
        const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        const u32 row = start + lane / 16 * 1024 + get_swizzled_offset(lane % 8, 2 * warp + lane / 8 % 2);
        origin = next;
        position = origin.sample + image < batch_size && group < group_count ? first_position : position_count;
        prefetch_masks();
        sync_warpgroup(warpgroup_index);
        UNROLLED(y, ROWS) {
            Uint4 pairs;
            UNROLLED(i, 4)
                pairs.elements[i] = pack_bf16x2(accumulators[8 * y + 2 * i], accumulators[8 * y + 2 * i + 1]);
            stmatrix_transposed(row + y * 2048, pairs);
        }
        sync_warpgroup(warpgroup_index);
    }

    // Masks are loaded one iteration ahead, to hide the latency.
    INLINE void prefetch_masks() {
        UNROLLED(i, UNROLL) {
            const u32 pos = position + i * stride, y = origin.y + pos / 2, x = origin.x + pos % 2;
            prefetched_masks[i] = 0;
            if (!BACKWARD || fusion == NO_FUSION || pos >= position_count || y >= h || x >= w) continue;
            if (fusion == BIAS_RELU) prefetched_masks[i] = load_mask<false>(activation_mask, get_index(y, x, h, w));
            else prefetched_masks[i] = load_mask<true>(activation_mask, get_index(y, x, h, w));
        }
    }

    template <bool POOL> INLINE void process_position(u32 pos, u32 mask) {
        if constexpr (BACKWARD) {
            const u32 y = (origin.y + pos / 2) << POOL, x = (origin.x + pos % 2) << POOL;
            if (y >= unpooled_h || x >= unpooled_w) return;
            backward_window<POOL, BIAS_ONLY>(backward_state, load(get_staged_pointer(pos), 0), mask, nullptr, output,
                                             get_index(y, x, unpooled_h, unpooled_w), unpooled_w, group_count,
                                             y + 1 < unpooled_h, x + 1 < unpooled_w);
        } else {
            const u32 y = POOL ? origin.y / 2 + pos : origin.y + pos / 2, x = POOL ? origin.x / 2 : origin.x + pos % 2;
            if (y >= h >> POOL || x >= w >> POOL) return;
            const auto load_element = [&](u32 element) {
                return load(get_staged_pointer(POOL ? 4 * pos + element : pos), 0);
            };
            forward_window<POOL>(load_element, affine, relu, valid_channels, output, activation_mask,
                                 get_index(y, x, h >> POOL, w >> POOL));
        }
    }

    INLINE void advance() {
        if (!is_busy()) return;
        UNROLLED(i, UNROLL) {
            const u32 pos = position + i * stride, y = origin.y + pos / 2, x = origin.x + pos % 2;
            if (pos >= position_count) continue;
            if (fusion == BIAS_RELU_POOL) process_position<true>(pos, prefetched_masks[i]);
            else if (fusion == BIAS_RELU) process_position<false>(pos, prefetched_masks[i]);
            else if (y < h && x < w) ((Uint4*)output)[get_index(y, x, h, w)] = *(const Uint4*)get_staged_pointer(pos);
        }
        position += UNROLL * stride;
        prefetch_masks();
    }

    // Writes the warpgroup's partial sum of the bias gradient. Every tile's epilogue must be
    // complete.
    INLINE void write_bias_partials(double* row, u32 first_channel, u32 lane_count, u32 warpgroup_index) {
        const u32 thread = threadIdx.x % 128;
        float* thread_sums = (float*)(shared_memory + start);
        sync_warpgroup(warpgroup_index);
        store(thread_sums, thread, backward_state.sum);
        sync_warpgroup(warpgroup_index);
        if (thread >= 8 * lane_count || first_channel + thread >= 8 * group_count) return;
        double sum = 0.0;
        for (u32 i = thread; i < 128 * 8; i += 8 * lane_count) sum += thread_sums[i];
        row[first_channel + thread] = sum;
    }
};

template <u32 ROWS, bool BACKWARD>
INLINE void convolve(const TensorMap& pixel_map, const TensorMap& weight_map, CONVOLUTION_PARAMETERS) {
    typedef TileEpilogue<ROWS, BACKWARD> Epilogue;
    const u32 warpgroup_index = get_warpgroup_index(), channels = chunk_channels,
              chunk_count = ceil_div(in_channels, channels);
    const u32 row_bytes = 2 * get_pixel_bytes(channels), weight_tile_bytes = 64 * channels * 2,
              weight_tile_count = split_rows ? 1 : 2;
    // The pool's backward pass also zeroes an odd last row or column.
    const bool unpools = BACKWARD && fusion == BIAS_RELU_POOL;
    const Tiling tiling(batch_size, unpools ? ceil_div(unpooled_height, 2) : height,
                        unpools ? ceil_div(unpooled_width, 2) : width, ROWS << split_rows);
    RingBuffer pixel_ring = {0, BARRIER_BYTES + 2 * Epilogue::BYTES, (tiling.tile_rows + 2) * row_bytes,
                             u32(pixel_slot_count), false, 0, 0};
    RingBuffer weight_ring = {BARRIER_BYTES / 2, pixel_ring.end(), weight_tile_count * weight_tile_bytes,
                              u32(weight_slot_count), weight_slot_count == 9 * chunk_count, 0, 0};
    const u32 block_channel = blockIdx.y * weight_tile_count * 64;
    if (threadIdx.x == 0) pixel_ring.init_barriers(8), weight_ring.init_barriers(8);
    __syncthreads();

    if (warpgroup_index == 2) {
        decrease_max_registers<40>();
        if (threadIdx.x % 128) return;
        for (u32 tile = blockIdx.x; tile < tiling.count; tile += gridDim.x) {
            const TileOrigin tile_origin = tiling.get_origin(tile);
            for (u32 iteration = 0; iteration < 3 * chunk_count; ++iteration) {
                const u32 chunk_start = iteration / 3 * channels, s = iteration % 3;
                pixel_ring.producer_acquire();
                tma_load_4d(pixel_ring.offset(), pixel_ring.full_barrier(), pixel_map, chunk_start, tile_origin.sample,
                            tile_origin.x + s - 1, tile_origin.y - 1);
                pixel_ring.advance_slot();
                for (u32 r = 0; r < 3 && (!weight_ring.is_resident || tile == blockIdx.x); ++r) {
                    weight_ring.producer_acquire();
                    for (u32 i = 0; i < weight_tile_count; ++i) {
                        const u32 dst = weight_ring.offset() + i * weight_tile_bytes, channel = block_channel + 64 * i;
                        if (BACKWARD)
                            tma_load_4d(dst, weight_ring.full_barrier(), weight_map, channel, chunk_start, 2 - s,
                                        2 - r);
                        else tma_load_4d(dst, weight_ring.full_barrier(), weight_map, chunk_start, channel, s, r);
                    }
                    weight_ring.advance_slot();
                }
            }
        }
    } else {
        increase_max_registers<232>();
        const u32 row_offset = split_rows ? warpgroup_index * ROWS : 0, channel_tile = split_rows ? 0 : warpgroup_index;
        const u32 first_channel = block_channel + 64 * channel_tile;
        Epilogue epilogue(BARRIER_BYTES + warpgroup_index * Epilogue::BYTES, first_channel, CONVOLUTION_ARGUMENTS);
        float accumulators[8 * ROWS] = {};
        for (u32 tile = blockIdx.x;; tile += gridDim.x) {
            const u32 step_count = tile < tiling.count ? 9 * chunk_count : 0;
#pragma unroll 1
            for (u32 step = 0, r = 0; step < step_count; ++step, r = r == 2 ? 0 : r + 1) {
                if (r == 0) pixel_ring.consumer_wait();
                weight_ring.consumer_wait();
                const u64 descriptor_a = make_matrix_descriptor(weight_ring.offset() + channel_tile * weight_tile_bytes,
                                                                BACKWARD ? 64 : channels);
                const u64 descriptor_b =
                    make_matrix_descriptor(pixel_ring.offset() + (row_offset + r) * row_bytes, channels);
                // A descriptor's address is in units of 16 bytes, and advancing K by 16 moves 32
                // bytes or 16 rows.
                const auto issue_wgmmas = [&](u32 count) {
                    wgmma_fence();
                    UNROLLED(k, count) {
                        wgmma<BACKWARD ? A_ONLY : NEITHER>(accumulators, descriptor_a + k * (BACKWARD ? 128 : 2),
                                                           descriptor_b + 2 * k, step + k);
                    }
                    wgmma_commit_and_wait_previous();
                };
                channels == 64 ? issue_wgmmas(4) : channels == 32 ? issue_wgmmas(2) : issue_wgmmas(1);
                if (step > 0) weight_ring.release_previous();
                if (step > 0 && r == 0) pixel_ring.release_previous();
                weight_ring.advance_slot();
                if (r == 2) pixel_ring.advance_slot();
                epilogue.advance();
            }
            wgmma_wait_all(accumulators);
            if (step_count) weight_ring.release_previous(), pixel_ring.release_previous();
            while (epilogue.is_busy()) epilogue.advance();
            if (!step_count) break;
            TileOrigin tile_origin = tiling.get_origin(tile);
            tile_origin.y += row_offset;
            epilogue.stage_accumulators(accumulators, tile_origin, warpgroup_index);
        }
        const u32 row = split_rows ? 2 * blockIdx.x + warpgroup_index : blockIdx.x;
        if (BACKWARD && partials)
            epilogue.write_bias_partials(partials + row * epilogue.group_count * 8, first_channel, lane_count,
                                         warpgroup_index);
    }
}

#define CONV_KERNEL_BODY(ROWS, BACKWARD) \
    (MAP_PARAMETER pixel_map, MAP_PARAMETER weight_map, CONVOLUTION_PARAMETERS) { \
        convolve<ROWS, BACKWARD>(pixel_map, weight_map, CONVOLUTION_ARGUMENTS); \
    }

TILED_KERNEL(conv_fprop_14, 384) CONV_KERNEL_BODY(14, false)
TILED_KERNEL(conv_fprop_8, 384) CONV_KERNEL_BODY(8, false)
TILED_KERNEL(conv_dgrad_14, 384) CONV_KERNEL_BODY(14, true)
TILED_KERNEL(conv_dgrad_8, 384) CONV_KERNEL_BODY(8, true)
