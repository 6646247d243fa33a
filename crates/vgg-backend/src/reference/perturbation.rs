use ndarray::{ArrayView2, CowArray, Ix2};
use vgg_random::Key;

use super::{BackwardFn, FeatureMap};

/// Simulates a lower-precision number format, so that the conformance suite can measure the
/// sensitivity of each result to rounding.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RoundingPerturbation {
    /// Determines each error's sign.
    pub key: Key,
    /// The relative error of each stored value.
    pub relative_error: f64,
    /// The [`RoundingPerturbation::compute_tie_margin`] of block 0, relative to the root mean
    /// square of its activations.
    pub tie_margin: f64,
}

impl RoundingPerturbation {
    /// Exact arithmetic.
    pub const NONE: Self = Self { key: Key::new(0), relative_error: 0.0, tie_margin: 0.0 };

    /// Equal values get equal errors, as with real rounding.
    fn perturb_value(self, value: f64) -> f64 {
        let rounds_up = self.key.bits(value.to_bits()) & 1 == 0;
        value * (1.0 + if rounds_up { self.relative_error } else { -self.relative_error })
    }

    pub(super) fn perturb_map(self, feature_map: FeatureMap) -> FeatureMap {
        if self.relative_error == 0.0 {
            feature_map
        } else {
            feature_map.mapv_into(|value| self.perturb_value(value))
        }
    }

    pub(super) fn perturb_matrix(self, matrix: ArrayView2<'_, f64>) -> CowArray<'_, f64, Ix2> {
        if self.relative_error == 0.0 {
            matrix.into()
        } else {
            matrix.mapv(|v| self.perturb_value(v)).into()
        }
    }

    /// Perturbs an operation's output and its input gradient.
    pub(super) fn perturb_operation(
        self,
        (output, backward): (FeatureMap, BackwardFn),
    ) -> (FeatureMap, BackwardFn) {
        (
            self.perturb_map(output),
            Box::new(move |gradient, tensors| self.perturb_map(backward(gradient, tensors))),
        )
    }

    /// The margin within which a ReLU or max pool comparison counts as a tie. Its sign resolves
    /// every such tie in the backward pass, so runs with both signs bound the effect of a flipped
    /// comparison. It grows with `block`, as the accumulated error does.
    pub(super) fn compute_tie_margin(self, feature_map: &FeatureMap, block: usize) -> f64 {
        if self.tie_margin == 0.0 {
            return 0.0;
        }
        self.tie_margin * (block + 1) as f64 * feature_map.pow2().mean().unwrap_or_default().sqrt()
    }
}
