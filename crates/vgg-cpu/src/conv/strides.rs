//! Strides of Winograd-domain buffers, shared by the operand layouts and the quantization kernels.

use crate::memory::RawPtr;
use crate::simd::LANES;

/// A pointer to one plane of vectors per Winograd position, and the stride between planes.
pub type Planes = (RawPtr<f32>, usize);

/// Rounds `word_count` up to an odd number of cache lines, to avoid cache-set conflicts.
#[inline(always)]
pub const fn padded_stride(word_count: usize) -> usize {
    (word_count.div_ceil(LANES) | 1) * LANES
}

/// The stride in words between (tile, vector) entries that each hold `position_count` vectors.
pub const fn tile_stride(position_count: usize) -> usize {
    padded_stride(position_count * LANES)
}
