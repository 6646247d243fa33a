//! Tests of the CPU backend's conformance to the reference, accuracy, determinism and memory use.

mod accuracy;
mod invalid_group;
mod training_step;

use vgg_backend::{Precision, conformance};
use vgg_cpu::{Cpu, Isa};
use vgg_random::Key;

fn create_cpu_per_isa() -> impl Iterator<Item = Cpu> {
    Isa::detect_supported().into_iter().map(|isa| Cpu::with_isa(Some(2), isa).unwrap())
}

fn sample_normal(name: &str, len: usize, std: f32) -> Vec<f32> {
    let key = Key::new(1).named(name);
    (0..len as u64).map(|index| key.normal(index) * std).collect()
}

#[test]
fn every_instruction_set_conforms_in_f32() {
    create_cpu_per_isa()
        .for_each(|cpu| conformance::assert_matches_reference(&cpu, Precision::F32));
}

#[test]
fn every_instruction_set_conforms_in_mixed_precision() {
    create_cpu_per_isa()
        .for_each(|cpu| conformance::assert_matches_reference(&cpu, Precision::Mixed));
}

#[test]
fn data_parallel_training_matches_single_process() {
    for precision in [Precision::F32, Precision::Mixed] {
        let join = |group| Box::new(Cpu::new(Some(1)).unwrap().join_group(group).unwrap()) as _;
        conformance::assert_data_parallel_matches_reference(join, precision);
    }
}
