//! Multi-GPU tests, with one thread per rank instead of a process.

use std::sync::Arc;

use vgg_backend::conformance::{assert_data_parallel_matches_reference, run_in_thread_group};
use vgg_backend::{Backend, DropoutSeed, Plan, Precision, ProcessGroup, Step, TrainingSpec};
use vgg_cuda::{Cuda, Search};
use vgg_random::Key;

use crate::build_network_spec;
use crate::fault_injection::assert_error_contains;
use crate::mock::{self, device};

fn open_gpu(ordinal: usize, search: &Search) -> Cuda {
    Cuda::open(ordinal, search, |warning| panic!("{warning}")).unwrap()
}

/// Uses three GPUs, starting at `first_ordinal`.
pub fn assert_multi_gpu_matches_reference(
    first_ordinal: usize,
    search: &Search,
    precision: Precision,
) {
    let join = |group: Arc<dyn ProcessGroup>| -> Box<dyn Backend> {
        Box::new(
            open_gpu(first_ordinal + group.rank(), search)
                .without_self_checks()
                .join_process_group(group)
                .unwrap(),
        )
    };
    assert_data_parallel_matches_reference(join, precision);
}

#[test]
#[cfg_attr(not(cxx), ignore = "needs a C++ compiler")]
fn multi_gpu_f32_matches_reference() {
    assert_multi_gpu_matches_reference(
        device::FIRST_OF_THREE_HEALTHY,
        &Search::from_directory(mock::get_library_directory()),
        Precision::F32,
    );
}

#[test]
#[cfg_attr(not(cxx), ignore = "needs a C++ compiler")]
fn multi_gpu_mixed_precision_matches_reference() {
    let search = Search::from_directory(mock::get_library_directory());
    assert_multi_gpu_matches_reference(device::FIRST_OF_THREE_HEALTHY, &search, Precision::Mixed);
}

#[test]
#[cfg_attr(not(cxx), ignore = "needs a C++ compiler")]
fn all_ranks_reject_duplicate_gpu() {
    run_in_thread_group(3, |group| {
        let cuda = open_gpu(
            device::FIRST_OF_THREE_HEALTHY + group.rank() % 2,
            &Search::from_directory(mock::get_library_directory()),
        );
        assert_error_contains(
            cuda.join_process_group(group),
            &["processes 0 and 2", "one process for each GPU"],
        );
    });
}

#[test]
#[cfg_attr(not(cxx), ignore = "needs a C++ compiler")]
fn missing_nccl_fails_all_ranks_of_multi_process_job() {
    let directory = tempfile::tempdir().unwrap();
    for name in mock::LIBRARY_NAMES.iter().filter(|name| !name.contains("nccl")) {
        std::os::unix::fs::symlink(
            mock::get_library_directory().join(name),
            directory.path().join(name),
        )
        .unwrap();
    }
    let searches = [mock::get_library_directory(), directory.path()].map(Search::from_directory);
    run_in_thread_group(1, |group| {
        assert!(open_gpu(device::HEALTHY, &searches[1]).join_process_group(group).is_ok())
    });
    run_in_thread_group(2, |group| {
        let cuda = open_gpu(device::FIRST_OF_THREE_HEALTHY + group.rank(), &searches[group.rank()]);
        assert_error_contains(
            cuda.join_process_group(group),
            &["process 1", "NCCL", "pip install nvidia-nccl-cu13"],
        );
    });
}

#[test]
#[cfg_attr(not(cxx), ignore = "needs a C++ compiler")]
fn failed_collective_does_not_block() {
    run_in_thread_group(2, |group| {
        let cuda = open_gpu(
            device::FIRST_OF_TWO_DISCONNECTED + group.rank(),
            &Search::from_directory(mock::get_library_directory()),
        );
        let mut spec = build_network_spec(8, 2, Precision::F32);
        spec.training = Some(TrainingSpec {
            data_parallel: true,
            keep_gradients: true,
            ..TrainingSpec::default()
        });
        let mut plan = Plan::new(&cuda.join_process_group(group).unwrap(), spec).unwrap();
        let dropout_seed = DropoutSeed { key: Key::new(0), first_sample_index: 0 };
        let step = Step { images: &[], targets: &[], labels: &[], dropout_seed, update: None };
        assert_error_contains(plan.step(&step), &["ncclAllReduce failed"]);
        assert_error_contains(plan.take_metrics(), &["earlier error"]);
    });
}
