//! Transposition of `f32` matrices.

use crate::memory::RawPtr;
use crate::simd::{Isa, LANES, Simd, dispatch_simd, unrolled};

/// A matrix pointer and its row stride.
pub type StridedMatrix = (RawPtr<f32>, usize);

/// Writes the transpose of the `row_count × column_count` matrix `src` to `dst`.
///
/// # Safety
/// Every element of both matrices must be valid, and the caller must have exclusive access to
/// `dst`.
pub unsafe fn transpose(
    isa: Isa,
    src: StridedMatrix,
    row_count: usize,
    column_count: usize,
    dst: StridedMatrix,
) {
    dispatch_simd!(isa, V => {
        for row in (0..row_count).step_by(LANES) {
            for column in (0..column_count).step_by(LANES) {
                let src_tile = src.0.at(row * src.1 + column);
                let dst_tile = dst.0.at(column * dst.1 + row);
                let height = LANES.min(row_count - row);
                let width = LANES.min(column_count - column);
                if (height, width) == (LANES, LANES) {
                    transpose_16x16::<<V as Simd>::FullWidth>((src_tile, src.1), (dst_tile, dst.1));
                    continue;
                }
                for y in 0..height {
                    for x in 0..width {
                        dst_tile.at(x * dst.1 + y).write(src_tile.at(y * src.1 + x).read());
                    }
                }
            }
        }
    });
}

/// Transposes a 16×16 tile. Four perfect shuffles swap the 4-bit row and column indices.
#[inline(always)]
pub unsafe fn transpose_16x16<V: Simd>(
    (src, src_stride): StridedMatrix,
    (dst, dst_stride): StridedMatrix,
) {
    let mut rows = [V::zero(); LANES];
    unrolled!(i < 8 => {
        rows[i] = V::load(src.at(i * src_stride));
        rows[i + 8] = V::load(src.at((i + 8) * src_stride));
    });
    for _ in 0..4 {
        let previous = rows;
        unrolled!(i < 8 => (rows[2 * i], rows[2 * i + 1]) = previous[i].zip(previous[i + 8]));
    }
    unrolled!(i < 8 => {
        rows[i].store(dst.at(i * dst_stride));
        rows[i + 8].store(dst.at((i + 8) * dst_stride));
    });
}
