//! Optimizers and learning-rate schedules with PyTorch's formulas and defaults.
//!
//! An [`Optimizer`] and a [`Schedule`] turn a step number into the [`Update`] that a backend
//! applies. The moments live in the backend's plan, so only [`Plateau`] has state to save.
//! [`ArrayState`] applies an [`Update`] to a single array on the host, without a plan.
//!
//! ```
//! use vgg_optim::{Curve, Optimizer, Schedule};
//!
//! let optimizer = Optimizer::sgd(0.1).with_momentum(0.9).with_weight_decay(5e-4);
//! let schedule = Schedule::from(Curve::StepDecay { every: 100, gamma: 0.5 });
//! optimizer.check()?;
//! schedule.check()?;
//! assert_eq!(schedule.update(&optimizer, 99).rate, 0.1);
//! assert_eq!(schedule.update(&optimizer, 100).rate, 0.05);
//! # Ok::<(), vgg_optim::Error>(())
//! ```

mod array_state;
mod one_cycle;
mod optimizer;
mod plateau;
mod schedule;

pub use array_state::{ArrayState, UpdateError};
pub use one_cycle::OneCycle;
pub use optimizer::Optimizer;
pub use plateau::Plateau;
pub use schedule::{Curve, Schedule};
pub use vgg_backend::{OptimizerAlgorithm, ParameterGroup, Update};

/// A hyperparameter is out of range.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{setting} must be {range}, but it is {value}")]
pub struct Error {
    /// The hyperparameter's name.
    pub setting: &'static str,
    /// A description of the valid range.
    pub range: &'static str,
    /// The actual value.
    pub value: f64,
}

/// The valid range of a hyperparameter. All exclude NaN and values that are infinite as an `f32`.
#[derive(Clone, Copy)]
enum ValidRange {
    NonNegative,
    Positive,
    Fraction,
}

impl ValidRange {
    fn check(self, setting: &'static str, value: f64) -> Result<(), Error> {
        let (is_valid, range) = match self {
            Self::NonNegative => (value >= 0.0, "finite and at least 0"),
            Self::Positive => (value as f32 > 0.0, "finite and above 0"),
            Self::Fraction => ((0.0..1.0).contains(&value), "at least 0 and below 1"),
        };
        let is_valid = is_valid && (value as f32).is_finite();
        if is_valid { Ok(()) } else { Err(Error { setting, range, value }) }
    }
}
