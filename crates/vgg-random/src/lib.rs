//! Counter-based random numbers.
//!
//! A value is a pure function of a [`Key`] and an index, so a result cannot depend on the thread
//! count, the device or a resume. The function is SplitMix64, which a GPU kernel can reproduce.
//!
//! ```
//! use vgg_random::Key;
//!
//! let (seed, epoch, sample) = (7, 2, 1234);
//! let key = Key::new(seed).named("flip").at(epoch).at(sample);
//! assert_eq!(key.uniform(0), key.uniform(0));
//! assert_ne!(key.uniform(0), key.uniform(1));
//! ```

/// Identifies one unbounded stream of random values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u64);

impl Key {
    /// The root key of a seed.
    pub const fn new(seed: u64) -> Self {
        Self(seed).at(0)
    }

    /// An independent key for a step, an epoch, a sample or a layer.
    #[inline]
    pub const fn at(self, index: u64) -> Self {
        Self(self.bits(index))
    }

    /// An independent key for the stream named `name`.
    pub fn named(self, name: &str) -> Self {
        name.bytes().fold(self.at(u64::MAX), |key, byte| key.at(byte.into()))
    }

    /// The key's state, for a kernel that reimplements [`Key::bits`].
    pub const fn state(self) -> u64 {
        self.0
    }

    /// 64 random bits.
    #[inline]
    pub const fn bits(self, index: u64) -> u64 {
        let z = self.0.wrapping_add(index.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    }

    /// A uniform value in `0..1`.
    #[inline]
    pub const fn uniform(self, index: u64) -> f32 {
        to_unit_interval(self.bits(index))
    }

    /// A uniform integer in `0..bound`.
    #[inline]
    pub const fn uniform_below(self, index: u64, bound: usize) -> usize {
        ((self.bits(index) as u128 * bound as u128) >> 64) as usize
    }

    /// A standard normal value, by the Box-Muller transform.
    #[inline]
    pub fn normal(self, index: u64) -> f32 {
        let bits = self.bits(index);
        let radius = (-2.0 * (1.0 - to_unit_interval(bits)).ln()).sqrt();
        radius * (std::f32::consts::TAU * to_unit_interval(bits << 32)).cos()
    }

    /// Permutes `items` uniformly at random (Fisher-Yates).
    pub fn shuffle<T>(self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, self.uniform_below(last as u64, last + 1));
        }
    }
}

/// Maps the 24 most significant bits to `0..1`.
#[inline]
const fn to_unit_interval(bits: u64) -> f32 {
    (bits >> 40) as u32 as f32 / (1 << 24) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_match_splitmix64() {
        assert_eq!(Key(0).bits(0), 0xe220_a839_7b1d_cdaf);
        assert_eq!(Key(0).bits(1), 0x6e78_9e6a_a1b9_65f4);
    }

    #[test]
    fn sample_moments_match_distributions() {
        let key = Key::new(1);
        let mean =
            |f: &dyn Fn(u64) -> f32| (0..100_000).map(|i| f64::from(f(i))).sum::<f64>() / 1e5;
        assert!((mean(&|i| key.uniform(i)) - 0.5).abs() < 0.004);
        assert!(mean(&|i| key.normal(i)).abs() < 0.013);
        assert!((mean(&|i| key.normal(i).powi(2)) - 1.0).abs() < 0.02);
    }

    #[test]
    fn shuffle_is_uniform_over_permutations() {
        let mut counts = std::collections::HashMap::new();
        for seed in 0..6000 {
            let mut items = [0, 1, 2];
            Key::new(seed).shuffle(&mut items);
            *counts.entry(items).or_insert(0) += 1;
        }
        assert_eq!(counts.len(), 6);
        assert!(counts.values().all(|count| (880..1120).contains(count)), "{counts:?}");
    }
}
