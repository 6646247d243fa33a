//! Tensor maps: the descriptors of Hopper's Tensor Memory Accelerator (TMA).

use cudarc::driver::sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
use cudarc::driver::sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
use cudarc::driver::sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE;
use cudarc::driver::sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
use cudarc::driver::sys::CUtensorMapSwizzle::*;
use vgg_backend::Result;

use super::Pointer;
use super::api::{Driver, call};

/// A bf16 array, with its innermost dimension first. All sizes are in elements.
#[derive(Clone, Copy, Debug)]
pub struct TensorMap {
    pub start: Pointer,
    pub dims: [usize; 4],
    /// The strides of all but the first dimension.
    pub strides: [usize; 3],
    /// The box that one copy loads. Its rows, of 16, 32 or 64 elements, are swizzled.
    pub box_dims: [usize; 4],
}

/// A `CUtensorMap`, with the alignment that CUDA 13 requires.
#[repr(C, align(128))]
pub(super) struct EncodedTensorMap([u64; 16]);

impl TensorMap {
    pub(super) fn encode(&self, driver: &Driver) -> Result<EncodedTensorMap> {
        let dims = self.dims.map(|length| length as u64);
        let strides = self.strides.map(|values| 2 * values as u64);
        let (box_dims, element_strides) = (self.box_dims.map(|length| length as u32), [1_u32; 4]);
        let swizzle = match box_dims[0] {
            16 => CU_TENSOR_MAP_SWIZZLE_32B,
            32 => CU_TENSOR_MAP_SWIZZLE_64B,
            _ => CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let mut encoded = EncodedTensorMap([0; 16]);
        // SAFETY: the call reads arrays of the lengths that rank 4 implies, and writes 128 bytes to
        // `encoded`.
        unsafe {
            call!(
                driver,
                cuTensorMapEncodeTiled(
                    (&raw mut encoded).cast(),
                    CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                    4,
                    self.start.raw(),
                    dims.as_ptr(),
                    strides.as_ptr(),
                    box_dims.as_ptr(),
                    element_strides.as_ptr(),
                    CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzle,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
                )
            )
        }?;
        Ok(encoded)
    }
}
