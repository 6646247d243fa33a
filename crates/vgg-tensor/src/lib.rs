//! Shapes and the host [`Tensor`], with conversion to and from [`ndarray`].
//!
//! ```
//! use vgg_tensor::{Tensor, ndarray::{ArrayD, array}};
//!
//! let tensor = Tensor::from(array![[1.0, 2.0], [3.0, 4.0]].reversed_axes());
//! assert_eq!(tensor.values(), [1.0, 3.0, 2.0, 4.0]);
//! assert_eq!(ArrayD::from(tensor)[[0, 1]], 3.0);
//! ```

mod allocation;
mod augmentation;
mod shape;
mod tensor;

pub use allocation::can_allocate;
pub use augmentation::{AugmentationParams, ColorAdjustment};
pub use ndarray;
pub use shape::Shape;
pub use tensor::{LengthError, Tensor};
