use safetensors::SafeTensors;
use vgg_layers::ndarray::ArrayD;

/// One case of the file that `fixtures/make.py` writes.
#[derive(Clone, Copy)]
pub struct Fixture(pub &'static str);

impl Fixture {
    pub fn get(self, name: &str) -> ArrayD<f32> {
        let file = SafeTensors::deserialize(include_bytes!("../fixtures/pytorch.safetensors"));
        let tensor = file.unwrap().tensor(&format!("{}.{name}", self.0)).unwrap();
        let values = tensor.data().as_chunks().0.iter().copied().map(f32::from_le_bytes);
        ArrayD::from_shape_vec(tensor.shape(), values.collect()).unwrap()
    }

    /// `tolerance` bounds the error's root mean square, relative to the tensor's.
    pub fn assert_close(self, name: &str, actual: &ArrayD<f32>, tolerance: f32) {
        let expected = self.get(name);
        assert_eq!(actual.shape(), expected.shape(), "{}.{name}", self.0);
        let error = ((actual - &expected).pow2().sum() / expected.pow2().sum()).sqrt();
        assert!(error <= tolerance, "{}.{name} has a relative error of {error:e}", self.0);
    }
}
