use std::fmt;

use serde::{Deserialize, Serialize};

/// The shape of one sample. A flat vector of `n` features is `n × 1 × 1`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Shape {
    /// Channels, or features.
    pub channels: usize,
    /// Rows.
    pub height: usize,
    /// Columns.
    pub width: usize,
}

impl Shape {
    /// An image or a feature map.
    pub const fn new(channels: usize, height: usize, width: usize) -> Self {
        Self { channels, height, width }
    }

    /// A vector of features.
    pub const fn flat(features: usize) -> Self {
        Self::new(features, 1, 1)
    }

    /// The element count of one channel. Saturates, so that an overflowing size fails a limit
    /// check.
    pub const fn area(self) -> usize {
        self.height.saturating_mul(self.width)
    }

    /// The element count of one sample. Saturates like [`Shape::area`].
    pub const fn element_count(self) -> usize {
        self.channels.saturating_mul(self.area())
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}×{}×{}", self.channels, self.height, self.width))
    }
}
