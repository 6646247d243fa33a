//! NEON. Every `unsafe` block here requires CPU support, which the parent module guarantees.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::aarch64::*;

use super::doubled::Doubled;
use super::{Mask, Simd, intrinsics};
use crate::memory::RawPtr;

#[derive(Clone, Copy)]
pub struct NeonF32x4(float32x4_t);

#[inline(always)]
fn lane_bits() -> uint32x4_t {
    unsafe { vld1q_u32([1, 2, 4, 8].as_ptr()) }
}

#[inline(always)]
fn to_bitmask(lanes: uint32x4_t) -> Mask {
    unsafe { vaddvq_u32(vandq_u32(lanes, lane_bits())) as Mask }
}

impl Simd for NeonF32x4 {
    const WIDTH: usize = 4;
    type FullWidth = Doubled<Doubled<Self>>;

    #[inline(never)]
    fn run_kernel<R>(kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    intrinsics! {
        add(other) = vaddq_f32;
        sub(other) = vsubq_f32;
        mul(other) = vmulq_f32;
        div(other) = vdivq_f32;
        max(other) = vmaxq_f32;
        max_or_nan(other) = vmaxq_f32;
        sqrt() = vsqrtq_f32;
        abs() = vabsq_f32;
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    unsafe fn load(src: RawPtr<f32>) -> Self {
        Self(vld1q_f32(src.as_mut_ptr()))
    }

    #[inline(always)]
    unsafe fn store(self, dst: RawPtr<f32>) {
        vst1q_f32(dst.as_mut_ptr(), self.0);
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(unsafe { vfmaq_f32(addend.0, self.0, factor.0) })
    }

    #[inline(always)]
    fn cmp_nle(self, limit: Self) -> Mask {
        to_bitmask(unsafe { vmvnq_u32(vcleq_f32(self.0, limit.0)) })
    }

    #[inline(always)]
    fn cmp_eq(self, other: Self) -> Mask {
        to_bitmask(unsafe { vceqq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn select_or_zero(self, mask: Mask) -> Self {
        unsafe {
            let lane_mask = vtstq_u32(vdupq_n_u32(mask.into()), lane_bits());
            Self(vreinterpretq_f32_u32(vandq_u32(vreinterpretq_u32_f32(self.0), lane_mask)))
        }
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe { (Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))) }
    }
}
