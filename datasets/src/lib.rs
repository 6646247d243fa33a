//! The first 8,000 training and 2,000 test images of Fashion-MNIST, as gzipped IDX files.
//!
//! Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research. It is
//! copyright 2017 Zalando SE, under the MIT licence in `fashion-mnist-sample/LICENSE`.
//!
//! ```
//! assert!(vgg_sample::TRAIN.images.len() > vgg_sample::TEST.images.len());
//! assert_eq!(vgg_sample::FASHION_CLASSES[9], "Ankle boot");
//! ```

/// The two gzipped IDX files of one split.
#[derive(Clone, Copy)]
pub struct SplitFiles {
    /// Greyscale images of 28×28 pixels.
    pub images: &'static [u8],
    /// One index into [`FASHION_CLASSES`] per image.
    pub labels: &'static [u8],
}

/// The 8,000 training images.
pub static TRAIN: SplitFiles = SplitFiles {
    images: include_bytes!("../fashion-mnist-sample/train-images-idx3-ubyte.gz"),
    labels: include_bytes!("../fashion-mnist-sample/train-labels-idx1-ubyte.gz"),
};

/// The 2,000 test images.
pub static TEST: SplitFiles = SplitFiles {
    images: include_bytes!("../fashion-mnist-sample/t10k-images-idx3-ubyte.gz"),
    labels: include_bytes!("../fashion-mnist-sample/t10k-labels-idx1-ubyte.gz"),
};

/// Fashion-MNIST's class names, by label.
pub const FASHION_CLASSES: [&str; 10] = [
    "T-shirt/top",
    "Trouser",
    "Pullover",
    "Dress",
    "Coat",
    "Sandal",
    "Shirt",
    "Sneaker",
    "Bag",
    "Ankle boot",
];

/// The SHA-256 of each decompressed label file that [`FASHION_CLASSES`] applies to: the full data
/// set's training and test labels, then the sample's.
pub const FASHION_LABEL_CHECKSUMS: [&str; 4] = [
    "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
    "e37df6ecdd9dd86f8dc00c05dc24dbbc5ac9aa591c3b389d170f9c824c41a6b6",
    "aa3f574d30afaf0d4d9da084a6f8541771e20693d6a97fae6e9a4953fca8f078",
];
