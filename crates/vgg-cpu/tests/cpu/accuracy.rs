//! Compares realistically sized layers with the `f64` reference and with direct bf16. They cover
//! task partitionings that the conformance suite's small shapes do not. `--nocapture` prints the
//! errors.

use half::bf16;
use vgg_backend::{
    Backend, Block, DropoutSeed, Epilogue, Field, Kernel, Pass, Plan, Precision, Reference, Role,
    Shape, Slot, Spec, TrainingSpec,
};
use vgg_random::Key;

use crate::{create_cpu_per_isa, sample_normal};

/// `[input, weights, output gradient]` as arguments; `[output, input gradient, weight gradient]` as
/// results.
type Tensors = [Vec<f32>; 3];

fn run_forward_backward(
    backend: &dyn Backend,
    spec: &Spec,
    precision: Precision,
    [input, weights, gradient]: &Tensors,
) -> Tensors {
    let mut plan = Plan::new(backend, Spec { precision, ..spec.clone() }).unwrap();
    let slot = Slot { block: 0, role: Role::Weight };
    let mut results = [gradient, input, weights].map(|tensor| vec![0.0; tensor.len()]);
    plan.write(slot, Field::Value, weights).unwrap();
    plan.forward(
        input,
        Pass::Train(DropoutSeed { key: Key::new(0), first_sample_index: 0 }),
        &mut results[0],
    )
    .unwrap();
    plan.backward(gradient, Some(&mut results[1])).unwrap();
    plan.read(slot, Field::Gradient, &mut results[2]).unwrap();
    results
}

fn compute_relative_errors(results: &Tensors, expected: &Tensors) -> [f64; 3] {
    std::array::from_fn(|index| {
        let pairs = || {
            results[index].iter().zip(&expected[index]).map(|(&a, &b)| (f64::from(a), f64::from(b)))
        };
        let squared_norm: f64 = pairs().map(|(_, b)| b * b).sum();
        (pairs().map(|(a, b)| (a - b).powi(2)).sum::<f64>() / squared_norm).sqrt()
    })
}

fn build_conv_case(batch_size: usize, input: Shape, channel_count: usize) -> (usize, Shape, Block) {
    (
        batch_size,
        input,
        Block::Conv { channels: channel_count, kernel: Kernel::Three, then: Epilogue::default() },
    )
}

/// Checks `block` on normally distributed tensors, after applying `modify_tensors` to them.
fn check_accuracy(
    name: &str,
    (batch_size, input, block): (usize, Shape, Block),
    modify_tensors: impl Fn(&mut Tensors),
) {
    let blocks = vec![block];
    let training = Some(TrainingSpec {
        input_gradient: true,
        keep_gradients: true,
        ..TrainingSpec::default()
    });
    let spec = Spec { input, batch: batch_size, blocks, precision: Precision::F32, training };
    let mut tensors = [
        sample_normal("input", batch_size * input.element_count(), 1.0),
        sample_normal(
            "weights",
            block.tensor_dims(input, Role::Weight).unwrap().iter().product(),
            0.03,
        ),
        sample_normal(
            "gradient",
            batch_size * block.output_shape(input).unwrap().element_count(),
            1e-4,
        ),
    ];
    modify_tensors(&mut tensors);
    let expected = run_forward_backward(&Reference, &spec, Precision::F32, &tensors);
    // bf16 is given its best case: exact sums, and results that are not rounded again.
    let rounded = tensors
        .clone()
        .map(|values| values.into_iter().map(|x| bf16::from_f32(x).to_f32()).collect());
    let bf16_errors = compute_relative_errors(
        &run_forward_backward(&Reference, &spec, Precision::F32, &rounded),
        &expected,
    );
    for cpu in create_cpu_per_isa() {
        let [f32_errors, mixed_errors] = [Precision::F32, Precision::Mixed].map(|p| {
            compute_relative_errors(&run_forward_backward(&cpu, &spec, p, &tensors), &expected)
        });
        let report = format!(
            "{name}, {}: f32 {}, mixed {}, bf16 {}",
            cpu.isa(),
            format_errors(f32_errors),
            format_errors(mixed_errors),
            format_errors(bf16_errors)
        );
        println!("{report}");
        assert!(f32_errors.iter().all(|&error| error < 1e-5), "{report}");
        assert!(
            mixed_errors
                .iter()
                .zip(bf16_errors)
                .all(|(&mixed_error, bf16_error)| mixed_error <= bf16_error),
            "{report}"
        );
    }
}

fn format_errors(errors: [f64; 3]) -> String {
    errors.map(|error| format!("{error:.1e}")).join("/")
}

fn apply_input_relu(tensors: &mut Tensors) {
    tensors[0].iter_mut().for_each(|value| *value = value.max(0.0));
}

/// Checks a convolution, and a linear layer with a batch large enough for `i16` GEMMs.
fn check_conv_and_linear(name: &str, modify_tensors: impl Fn(&mut Tensors)) {
    check_accuracy(name, build_conv_case(3, Shape::new(80, 19, 22), 72), &modify_tensors);
    let linear = Block::Linear { features: 150, window: None, relu: false };
    check_accuracy(&format!("{name}, linear"), (83, Shape::new(23, 3, 3), linear), modify_tensors);
}

#[test]
fn conv_with_many_tiles_is_accurate() {
    check_accuracy(
        "many tiles",
        build_conv_case(3, Shape::new(32, 107, 110), 32),
        apply_input_relu,
    );
}

#[test]
fn conv_with_many_channels_is_accurate() {
    check_accuracy(
        "512 channels",
        build_conv_case(2, Shape::new(512, 8, 12), 512),
        apply_input_relu,
    );
}

#[test]
fn conv_with_multiple_shared_chunks_is_accurate() {
    check_accuracy(
        "128 channels",
        build_conv_case(3, Shape::new(128, 40, 36), 128),
        apply_input_relu,
    );
}

#[test]
fn single_outlier_preserves_accuracy() {
    check_conv_and_linear("input outlier", |[input, ..]| input[5000] = 1.002e7);
    check_conv_and_linear("weight outlier", |[_, weights, _]| weights[6000] = 1.002e5);
    check_conv_and_linear("gradient outlier", |[.., gradient]| gradient[7000] = 3.007e3);
}

#[test]
fn small_gradients_preserve_accuracy() {
    check_conv_and_linear("1e-20", |[_, _, gradient]| {
        gradient.iter_mut().for_each(|value| *value *= 1e-16)
    });
}

#[test]
fn parallel_vectors_do_not_overflow() {
    let fill_constant =
        |tensors: &mut Tensors| tensors.iter_mut().for_each(|tensor| tensor.fill(1.003));
    check_accuracy("all equal", build_conv_case(8, Shape::new(256, 24, 20), 32), fill_constant);
    check_conv_and_linear("all equal, unaligned", fill_constant);
}

#[test]
fn i16_linear_preserves_zeros_and_propagates_nan() {
    let blocks = vec![Block::Linear { features: 70, window: None, relu: true }];
    let training = Some(TrainingSpec {
        input_gradient: true,
        keep_gradients: true,
        ..TrainingSpec::default()
    });
    let spec =
        Spec { input: Shape::flat(90), batch: 70, blocks, precision: Precision::Mixed, training };
    for cpu in create_cpu_per_isa() {
        let mut tensors =
            [vec![0.0; 70 * 90], sample_normal("weights", 70 * 90, 1.0), vec![0.0; 70 * 70]];
        assert!(
            run_forward_backward(&cpu, &spec, Precision::Mixed, &tensors)
                .concat()
                .iter()
                .all(|&value| value == 0.0)
        );
        tensors[0][69 * 90] = f32::NAN;
        let [outputs, ..] = run_forward_backward(&cpu, &spec, Precision::Mixed, &tensors);
        assert!(outputs[69 * 70..].iter().all(|value| value.is_nan()));
        assert!(outputs[..69 * 70].iter().all(|&value| value == 0.0));
    }
}
