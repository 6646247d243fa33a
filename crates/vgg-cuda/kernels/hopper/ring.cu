// Definitions common to the tiled kernels. `tiled.rs` computes all sizes.
//
// A tile holds the same pixels of 8 images. One pixel of all 8 images is an 8-row core matrix of
// wgmma, so each filter tap reads the same tile at another offset, and any height and width are
// supported. TMA loads `chunk_channels` channels per pixel (16, 32 or 64), and swizzles rows of
// that length.

constexpr u32 TILE_IMAGES = 8;
// The mbarriers are at the start of shared memory.
constexpr u32 BARRIER_BYTES = 1024;

INLINE u32 ceil_div(u32 count, u32 divisor) { return (count + divisor - 1) / divisor; }

INLINE u32 get_pixel_bytes(u32 chunk_channels) { return TILE_IMAGES * chunk_channels * 2; }

// Builds the descriptor of a `wgmma` operand made of contiguous blocks of 8 rows by
// `chunk_channels` channels.
INLINE u64 make_matrix_descriptor(u32 offset, u32 chunk_channels) {
    const u64 swizzle = chunk_channels == 64 ? 1 : chunk_channels == 32 ? 2 : 3;
    const u64 stride = get_pixel_bytes(chunk_channels) / 16;
    return swizzle << 62 | stride << 32 | stride << 16 | get_shared_address(offset) / 16;
}

// A ring buffer with one producer thread and several consumer warps. Each thread has its own
// cursor.
struct RingBuffer {
    u32 barriers, start, slot_bytes, slot_count;
    // Whether the slots are filled once and never overwritten.
    bool is_resident;
    u32 slot, parity;

    INLINE u32 offset() const { return start + slot * slot_bytes; }
    INLINE u32 end() const { return start + slot_count * slot_bytes; }
    INLINE u32 full_barrier() const { return barriers + 16 * slot; }
    INLINE u32 empty_barrier() const { return full_barrier() + 8; }

    INLINE void init_barriers(u32 warp_count) const {
        for (u32 i = 0; i < slot_count; ++i)
            mbarrier_init(barriers + 16 * i, 1), mbarrier_init(barriers + 16 * i + 8, warp_count);
    }
    INLINE void producer_acquire() const {
        mbarrier_wait_parity(empty_barrier(), parity ^ 1), mbarrier_arrive_expect_tx(full_barrier(), slot_bytes);
    }
    INLINE void consumer_wait() const { mbarrier_wait_parity(full_barrier(), parity); }
    INLINE void advance_slot() {
        if (++slot == slot_count) slot = 0, parity ^= !is_resident;
    }
    // Signals that the calling warp has consumed the slot before the cursor.
    INLINE void release_previous() const {
        if (threadIdx.x % 32 == 0) mbarrier_arrive(barriers + 16 * ((slot ? slot : slot_count) - 1) + 8);
    }
};

// The first image, row and column of a tile, which is 2 columns wide.
struct TileOrigin { u32 sample, y, x; };

struct Tiling {
    u32 tile_rows, tiles_y, tiles_x, count;
    INLINE Tiling(u32 batch_size, u32 height, u32 width, u32 tile_rows)
        : tile_rows(tile_rows), tiles_y(ceil_div(height, tile_rows)), tiles_x(ceil_div(width, 2)),
          count(ceil_div(batch_size, TILE_IMAGES) * tiles_y * tiles_x) {}
    INLINE TileOrigin get_origin(u32 tile) const {
        return {tile / tiles_x / tiles_y * TILE_IMAGES, tile / tiles_x % tiles_y * tile_rows, tile % tiles_x * 2};
    }
};
