//! Two registers as one vector, which extends narrower instruction sets to the kernels' width.

use super::{Mask, Simd};
use crate::memory::RawPtr;

#[derive(Clone, Copy)]
pub struct Doubled<H>(H, H);

macro_rules! forward_to_halves {
    ($($name:ident($($argument:ident),*);)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: Self),*) -> Self {
            Self(self.0.$name($($argument.0),*), self.1.$name($($argument.1),*))
        }
    )*};
}

macro_rules! impl_load_store {
    (loads: $($load:ident($src:ty)),*; stores: $($store:ident($dst:ty)),*) => {
        $(#[inline(always)]
        unsafe fn $load(src: RawPtr<$src>) -> Self {
            Self(H::$load(src), H::$load(src.at(H::WIDTH)))
        })*
        $(#[inline(always)]
        unsafe fn $store(self, dst: RawPtr<$dst>) {
            self.0.$store(dst);
            self.1.$store(dst.at(H::WIDTH));
        })*
    };
}

impl<H: Simd> Simd for Doubled<H> {
    const WIDTH: usize = 2 * H::WIDTH;
    type FullWidth = H::FullWidth;

    #[inline(always)]
    fn run_kernel<R>(kernel: impl FnOnce() -> R) -> R {
        H::run_kernel(kernel)
    }

    forward_to_halves! {
        add(other); sub(other); mul(other); div(other); mul_add(factor, addend); sqrt(); abs();
        max(other); max_or_nan(other); interleave_i16(high); dot_i16_pairs(other, sums);
        convert_i32_to_f32();
    }

    impl_load_store! { loads: load(f32), load_f16(u16); stores: store(f32), store_f16(u16) }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        let half = H::splat(value);
        Self(half, half)
    }

    #[inline(always)]
    fn cmp_nle(self, limit: Self) -> Mask {
        self.0.cmp_nle(limit.0) | self.1.cmp_nle(limit.1) << H::WIDTH
    }

    #[inline(always)]
    fn cmp_eq(self, other: Self) -> Mask {
        self.0.cmp_eq(other.0) | self.1.cmp_eq(other.1) << H::WIDTH
    }

    #[inline(always)]
    fn select_or_zero(self, mask: Mask) -> Self {
        Self(self.0.select_or_zero(mask), self.1.select_or_zero(mask >> H::WIDTH))
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        let ((a, b), (c, d)) = (self.0.zip(other.0), self.1.zip(other.1));
        (Self(a, b), Self(c, d))
    }

    #[inline(always)]
    fn pack_i16(self, second: Self) -> Self {
        Self(self.0.pack_i16(self.1), second.0.pack_i16(second.1))
    }
}
