//! Maps sliding windows of NCHW samples to the rows of a linear layer's matrices (im2col).

use vgg_backend::Shape;

/// Each position of a window over each sample is one row, whose values are in CHW order.
#[derive(Clone, Copy)]
pub struct Patches {
    pub shape: Shape,
    pub window: (usize, usize),
}

impl Patches {
    fn positions_per_row(&self) -> usize {
        self.shape.width - self.window.1 + 1
    }

    /// The number of rows per sample.
    pub fn position_count(&self) -> usize {
        (self.shape.height - self.window.0 + 1) * self.positions_per_row()
    }

    /// The number of columns per row.
    pub fn len(&self) -> usize {
        self.shape.channels * self.window.0 * self.window.1
    }

    /// The index within a sample of `column` of the row at `position`.
    pub fn index(&self, position: usize, column: usize) -> usize {
        let window_row = column / self.window.1;
        let x = column % self.window.1 + position % self.positions_per_row();
        let channel = window_row / self.window.0;
        let y = window_row % self.window.0 + position / self.positions_per_row();
        (channel * self.shape.height + y) * self.shape.width + x
    }

    /// Fills `dst` with `row` from `first_column` on, and zero-pads past the end of the row.
    pub fn gather(&self, samples: &[f32], row: usize, first_column: usize, dst: &mut [f32]) {
        let position_count = self.position_count();
        let (values, padding) = dst.split_at_mut(dst.len().min(self.len() - first_column));
        padding.fill(0.0);
        if position_count == 1 {
            return values
                .copy_from_slice(&samples[row * self.len() + first_column..][..values.len()]);
        }
        let sample = &samples[row / position_count * self.shape.element_count()..];
        for (offset, value) in values.iter_mut().enumerate() {
            *value = sample[self.index(row % position_count, first_column + offset)];
        }
    }

    /// Sets `sample` to the scatter-add of its rows (col2im). `get_block(position, index)` returns
    /// block `index`, of `block_size` columns, of the row at `position`.
    pub fn scatter<'a>(
        &self,
        sample: &mut [f32],
        block_size: usize,
        get_block: impl Fn(usize, usize) -> &'a [f32],
    ) {
        if self.position_count() == 1 {
            for (index, values) in sample.chunks_mut(block_size).enumerate() {
                values.copy_from_slice(&get_block(0, index)[..values.len()]);
            }
            return;
        }
        sample.fill(0.0);
        for position in 0..self.position_count() {
            for column in 0..self.len() {
                sample[self.index(position, column)] +=
                    get_block(position, column / block_size)[column % block_size];
            }
        }
    }
}
