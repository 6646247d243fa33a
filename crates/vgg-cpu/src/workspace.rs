//! Scratch memory shared by all stages, and the scheduling of tasks on threads.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rayon::prelude::*;
use vgg_backend::ProcessGroup;

use crate::Cpu;
use crate::memory::{Arena, Buffer};
use crate::simd::Isa;

/// The buffer sizes of a [`Workspace`] in `f32` elements: the maximum over all stages.
#[derive(Default)]
pub struct WorkspaceSizes {
    pub operands: usize,
    pub work: usize,
    pub shared: usize,
    pub filters: usize,
    pub partials: usize,
}

pub fn raise_to(size: &mut usize, min_size: usize) {
    *size = min_size.max(*size);
}

/// Per-thread scratch memory.
pub struct Scratch {
    /// The transformed operands of a task that runs from input transform to output on one thread.
    pub operands: Buffer<f32>,
    /// Staging for values before quantization, or for GEMM results before the output transform.
    pub work: Buffer<f32>,
}

pub struct Workspace {
    pub isa: Isa,
    pub group: Arc<dyn ProcessGroup>,
    /// Whether this process's batch shard is empty. It then runs one all-zero sample with zero
    /// weight, so that it takes part in every collective operation.
    pub has_empty_shard: bool,
    pub thread_scratch: Vec<Scratch>,
    /// Transformed operands that every thread reads.
    pub shared: Buffer<f32>,
    /// The transformed weights of the convolution that is being trained.
    pub filters: Buffer<f32>,
    /// Partial sums, one row per task, which are reduced in a deterministic order.
    pub partials: Buffer<f32>,
}

impl Workspace {
    pub fn new(
        arena: &mut Arena,
        sizes: &WorkspaceSizes,
        cpu: &Cpu,
        group: Arc<dyn ProcessGroup>,
    ) -> Self {
        let scratch = |_| Scratch {
            operands: arena.allocate_buffer(sizes.operands),
            work: arena.allocate_buffer(sizes.work),
        };
        Self {
            isa: cpu.isa(),
            group,
            has_empty_shard: false,
            thread_scratch: (0..cpu.thread_count()).map(scratch).collect(),
            shared: arena.allocate_buffer(sizes.shared),
            filters: arena.allocate_buffer(sizes.filters),
            partials: arena.allocate_buffer(sizes.partials),
        }
    }
}

/// The maximum number of task queues. Additional threads share a queue.
const MAX_QUEUES: usize = 32;

/// The number of tasks claimed from a queue, cache-line aligned to avoid false sharing.
#[derive(Default)]
#[repr(align(64))]
struct TaskCounter(AtomicUsize);

/// Runs `task` for each index in `0..task_count`. Each thread first processes a queue of adjacent
/// tasks, whose data it has often prefetched, and then steals from the other queues. A task's
/// result must therefore not depend on which thread runs it.
pub fn parallel_for(
    thread_scratch: &mut [Scratch],
    task_count: usize,
    task: &(dyn Fn(&mut Scratch, usize) + Sync),
) {
    let thread_count = thread_scratch.len().min(task_count);
    if thread_count <= 1 {
        return (0..task_count).for_each(|index| task(&mut thread_scratch[0], index));
    }
    let queue_count = thread_count.min(MAX_QUEUES);
    let counters = <[TaskCounter; MAX_QUEUES]>::default();
    thread_scratch[..thread_count].par_iter_mut().with_max_len(1).enumerate().for_each(
        |(thread, scratch)| {
            for queue in (thread..thread + queue_count).map(|queue| queue % queue_count) {
                let tasks = partition_range(task_count, queue_count, queue);
                let indices = std::iter::repeat_with(|| {
                    tasks.start + counters[queue].0.fetch_add(1, Relaxed)
                });
                indices
                    .take_while(|&index| index < tasks.end)
                    .for_each(|index| task(scratch, index));
            }
        },
    );
}

/// Returns range `index` of `0..len` split into `partition_count` ranges of nearly equal length.
pub fn partition_range(len: usize, partition_count: usize, index: usize) -> Range<usize> {
    len * index / partition_count..len * (index + 1) / partition_count
}

/// Returns chunk `index` of `0..len` split into chunks of `chunk_len`. The last may be shorter.
pub fn chunk_range(len: usize, chunk_len: usize, index: usize) -> Range<usize> {
    chunk_len * index..len.min(chunk_len * (index + 1))
}

/// The maximum number of partitions of a reduction. Partitioning depends only on shapes, never on
/// the thread count, so results are bit-identical for any thread count.
pub const MAX_PARTITIONS: usize = 128;

/// Returns the task count for `item_count` items that each access `values_per_item` values.
pub fn choose_task_count(item_count: usize, values_per_item: usize) -> usize {
    (item_count * values_per_item / (32 << 10)).clamp(1, MAX_PARTITIONS.min(item_count))
}
