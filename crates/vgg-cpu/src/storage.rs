//! The element types that activations are stored in.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use bytemuck::Pod;

use crate::memory::RawPtr;
use crate::simd::Simd;

/// The bits of an IEEE half-precision number.
pub type Half = u16;

/// A tensor's values are its stored elements times a per-tensor power of two, its scale.
pub trait Storage: Pod + Send + Sync {
    /// Whether elements are f16, which requires a scale and enables `i16` GEMMs.
    const IS_F16: bool;

    unsafe fn load<V: Simd>(src: RawPtr<Self>) -> V;
    unsafe fn store<V: Simd>(values: V, dst: RawPtr<Self>);

    /// Returns the scale for magnitudes up to `bound`. It leaves f16 a factor of two of headroom
    /// for rounding, and 29 binades below `bound` at full precision.
    fn choose_scale(bound: f64) -> f32 {
        if !Self::IS_F16 || !bound.is_normal() {
            return 1.0;
        }
        (bound.log2().ceil() - 15.0).clamp(-126.0, 112.0).exp2() as f32
    }
}

impl Storage for f32 {
    const IS_F16: bool = false;

    #[inline(always)]
    unsafe fn load<V: Simd>(src: RawPtr<Self>) -> V {
        V::load(src)
    }

    #[inline(always)]
    unsafe fn store<V: Simd>(values: V, dst: RawPtr<Self>) {
        values.store(dst);
    }
}

impl Storage for Half {
    const IS_F16: bool = true;

    #[inline(always)]
    unsafe fn load<V: Simd>(src: RawPtr<Self>) -> V {
        V::load_f16(src)
    }

    #[inline(always)]
    unsafe fn store<V: Simd>(values: V, dst: RawPtr<Self>) {
        values.store_f16(dst);
    }
}

/// The maximum absolute value reported by any task, updated atomically.
#[derive(Default)]
pub struct AbsMax(AtomicU32);

impl AbsMax {
    #[inline]
    pub fn update(&self, magnitude: f32) {
        if magnitude.to_bits() > self.0.load(Relaxed) {
            self.0.fetch_max(magnitude.to_bits(), Relaxed);
        }
    }

    pub fn get(&self) -> f64 {
        f32::from_bits(self.0.load(Relaxed)).into()
    }
}

/// Returns the maximum absolute value in `values`. Comparing bit patterns lets the loop vectorize.
#[inline(always)]
pub fn compute_abs_max(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |max_bits, value| max_bits.max(value.abs().to_bits())))
}

/// Converts `value` to a finite `f32`, so that multiplying it by zero cannot produce a NaN.
pub fn to_finite_f32(value: f64) -> f32 {
    value.clamp(f32::MIN.into(), f32::MAX.into()) as f32
}
