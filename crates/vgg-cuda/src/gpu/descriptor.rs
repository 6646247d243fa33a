//! The descriptors of cuDNN's graph API. A value's Rust type selects its cuDNN attribute type.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::cudnn::sys::cudnnBackendAttributeType_t::*;
use cudarc::cudnn::sys::{
    cudnnBackendAttributeName_t as Name, cudnnBackendAttributeType_t as Type,
    cudnnBackendDescriptorType_t as Kind, cudnnBackendHeurMode_t, cudnnConvolutionMode_t,
    cudnnDataType_t, cudnnHandle_t,
};
use vgg_backend::Result;

use super::api::call;
use super::device::OwnedHandle;
use super::{Gpu, Pointer};

/// A type with the layout of one of cuDNN's attribute types.
pub trait Attribute: Copy {
    const TYPE: Type;
}

macro_rules! attributes {
    ($($type:ty => $name:ident),*) => {
        $(impl Attribute for $type { const TYPE: Type = $name; })*
    };
}

attributes! {
    i64 => CUDNN_TYPE_INT64,
    f32 => CUDNN_TYPE_FLOAT,
    Pointer => CUDNN_TYPE_VOID_PTR,
    *mut c_void => CUDNN_TYPE_BACKEND_DESCRIPTOR,
    cudnnHandle_t => CUDNN_TYPE_HANDLE,
    cudnnDataType_t => CUDNN_TYPE_DATA_TYPE,
    cudnnConvolutionMode_t => CUDNN_TYPE_CONVOLUTION_MODE,
    cudnnBackendHeurMode_t => CUDNN_TYPE_HEUR_MODE
}

/// A backend descriptor, which keeps the descriptors that it references alive.
pub struct Descriptor {
    handle: OwnedHandle<*mut c_void>,
    children: Vec<Arc<Descriptor>>,
}

impl Descriptor {
    pub fn new(gpu: &Arc<Gpu>, kind: Kind) -> Result<Self> {
        // SAFETY: `cudnnBackendDestroyDescriptor` is the matching destructor.
        let handle = unsafe {
            OwnedHandle::create(gpu, gpu.cudnn.cudnnBackendDestroyDescriptor, |raw| {
                call!(gpu.cudnn, cudnnBackendCreateDescriptor(kind, raw))
            })
        }?;
        Ok(Self { handle, children: Vec::new() })
    }

    pub fn raw(&self) -> *mut c_void {
        self.handle.raw
    }

    pub fn with_attribute<T: Attribute>(self, name: Name, values: &[T]) -> Result<Self> {
        let (api, count, values) = (&self.handle.gpu.cudnn, values.len() as i64, values.as_ptr());
        // SAFETY: cuDNN copies `count` values of `T::TYPE`, which has the layout of `T`.
        unsafe {
            call!(api, cudnnBackendSetAttribute(self.raw(), name, T::TYPE, count, values.cast()))
        }?;
        Ok(self)
    }

    pub fn with_child(mut self, name: Name, child: &Arc<Self>) -> Result<Self> {
        self.children.push(Arc::clone(child));
        self.with_attribute(name, &[child.raw()])
    }

    pub fn finalize(self) -> Result<Arc<Self>> {
        // SAFETY: the descriptor and its children are valid.
        unsafe { call!(self.handle.gpu.cudnn, cudnnBackendFinalize(self.raw())) }?;
        Ok(Arc::new(self))
    }

    pub fn get_i64(&self, name: Name) -> Result<i64> {
        let mut value = [0_i64];
        self.get_attribute(name, CUDNN_TYPE_INT64, &mut value).map(|_| value[0])
    }

    /// Returns the numerical notes as integers, because a newer cuDNN may define more of them.
    pub fn get_numerical_notes(&self, name: Name) -> Result<Vec<u32>> {
        let mut notes = vec![0_u32; 32];
        let count = self.get_attribute(name, CUDNN_TYPE_NUMERICAL_NOTE, &mut notes)?;
        notes.truncate(count);
        Ok(notes)
    }

    /// Returns the length of a descriptor-array attribute.
    pub fn get_descriptor_count(&self, name: Name) -> Result<usize> {
        self.get_attribute::<*mut c_void>(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, &mut [])
    }

    /// Returns up to `max_count` elements of a descriptor-array attribute. cuDNN fills in
    /// descriptors that the caller has created.
    pub fn get_descriptors(
        self: &Arc<Self>,
        name: Name,
        kind: Kind,
        max_count: usize,
    ) -> Result<Vec<Arc<Self>>> {
        let create_empty = |_| {
            let handle = Self::new(&self.handle.gpu, kind)?.handle;
            Ok(Arc::new(Self { handle, children: vec![Arc::clone(self)] }))
        };
        let mut descriptors = (0..max_count).map(create_empty).collect::<Result<Vec<_>>>()?;
        let mut handles: Vec<_> = descriptors.iter().map(|descriptor| descriptor.raw()).collect();
        descriptors.truncate(self.get_attribute(
            name,
            CUDNN_TYPE_BACKEND_DESCRIPTOR,
            &mut handles,
        )?);
        Ok(descriptors)
    }

    fn get_attribute<T>(&self, name: Name, kind: Type, values: &mut [T]) -> Result<usize> {
        let (api, capacity, mut count) = (&self.handle.gpu.cudnn, values.len() as i64, 0);
        let values = if capacity == 0 { null_mut() } else { values.as_mut_ptr().cast() };
        // SAFETY: cuDNN writes at most `capacity` values, and each caller's `T` has the size of
        // `kind`.
        unsafe {
            call!(
                api,
                cudnnBackendGetAttribute(self.raw(), name, kind, capacity, &mut count, values)
            )
        }?;
        Ok(count as usize)
    }
}
