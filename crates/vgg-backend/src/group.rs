//! Process groups for data-parallel training.

/// The collective operations that data-parallel training needs.
///
/// Every rank makes the same calls in the same order, with slices of the same lengths, and receives
/// bit-identical results. The calls are infallible: the failure of a rank aborts the job.
pub trait ProcessGroup: Send + Sync {
    /// This process's rank, from 0.
    fn rank(&self) -> usize;

    /// The number of processes.
    fn size(&self) -> usize;

    /// All-gather: fills `gathered` with the `local` of every rank, in rank order.
    fn all_gather(&self, local: &[u8], gathered: &mut [u8]);

    /// Overwrites `bytes` with those of rank 0.
    fn broadcast(&self, bytes: &mut [u8]);

    /// Blocking in-place all-reduce (sum) of `values`, for small messages.
    fn add(&self, values: &mut [f64]);

    /// All-reduce (sum) of `local` into `reduced`, for large messages, with low CPU usage. Its
    /// calls are ordered independently of the other collectives, so a separate thread may make
    /// them.
    fn all_reduce_f32(&self, local: &[f32], reduced: &mut [f32]);
}

/// A process group of size 1.
#[derive(Clone, Copy, Debug, Default)]
pub struct SingleProcess;

impl ProcessGroup for SingleProcess {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        1
    }

    fn all_gather(&self, local: &[u8], gathered: &mut [u8]) {
        gathered.copy_from_slice(local);
    }

    fn broadcast(&self, _: &mut [u8]) {}

    fn add(&self, _: &mut [f64]) {}

    fn all_reduce_f32(&self, local: &[f32], reduced: &mut [f32]) {
        reduced.copy_from_slice(local);
    }
}

/// Whether it is cheaper to compute a linear layer's weight gradient from all-gathered inputs and
/// output gradients than to all-reduce it. `row_count` is the global batch size, and
/// `operations_per_byte` is the device's arithmetic throughput divided by its link bandwidth.
pub fn should_gather_activations(
    row_count: usize,
    (input_count, output_count): (usize, usize),
    operations_per_byte: f64,
) -> bool {
    let (row_count, weight_count) = (row_count as f64, input_count as f64 * output_count as f64);
    let element_bytes = size_of::<f32>() as f64;
    let all_gather_cost = row_count
        * (element_bytes * (input_count + output_count) as f64
            + 2.0 * weight_count / operations_per_byte);
    // An all-reduce transfers each element twice.
    all_gather_cost < 2.0 * element_bytes * weight_count
}

#[cfg(test)]
mod tests {
    use super::should_gather_activations;

    #[test]
    fn exchanges_activations_for_wide_layers_and_small_batches() {
        assert!(should_gather_activations(32, (25088, 4096), 200.0));
        assert!(!should_gather_activations(32, (4096, 10), 200.0));
        assert!(!should_gather_activations(1024, (25088, 4096), 200.0));
        assert!(should_gather_activations(1024, (25088, 4096), 4000.0));
    }
}
