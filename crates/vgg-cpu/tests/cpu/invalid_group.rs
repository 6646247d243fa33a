//! A process group is safe code, so no value that it returns may cause an out-of-bounds access.

use std::sync::Arc;

use vgg_backend::{
    Block, DropoutSeed, Plan, Precision, ProcessGroup, Shape, Spec, Step, TrainingSpec,
};
use vgg_cpu::Cpu;
use vgg_random::Key;

/// Reports a row count for rank 1 whose byte size overflows to that of one row.
struct InvalidSizeGroup;

impl ProcessGroup for InvalidSizeGroup {
    fn rank(&self) -> usize {
        0
    }

    fn size(&self) -> usize {
        2
    }

    fn all_gather(&self, local: &[u8], gathered: &mut [u8]) {
        gathered.copy_from_slice(&local.repeat(2));
        if local.len() == size_of::<usize>() {
            gathered[local.len()..].copy_from_slice(&(usize::MAX / 64 + 2).to_ne_bytes());
        }
    }

    fn broadcast(&self, _: &mut [u8]) {}

    fn add(&self, _: &mut [f64]) {}

    fn all_reduce_f32(&self, _: &[f32], _: &mut [f32]) {}
}

#[test]
#[should_panic(expected = "rows, but `max_row_count` is 1")]
fn rejects_row_count_above_capacity() {
    let cpu = Cpu::new(Some(1)).unwrap().join_group(Arc::new(InvalidSizeGroup)).unwrap();
    let training =
        Some(TrainingSpec { data_parallel: true, keep_gradients: true, ..TrainingSpec::default() });
    let blocks = vec![Block::Linear { features: 64, window: None, relu: false }];
    let spec =
        Spec { input: Shape::flat(64), batch: 1, blocks, precision: Precision::F32, training };
    let dropout_seed = DropoutSeed { key: Key::new(0), first_sample_index: 0 };
    let step =
        Step { images: &[0.0; 64], targets: &[0.0; 64], labels: &[0], dropout_seed, update: None };
    Plan::new(&cpu, spec).unwrap().step(&step).unwrap();
}
