//! Benchmarks a linear layer's single-threaded forward pass against `matrixmultiply` on the same
//! GEMM.

use std::time::{Duration, Instant};

use ndarray::{Array2, linalg::general_mat_mul};
use vgg_backend::{Block, Field, Pass, Plan, Precision, Role, Shape, Slot, Spec};

fn measure_duration(mut operation: impl FnMut()) -> Duration {
    let start = Instant::now();
    operation();
    start.elapsed()
}

fn main() -> Result<(), vgg_backend::Error> {
    let cpu = vgg_cpu::Cpu::new(Some(1))?;
    for (batch_size, input_count, feature_count) in
        [(1, 4096, 4096), (16, 4096, 4096), (128, 4096, 4096), (128, 1152, 256)]
    {
        let x = vec![1.0; batch_size * input_count];
        let weights = vec![0.5; feature_count * input_count];
        let blocks = vec![Block::Linear { features: feature_count, window: None, relu: false }];
        let spec = Spec {
            input: Shape::flat(input_count),
            batch: batch_size,
            blocks,
            precision: Precision::F32,
            training: None,
        };
        let mut plan = Plan::new(&cpu, spec)?;
        let mut output = vec![0.0; batch_size * feature_count];
        plan.write(Slot { block: 0, role: Role::Weight }, Field::Value, &weights)?;
        // ndarray's `general_mat_mul` calls matrixmultiply.
        let a = Array2::from_elem((batch_size, input_count), 1.0_f32);
        let b = Array2::from_elem((input_count, feature_count), 0.5);
        let mut c = Array2::zeros((batch_size, feature_count));
        let (mut vgg_time, mut matrixmultiply_time) = (Duration::MAX, Duration::MAX);
        for _ in 0..15 {
            vgg_time = vgg_time.min(measure_duration(|| {
                plan.forward(&x, Pass::Predict, &mut output)
                    .expect("the buffer lengths match the spec")
            }));
            matrixmultiply_time = matrixmultiply_time
                .min(measure_duration(|| general_mat_mul(1.0, &a, &b, 0.0, &mut c)));
        }
        let ratio = matrixmultiply_time.as_secs_f64() / vgg_time.as_secs_f64();
        println!(
            "{batch_size:3} × {input_count} × {feature_count}: {vgg_time:.2?}, \
             matrixmultiply {matrixmultiply_time:.2?}, {ratio:.2}×"
        );
    }
    Ok(())
}
