//! Portable arrays, which the compiler auto-vectorizes for the target's baseline features.

use super::doubled::Doubled;
use super::{Mask, Simd};
use crate::memory::RawPtr;

#[derive(Clone, Copy)]
pub struct PortableF32x4([f32; 4]);

impl PortableF32x4 {
    #[inline]
    fn map_lanes(self, other: Self, f: impl Fn(f32, f32) -> f32) -> Self {
        let (a, b) = (self.0, other.0);
        Self([f(a[0], b[0]), f(a[1], b[1]), f(a[2], b[2]), f(a[3], b[3])])
    }

    #[inline]
    fn compare_lanes(self, other: Self, f: impl Fn(f32, f32) -> bool) -> Mask {
        (0..4).fold(0, |mask, lane| mask | Mask::from(f(self.0[lane], other.0[lane])) << lane)
    }
}

macro_rules! lanewise {
    ($($name:ident($($other:ident)?) = $f:expr;)*) => {$(
        #[inline]
        fn $name(self, $($other: Self)?) -> Self {
            self.map_lanes(($($other,)? self,).0, $f)
        }
    )*};
}

impl Simd for PortableF32x4 {
    const WIDTH: usize = 4;
    type FullWidth = Doubled<Doubled<Self>>;

    #[inline(never)]
    fn run_kernel<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    lanewise! {
        add(other) = |a, b| a + b;
        sub(other) = |a, b| a - b;
        mul(other) = |a, b| a * b;
        div(other) = |a, b| a / b;
        max(other) = |a, b| if a > b { a } else { b };
        max_or_nan(other) = |a, b| if a > b || a.is_nan() { a } else { b };
        sqrt() = |a, _| a.sqrt();
        abs() = |a, _| a.abs();
    }

    #[inline]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline]
    unsafe fn load(src: RawPtr<f32>) -> Self {
        Self(src.cast().read())
    }

    #[inline]
    unsafe fn store(self, dst: RawPtr<f32>) {
        dst.cast().write(self.0);
    }

    /// Rounds twice: without an FMA instruction, a fused multiply-add is a slow library call.
    #[inline]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.mul(factor).add(addend)
    }

    #[inline]
    fn cmp_nle(self, limit: Self) -> Mask {
        self.compare_lanes(limit, |a, b| a <= b) ^ 0xf
    }

    #[inline]
    fn cmp_eq(self, other: Self) -> Mask {
        self.compare_lanes(other, |a, b| a == b)
    }

    #[inline]
    fn select_or_zero(self, mask: Mask) -> Self {
        Self(std::array::from_fn(|lane| if mask >> lane & 1 == 1 { self.0[lane] } else { 0.0 }))
    }

    #[inline]
    fn zip(self, other: Self) -> (Self, Self) {
        let (a, b) = (self.0, other.0);
        (Self([a[0], b[0], a[1], b[1]]), Self([a[2], b[2], a[3], b[3]]))
    }
}
