//! AVX2. Every `unsafe` block here requires CPU support, which the parent module guarantees.
#![allow(clippy::undocumented_unsafe_blocks)]

use std::arch::x86_64::*;

use super::doubled::Doubled;
use super::{Mask, Simd, intrinsics};
use crate::memory::RawPtr;

#[derive(Clone, Copy)]
pub struct Ymm<const VNNI: bool>(__m256);

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
fn run_kernel<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c,avxvnni")]
fn run_kernel_vnni<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// A lookup table from 8-bit masks to lane masks. One load is cheaper than expanding the bits.
#[repr(align(32))]
struct MaskTable([[u32; 8]; 256]);

static MASK_TABLE: MaskTable = {
    let (mut table, mut bit) = ([[0; 8]; 256], 0);
    while bit < 256 * 8 {
        if (bit / 8) >> (bit % 8) & 1 == 1 {
            table[bit / 8][bit % 8] = u32::MAX;
        }
        bit += 1;
    }
    MaskTable(table)
};

impl<const VNNI: bool> Simd for Ymm<VNNI> {
    const WIDTH: usize = 8;
    type FullWidth = Doubled<Self>;

    #[inline(always)]
    fn run_kernel<R>(kernel: impl FnOnce() -> R) -> R {
        unsafe { if VNNI { run_kernel_vnni(kernel) } else { run_kernel(kernel) } }
    }

    intrinsics! {
        add(other) = _mm256_add_ps;
        sub(other) = _mm256_sub_ps;
        mul(other) = _mm256_mul_ps;
        div(other) = _mm256_div_ps;
        max(other) = _mm256_max_ps;
        mul_add(factor, addend) = _mm256_fmadd_ps;
        sqrt() = _mm256_sqrt_ps;
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    unsafe fn load(src: RawPtr<f32>) -> Self {
        Self(_mm256_loadu_ps(src.as_mut_ptr()))
    }

    #[inline(always)]
    unsafe fn store(self, dst: RawPtr<f32>) {
        _mm256_storeu_ps(dst.as_mut_ptr(), self.0);
    }

    #[inline(always)]
    fn abs(self) -> Self {
        Self(unsafe { _mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0) })
    }

    #[inline(always)]
    fn max_or_nan(self, other: Self) -> Self {
        // A true comparison is all ones, which is a NaN.
        unsafe {
            Self(_mm256_or_ps(self.max(other).0, _mm256_cmp_ps::<_CMP_UNORD_Q>(self.0, other.0)))
        }
    }

    #[inline(always)]
    fn cmp_nle(self, limit: Self) -> Mask {
        unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_NLE_UQ>(self.0, limit.0)) as Mask }
    }

    #[inline(always)]
    fn cmp_eq(self, other: Self) -> Mask {
        unsafe { _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_EQ_OQ>(self.0, other.0)) as Mask }
    }

    #[inline(always)]
    fn select_or_zero(self, mask: Mask) -> Self {
        let lanes = &MASK_TABLE.0[usize::from(mask as u8)];
        Self(unsafe { _mm256_and_ps(self.0, _mm256_loadu_ps(lanes.as_ptr().cast())) })
    }

    #[inline(always)]
    fn zip(self, other: Self) -> (Self, Self) {
        unsafe {
            let low = _mm256_unpacklo_ps(self.0, other.0);
            let high = _mm256_unpackhi_ps(self.0, other.0);
            (
                Self(_mm256_permute2f128_ps::<0x20>(low, high)),
                Self(_mm256_permute2f128_ps::<0x31>(low, high)),
            )
        }
    }

    #[inline(always)]
    unsafe fn load_f16(src: RawPtr<u16>) -> Self {
        Self(_mm256_cvtph_ps(_mm_loadu_si128(src.as_mut_ptr().cast())))
    }

    #[inline(always)]
    unsafe fn store_f16(self, dst: RawPtr<u16>) {
        _mm_storeu_si128(
            dst.as_mut_ptr().cast(),
            _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0),
        );
    }

    #[inline(always)]
    fn pack_i16(self, second: Self) -> Self {
        unsafe {
            let low_half = _mm256_set1_epi32(0xffff);
            let first = _mm256_and_si256(_mm256_castps_si256(self.0), low_half);
            let second = _mm256_and_si256(_mm256_castps_si256(second.0), low_half);
            let packed = _mm256_packus_epi32(first, second);
            Self(_mm256_castsi256_ps(_mm256_permute4x64_epi64::<0b1101_1000>(packed)))
        }
    }

    #[inline(always)]
    fn interleave_i16(self, high: Self) -> Self {
        unsafe {
            let high = _mm256_slli_epi32::<16>(_mm256_castps_si256(high.0));
            Self(_mm256_castsi256_ps(_mm256_blend_epi16::<0xaa>(_mm256_castps_si256(self.0), high)))
        }
    }

    #[inline(always)]
    fn dot_i16_pairs(self, other: Self, sums: Self) -> Self {
        unsafe {
            let (a, b) = (_mm256_castps_si256(self.0), _mm256_castps_si256(other.0));
            let sums = _mm256_castps_si256(sums.0);
            Self(_mm256_castsi256_ps(if VNNI {
                // No sum saturates, but the compiler splits the wrapping form into two instructions.
                _mm256_dpwssds_avx_epi32(sums, a, b)
            } else {
                _mm256_add_epi32(sums, _mm256_madd_epi16(a, b))
            }))
        }
    }

    #[inline(always)]
    fn convert_i32_to_f32(self) -> Self {
        Self(unsafe { _mm256_cvtepi32_ps(_mm256_castps_si256(self.0)) })
    }
}
