//! The packed parameter layouts that the kernels use, and conversion from and to PyTorch's order.
//! Padding is zero and has a zero gradient, so it remains zero.

use rayon::prelude::*;

use crate::gemm::PANEL_STRIPS;
use crate::memory::RawPtr;
use crate::simd::{Isa, LANES, count_vectors, pad_to_lanes};
use crate::transpose::transpose;

/// The weight count of one tap between an input vector and an output vector.
pub const TAP_LEN: usize = LANES * LANES;
/// The row and column count of a block of a linear layer's weights.
pub const BLOCK_SIZE: usize = PANEL_STRIPS * LANES;

/// `[output vector][input vector][tap][input lane][output lane]`.
#[derive(Clone, Copy)]
pub struct ConvLayout {
    pub output_count: usize,
    pub input_count: usize,
    pub tap_count: usize,
}

impl ConvLayout {
    #[inline(always)]
    pub fn input_vector_count(&self) -> usize {
        count_vectors(self.input_count)
    }

    #[inline(always)]
    pub fn output_vector_count(&self) -> usize {
        count_vectors(self.output_count)
    }

    /// The offset of the taps between `input_vector` and `output_vector`.
    #[inline(always)]
    pub fn block_offset(&self, output_vector: usize, input_vector: usize) -> usize {
        (output_vector * self.input_vector_count() + input_vector) * self.tap_count * TAP_LEN
    }

    /// The packed index of a weight. `input` is `channel * tap_count + tap`, as in PyTorch.
    pub fn index(&self, output: usize, input: usize) -> usize {
        let (channel, tap) = (input / self.tap_count, input % self.tap_count);
        self.block_offset(output / LANES, channel / LANES)
            + tap * TAP_LEN
            + channel % LANES * LANES
            + output % LANES
    }

    pub fn len(&self) -> usize {
        self.block_offset(self.output_vector_count(), 0)
    }

    /// The length of the weights followed by the bias.
    pub fn len_with_bias(&self) -> usize {
        self.len() + pad_to_lanes(self.output_count)
    }
}

/// `[panel of outputs][input][output]`, with both padded to whole blocks.
#[derive(Clone, Copy)]
pub struct DenseLayout {
    pub output_count: usize,
    pub input_count: usize,
}

impl DenseLayout {
    pub fn panel_count(&self) -> usize {
        self.output_count.div_ceil(BLOCK_SIZE)
    }

    pub fn input_block_count(&self) -> usize {
        self.input_count.div_ceil(BLOCK_SIZE)
    }

    /// The offset of the weight block at `panel` and `input_block`.
    pub fn block_offset(&self, panel: usize, input_block: usize) -> usize {
        (panel * self.input_block_count() + input_block) * BLOCK_SIZE * BLOCK_SIZE
    }

    pub fn len(&self) -> usize {
        self.block_offset(self.panel_count(), 0)
    }
}

#[derive(Clone, Copy)]
pub enum Layout {
    Vector(usize),
    Conv(ConvLayout),
    Dense(DenseLayout),
}

impl Layout {
    pub fn len(&self) -> usize {
        match self {
            Self::Vector(len) => pad_to_lanes(*len),
            Self::Conv(layout) => layout.len(),
            Self::Dense(layout) => layout.len(),
        }
    }

    /// The weights form groups of outputs that are contiguous in both orders. Returns the output
    /// count per group, the unpacked value count per output, and a group's packed length.
    fn group_dimensions(&self, unpacked_len: usize) -> (usize, usize, usize) {
        let (output_count, group_size, input_count, group_len) = match *self {
            Self::Vector(len) => (len, len, 1, pad_to_lanes(len)),
            Self::Conv(conv) => (
                conv.output_count,
                LANES,
                conv.input_count * conv.tap_count,
                conv.block_offset(1, 0),
            ),
            Self::Dense(dense) => {
                (dense.output_count, BLOCK_SIZE, dense.input_count, dense.block_offset(1, 0))
            }
        };
        assert_eq!(
            unpacked_len,
            output_count * input_count,
            "`unpacked_len` does not match the layout"
        );
        (group_size, input_count, group_len)
    }

    /// Converts `unpacked`, in PyTorch's order, to `packed`.
    pub fn pack(&self, isa: Isa, unpacked: &[f32], packed: &mut [f32]) {
        let (group_size, input_count, len) = self.group_dimensions(unpacked.len());
        unpacked
            .par_chunks(group_size * input_count)
            .zip(packed.par_chunks_exact_mut(len))
            .for_each(|(unpacked, packed)| {
                // A NaN in an earlier step may have propagated to the padding.
                packed.fill(0.0);
                let output_count = unpacked.len() / input_count;
                match self {
                    Self::Vector(_) => packed[..output_count].copy_from_slice(unpacked),
                    Self::Conv(conv) => {
                        for_each_conv_index(conv, output_count, |src_index, dst_index| {
                            packed[dst_index] = unpacked[src_index]
                        })
                    }
                    // SAFETY: `unpacked` is `output_count × input_count`, and `packed` is at least
                    // `input_count × BLOCK_SIZE`.
                    Self::Dense(_) => unsafe {
                        transpose(
                            isa,
                            (RawPtr::from_readonly(unpacked), input_count),
                            output_count,
                            input_count,
                            (packed.into(), BLOCK_SIZE),
                        );
                    },
                }
            });
    }

    /// Converts `packed` to `unpacked`, in PyTorch's order.
    pub fn unpack(&self, isa: Isa, packed: &[f32], unpacked: &mut [f32]) {
        let (group_size, input_count, len) = self.group_dimensions(unpacked.len());
        unpacked
            .par_chunks_mut(group_size * input_count)
            .zip(packed.par_chunks_exact(len))
            .for_each(|(unpacked, packed)| {
                let output_count = unpacked.len() / input_count;
                match self {
                    Self::Vector(_) => unpacked.copy_from_slice(&packed[..output_count]),
                    Self::Conv(conv) => {
                        for_each_conv_index(conv, output_count, |dst_index, src_index| {
                            unpacked[dst_index] = packed[src_index]
                        })
                    }
                    // SAFETY: as in `pack`.
                    Self::Dense(_) => unsafe {
                        transpose(
                            isa,
                            (RawPtr::from_readonly(packed), BLOCK_SIZE),
                            input_count,
                            output_count,
                            (unpacked.into(), input_count),
                        );
                    },
                }
            });
    }
}

/// Calls `visit` with the unpacked and the packed index of each weight in a group's first
/// `output_count` outputs.
fn for_each_conv_index(
    conv: &ConvLayout,
    output_count: usize,
    mut visit: impl FnMut(usize, usize),
) {
    let input_count = conv.input_count * conv.tap_count;
    for input in 0..input_count {
        let packed_index = conv.index(0, input);
        (0..output_count)
            .for_each(|output| visit(output * input_count + input, packed_index + output));
    }
}
