//! The buffers that a data-parallel plan needs for its collectives.

use vgg_backend::{Block, Precision, Result, Spec, should_gather_activations};

use super::{Allocate, Layout, MAX_ELEMENTS, pad_channels};

/// The arithmetic operations that a GPU performs, in f32 and in bf16, in the time that it receives
/// one byte from a peer. These are estimates for an H100, between NVLink and InfiniBand.
const OPERATIONS_PER_BYTE: [f64; 2] = [250.0, 4000.0];

/// The ranks that train a data-parallel plan. The default is a single process.
#[derive(Clone, Copy, Default)]
pub struct Topology {
    pub peer_count: usize,
    pub rank: usize,
    /// Whether all ranks have the same GPU model and library versions. Only then is a replicated
    /// convolution bitwise identical on all of them.
    pub is_homogeneous: bool,
}

impl Layout {
    /// The maximum batch size of one pass, summed over all ranks.
    pub fn max_global_batch_size(&self, spec: &Spec) -> usize {
        spec.batch * (self.topology.peer_count + 1)
    }

    /// Returns the row widths, in elements, of `block`'s input and output if its weight gradient is
    /// computed from all-gathered rows instead of being all-reduced.
    pub fn find_gathered_widths(&self, spec: &Spec, block: usize) -> Option<[usize; 2]> {
        let (input, output) = (self.shapes[block], self.shapes[block + 1]);
        let is_linear = matches!(spec.blocks[block], Block::Linear { .. }) && output.area() == 1;
        let widths = [input.area() * pad_channels(input.channels), pad_channels(output.channels)];
        let row_count = self.max_global_batch_size(spec);
        let operations_per_byte =
            OPERATIONS_PER_BYTE[usize::from(spec.precision == Precision::Mixed)];
        let should_gather = is_linear
            && self.topology.is_homogeneous
            && spec.training_for_block(block).is_some()
            && widths.iter().all(|width| row_count * width <= MAX_ELEMENTS)
            && should_gather_activations(row_count, widths.into(), operations_per_byte);
        should_gather.then_some(widths)
    }

    pub(super) fn allocate_collective_buffers(
        &mut self,
        spec: &Spec,
        allocate: Allocate<'_>,
    ) -> Result<()> {
        self.global_batch_size = allocate(8)?;
        for operand in 0..2 {
            let block_widths =
                (0..spec.blocks.len()).filter_map(|block| self.find_gathered_widths(spec, block));
            if let Some(max_width) = block_widths.map(|widths| widths[operand]).max() {
                self.gathered[operand] =
                    allocate(self.max_global_batch_size(spec) * max_width * self.element_bytes)?;
            }
        }
        Ok(())
    }
}
