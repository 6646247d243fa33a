use vgg_random::Key;

use super::runner::{Record, Storage};
use super::scenario;
use super::test_case::{DataPattern, TestCase};
use crate::reference::RoundingPerturbation;
use crate::{Backend, Precision, Reference};

/// The tie margin of each perturbed reference run, in units of the rounding error. The error bound
/// is the maximum over the runs. The widest margin exceeds four standard deviations of a layer's
/// error, and the narrower ones separate two flipped comparisons whose effects cancel.
const TIE_MARGINS: [f64; 16] =
    [8.0, -8.0, 4.0, -4.0, 2.0, -2.0, 1.0, -1.0, 0.5, -0.5, 0.2, -0.2, 0.0, 0.0, 0.0, 0.0];
/// The number of repetitions of the runs, each with different perturbations. A flipped comparison
/// in one step changes the next step's weights, so a few runs sample only some of the outcomes.
const REPETITION_COUNT: usize = 4;
/// The relative error allowed for a parameter's own rounding, over a few updates.
const PARAMETER_TOLERANCE: f64 = 1e-6;

/// The relative error allowed for each rounding. A layer has three: input, weights and result.
fn select_rounding_error(test_case: &TestCase) -> f64 {
    match test_case.spec.precision {
        // Sequential summation of thousands of equal terms, as on a GPU, has a biased rounding
        // error.
        Precision::F32 if matches!(test_case.data, DataPattern::Aligned(_)) => 4e-5,
        // Winograd transforms amplify the 3e-8 error of one `f32` rounding about 100 times.
        Precision::F32 => 6e-6,
        // The root mean square of the error of rounding to bf16's 8 bits.
        Precision::Mixed => 1.66e-3,
    }
}

/// Runs `test_case` on `backend` and on the reference, and returns the first mismatch as an error.
pub(super) fn compare_with_reference(
    test_case: &TestCase,
    backend: &dyn Backend,
) -> Result<(), String> {
    let run = |spec, backend: &dyn Backend| {
        scenario::run(test_case, spec, backend).map_err(|e| e.to_string())
    };
    let actual = run(test_case.spec_under_test(), backend)?;
    let expected = run(test_case.spec.clone(), &Reference)?;
    let relative_error = select_rounding_error(test_case);
    let mut bounds: Vec<f64> =
        expected.iter().map(|record| compute_min_bound(record, relative_error)).collect();
    let find_first_mismatch = |bounds: &[f64]| {
        let mut results = actual.iter().zip(&expected).zip(bounds);
        results.find_map(|((actual, expected), &bound)| describe_mismatch(actual, expected, bound))
    };
    // Bounds only increase, so the remaining runs are skipped once every result is within its
    // bound.
    for (index, margin_factor) in (0..).zip(TIE_MARGINS.repeat(REPETITION_COUNT)) {
        if find_first_mismatch(&bounds).is_none() {
            return Ok(());
        }
        let tie_margin = relative_error * margin_factor;
        let perturbed = run(
            test_case.spec.clone(),
            &RoundingPerturbation { key: Key::new(index), relative_error, tie_margin },
        )?;
        for ((bound, perturbed), expected) in bounds.iter_mut().zip(&perturbed).zip(&expected) {
            if !matches!(expected.storage, Storage::Exact) {
                *bound = bound.max(compute_rms_error(perturbed, expected));
            }
        }
    }
    find_first_mismatch(&bounds).map_or(Ok(()), Err)
}

fn compute_min_bound(record: &Record, rounding_error: f64) -> f64 {
    compute_rms(record)
        * match record.storage {
            Storage::Exact => 0.0,
            Storage::Parameter => PARAMETER_TOLERANCE,
            Storage::Activation => 1.5 * rounding_error,
        }
}

fn describe_mismatch(actual: &Record, expected: &Record, bound: f64) -> Option<String> {
    // Errors are random, so their mean over few elements has a high variance.
    let tolerance = bound * (1.2 + 12.0 / (expected.values.len().max(1) as f64).sqrt());
    let error = compute_rms_error(actual, expected);
    if error <= tolerance {
        return None;
    }
    let pairs = actual.values.iter().zip(&expected.values).enumerate();
    let abs_difference = |(_, (a, b)): &(usize, (&f32, &f32))| (*a - *b).abs();
    let (index, (actual_value, expected_value)) =
        pairs.max_by(|a, b| abs_difference(a).total_cmp(&abs_difference(b)))?;
    Some(format!(
        "{}: the RMS error is {error:.2e}, above the tolerance of {tolerance:.2e}, over {} \
         elements of RMS {:.2e}; element {index} is {actual_value:e}, expected {expected_value:e}",
        expected.name,
        expected.values.len(),
        compute_rms(expected),
    ))
}

fn compute_rms(record: &Record) -> f64 {
    root_mean_square(record.values.iter().map(|&value| value.into()))
}

fn compute_rms_error(a: &Record, b: &Record) -> f64 {
    root_mean_square(a.values.iter().zip(&b.values).map(|(&a, &b)| f64::from(a) - f64::from(b)))
}

fn root_mean_square(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let element_count = values.len().max(1) as f64;
    (values.map(|value| value * value).sum::<f64>() / element_count).sqrt()
}
