use serde::{Deserialize, Serialize};

use crate::{Error, ValidRange};

/// PyTorch's `ReduceLROnPlateau`, without its `eps` rule that skips a reduction of less than 1e-8.
/// It includes its mutable state, so a checkpoint serializes the whole struct.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plateau {
    /// Multiplies the learning rate at each reduction.
    pub gamma: f64,
    /// The number of observations without improvement that are allowed before a reduction.
    pub patience: u64,
    /// The relative change that counts as an improvement.
    pub threshold: f64,
    /// True for an accuracy, and false for a loss.
    pub higher_is_better: bool,
    /// The best observation so far.
    pub best: Option<f64>,
    /// The number of observations since the last improvement or reduction.
    #[serde(rename = "waited")]
    pub bad_epoch_count: u64,
    /// The number of reductions so far.
    #[serde(rename = "cuts")]
    pub reduction_count: u64,
}

impl Default for Plateau {
    fn default() -> Self {
        Self {
            gamma: 0.1,
            patience: 10,
            threshold: 1e-4,
            higher_is_better: false,
            best: None,
            bad_epoch_count: 0,
            reduction_count: 0,
        }
    }
}

impl Plateau {
    /// Records an epoch's validation metric.
    pub fn observe(&mut self, metric: f64) {
        let improves_on = |best: f64| match self.higher_is_better {
            true => metric > best * (1.0 + self.threshold),
            false => metric < best * (1.0 - self.threshold),
        };
        if metric.is_finite() && self.best.is_none_or(improves_on) {
            (self.best, self.bad_epoch_count) = (Some(metric), 0);
        } else if self.bad_epoch_count < self.patience {
            self.bad_epoch_count += 1;
        } else {
            (self.reduction_count, self.bad_epoch_count) = (self.reduction_count + 1, 0);
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        ValidRange::Positive.check("gamma", self.gamma)?;
        ValidRange::Fraction.check("gamma", self.gamma)?;
        ValidRange::Fraction.check("the plateau threshold", self.threshold)
    }
}
