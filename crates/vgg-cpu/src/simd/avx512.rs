//! AVX-512. Every `unsafe` block here requires CPU support, which the parent module guarantees.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::x86_64::*;

use super::{Mask, Simd, intrinsics};
use crate::memory::RawPtr;

#[derive(Clone, Copy)]
pub struct Zmm<const VNNI: bool>(__m512);

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn run_kernel<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
fn run_kernel_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Indices of 16-bit words: `lane × step` and that plus `offset`, for each 32-bit lane.
const fn word_indices(stride: u32, offset: u32) -> [u32; 16] {
    let (mut indices, mut lane) = ([0; 16], 0);
    while lane < 16 {
        indices[lane as usize] = (lane * stride) | (lane * stride + offset) << 16;
        lane += 1;
    }
    indices
}

impl<const VNNI: bool> Zmm<VNNI> {
    #[inline(always)]
    fn permute_words(self, other: Self, indices: [u32; 16]) -> Self {
        unsafe {
            let (a, b) = (_mm512_castps_si512(self.0), _mm512_castps_si512(other.0));
            let indices = _mm512_loadu_si512(indices.as_ptr().cast());
            Self(_mm512_castsi512_ps(_mm512_permutex2var_epi16(a, indices, b)))
        }
    }
}

impl<const VNNI: bool> Simd for Zmm<VNNI> {
    const WIDTH: usize = 16;
    type FullWidth = Self;

    #[inline(always)]
    fn run_kernel<R>(kernel: impl FnOnce() -> R) -> R {
        unsafe { if VNNI { run_kernel_vnni(kernel) } else { run_kernel(kernel) } }
    }

    intrinsics! {
        add(other) = _mm512_add_ps;
        sub(other) = _mm512_sub_ps;
        mul(other) = _mm512_mul_ps;
        div(other) = _mm512_div_ps;
        max(other) = _mm512_max_ps;
        mul_add(factor, addend) = _mm512_fmadd_ps;
        sqrt() = _mm512_sqrt_ps;
        abs() = _mm512_abs_ps;
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load(src: RawPtr<f32>) -> Self {
        Self(_mm512_loadu_ps(src.as_mut_ptr()))
    }

    #[inline(always)]
    unsafe fn store(self, dst: RawPtr<f32>) {
        _mm512_storeu_ps(dst.as_mut_ptr(), self.0);
    }

    #[inline(always)]
    fn max_or_nan(self, other: Self) -> Self {
        // The instruction already returns its second operand if that is NaN.
        Self(unsafe { _mm512_mask_max_ps(self.0, self.cmp_eq(self), self.0, other.0) })
    }

    #[inline(always)]
    fn cmp_nle(self, limit: Self) -> Mask {
        unsafe { _mm512_cmp_ps_mask::<_CMP_NLE_UQ>(self.0, limit.0) }
    }

    #[inline(always)]
    fn cmp_eq(self, other: Self) -> Mask {
        unsafe { _mm512_cmp_ps_mask::<_CMP_EQ_OQ>(self.0, other.0) }
    }

    #[inline(always)]
    fn select_or_zero(self, mask: Mask) -> Self {
        Self(unsafe { _mm512_maskz_mov_ps(mask, self.0) })
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            (
                Self(_mm512_permutex2var_ps(self.0, low, other.0)),
                Self(_mm512_permutex2var_ps(self.0, high, other.0)),
            )
        }
    }

    #[inline(always)]
    fn max_abs(self, values: Self) -> Self {
        const LARGER_MAGNITUDE: i32 = 0b1011;
        Self(unsafe { _mm512_range_ps::<LARGER_MAGNITUDE>(self.0, values.0) })
    }

    #[inline(always)]
    unsafe fn load_f16(src: RawPtr<u16>) -> Self {
        Self(_mm512_cvt_roundph_ps::<_MM_FROUND_CUR_DIRECTION>(_mm256_loadu_si256(
            src.as_mut_ptr().cast(),
        )))
    }

    #[inline(always)]
    unsafe fn store_f16(self, dst: RawPtr<u16>) {
        let halves = _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0);
        _mm256_storeu_si256(dst.as_mut_ptr().cast(), halves);
    }

    #[inline(always)]
    fn pack_i16(self, second: Self) -> Self {
        self.permute_words(second, const { word_indices(4, 2) })
    }

    #[inline(always)]
    fn interleave_i16(self, high: Self) -> Self {
        self.permute_words(high, const { word_indices(2, 32) })
    }

    #[inline(always)]
    fn dot_i16_pairs(self, other: Self, sums: Self) -> Self {
        unsafe {
            let (a, b) = (_mm512_castps_si512(self.0), _mm512_castps_si512(other.0));
            let sums = _mm512_castps_si512(sums.0);
            Self(_mm512_castsi512_ps(if VNNI {
                // No sum saturates, but the compiler splits the wrapping form into two instructions.
                _mm512_dpwssds_epi32(sums, a, b)
            } else {
                _mm512_add_epi32(sums, _mm512_madd_epi16(a, b))
            }))
        }
    }

    #[inline(always)]
    fn convert_i32_to_f32(self) -> Self {
        Self(unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(self.0)) })
    }
}
