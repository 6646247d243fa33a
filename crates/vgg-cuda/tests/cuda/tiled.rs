//! The tiled sm_90 convolutions, on shapes that span several tiles and channel chunks.

use vgg_backend::{
    Block, DropoutSeed, Epilogue, Field, Kernel, Pass, Plan, Precision, Shape, Spec, TrainingSpec,
    Tuning, conformance,
};
use vgg_cuda::{Cuda, Search};
use vgg_random::Key;

use crate::{mock, read_all_tensors};

/// The batch size, the input shape, and each convolution's output channels and pool flag.
pub type ConvStack = (usize, Shape, &'static [(usize, bool)]);

pub const SMALL_STACKS: &[ConvStack] = &[
    (9, Shape::new(3, 31, 5), &[(20, true), (9, false), (40, false)]),
    (2, Shape::new(70, 17, 3), &[(72, true), (130, false), (8, false)]),
];
pub const LARGE_STACKS: &[ConvStack] = &[
    (19, Shape::new(3, 224, 224), &[(64, false), (64, true), (128, false)]),
    (37, Shape::new(1, 113, 75), &[(16, false), (16, true), (32, true), (48, false)]),
    (40, Shape::new(200, 29, 28), &[(512, false), (512, true), (192, false)]),
];

/// The two tiled configurations come first in the candidate list.
const FIRST_CUDNN_INDEX: usize = 2;

/// Returns values that are ±1 with probability `1 / inverse_density`, and otherwise 0. Sums of
/// their products are exact in any order.
fn sample_sparse(key: Key, length: usize, inverse_density: usize) -> Vec<f32> {
    let value = |index| {
        [1.0, -1.0].get(key.uniform_below(index, 2 * inverse_density)).copied().unwrap_or(0.0)
    };
    (0..length as u64).map(value).collect()
}

/// Returns the output and every gradient, concatenated, and the tuning.
fn run_forward_backward(
    cuda: &Cuda,
    (batch, input, layers): ConvStack,
    tuning: Tuning,
) -> (Vec<f32>, Tuning) {
    let conv = |&(channels, pool)| {
        let then = Epilogue { batch_norm: false, relu: true, pool };
        Block::Conv { channels, kernel: Kernel::Three, then }
    };
    let training = Some(TrainingSpec {
        input_gradient: true,
        keep_gradients: true,
        ..TrainingSpec::default()
    });
    let blocks = layers.iter().map(conv).collect();
    let spec = Spec { input, batch, blocks, precision: Precision::Mixed, training };
    let (mut plan, key) = (Plan::new(&cuda.without_self_checks(), spec).unwrap(), Key::new(7));
    plan.set_tuning(tuning);
    for (stream, (slot, dims)) in (2..).zip(plan.spec().slots().unwrap()) {
        let inverse_density = dims[1..].iter().product::<usize>().div_ceil(12);
        let values = sample_sparse(key.at(stream), dims.iter().product(), inverse_density);
        plan.write(slot, Field::Value, &values).unwrap();
    }
    let images = sample_sparse(key.at(0), batch * input.element_count(), 2);
    let mut output = vec![0.0; batch * plan.output_shape().element_count()];
    plan.forward(&images, Pass::Train(DropoutSeed { key, first_sample_index: 0 }), &mut output)
        .unwrap();
    let mut input_gradient = vec![0.0; images.len()];
    plan.backward(&sample_sparse(key.at(1), output.len(), 8), Some(&mut input_gradient)).unwrap();
    ([output, input_gradient, read_all_tensors(&mut plan, Field::Gradient)].concat(), plan.tuning())
}

pub fn assert_algorithms_agree(open_gpu: fn() -> Cuda, stacks: &[ConvStack]) {
    for &stack in stacks {
        let cuda = open_gpu();
        let initial_tuning = run_forward_backward(&cuda, stack, Tuning::new()).1;
        let run_with_algorithm = |index| {
            let select_index =
                |name: &str| if name.contains("WeightGradient") && index == 1 { 0 } else { index };
            let forced: Tuning =
                initial_tuning.keys().map(|name| (name.clone(), select_index(name))).collect();
            let (values, final_tuning) = run_forward_backward(&cuda, stack, forced.clone());
            // cuDNN may reject an engine, in which case the next one is selected.
            assert!(
                final_tuning == forced
                    || final_tuning.values().all(|&chosen| chosen >= FIRST_CUDNN_INDEX)
            );
            values
        };
        let expected = run_with_algorithm(FIRST_CUDNN_INDEX);
        assert!(expected.iter().filter(|&&value| value != 0.0).count() > expected.len() / 50);
        for index in 0..FIRST_CUDNN_INDEX {
            let first_difference =
                run_with_algorithm(index).iter().zip(&expected).position(|(a, b)| a != b);
            assert_eq!(first_difference, None, "algorithm {index} of {stack:?}");
        }
    }
}

fn open_mock_hopper() -> Cuda {
    let search = Search::from_directory(mock::get_library_directory());
    Cuda::open(mock::device::HOPPER, &search, |warning| panic!("{warning}")).unwrap()
}

#[test]
#[cfg_attr(not(cxx), ignore = "needs a C++ compiler")]
fn hopper_kernels_match_reference() {
    // Emulating the tiled kernels is slow, so the checks that do not use them are skipped.
    let (cuda, mut checks) =
        (open_mock_hopper().without_self_checks(), conformance::build_checks());
    checks.retain(|check| {
        ["3×3", "network", "reaches"].iter().any(|fragment| check.name().contains(fragment))
    });
    assert!(checks.len() > 5);
    checks.iter().for_each(|check| check.run(&cuda, Precision::Mixed).unwrap());
}

#[test]
#[cfg_attr(not(cxx), ignore = "needs a C++ compiler")]
fn hopper_kernels_match_cudnn() {
    assert_algorithms_agree(open_mock_hopper, SMALL_STACKS);
}
