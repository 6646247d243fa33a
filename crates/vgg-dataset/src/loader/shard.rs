use std::ops::Range;

/// One process's shard of each global batch. The batch is divided into micro-batches, and each is
/// partitioned evenly, so that batch norm sees the same samples for any number of processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchShard {
    /// This process's rank, in `0..world_size`.
    pub rank: usize,
    /// The number of processes.
    pub world_size: usize,
    /// The maximum micro-batch size across all processes, at least 1.
    pub micro_batch_size: usize,
}

impl BatchShard {
    /// The full batch, as one micro-batch.
    pub const UNSHARDED: Self = Self { rank: 0, world_size: 1, micro_batch_size: usize::MAX };

    /// This rank's index range in each micro-batch of the global batch. A range may be empty.
    pub fn index_ranges(
        self,
        global_batch_size: usize,
    ) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
        (0..global_batch_size).step_by(self.micro_batch_size).map(move |start| {
            let compute_boundary = |rank: usize| {
                start
                    + self.micro_batch_size.min(global_batch_size - start) * rank / self.world_size
            };
            compute_boundary(self.rank)..compute_boundary(self.rank + 1)
        })
    }

    /// The number of samples of the global batch that belong to this rank.
    pub fn count_samples(self, global_batch_size: usize) -> usize {
        self.index_ranges(global_batch_size).map(|range| range.len()).sum()
    }
}
