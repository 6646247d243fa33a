/// The sampled augmentation parameters of one image. They are deterministic, so a device can apply
/// them. The transforms run in field order.
///
/// A rectangle is `[top, left, height, width]`, and a pair is `[rows, columns]`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AugmentationParams {
    /// The image's index in the data set.
    pub image_index: usize,
    /// The crop rectangle in the source image.
    pub crop: [usize; 4],
    /// Whether the crop is flipped horizontally.
    pub horizontal_flip: bool,
    /// The size to which the crop is resized, bilinearly and with antialiasing.
    pub resized_size: [usize; 2],
    /// The offset of the network input in the resized image.
    pub offset: [usize; 2],
    /// Translates the input up and left, padding with black.
    pub shift: [isize; 2],
    /// Colour adjustments, before normalising.
    pub jitter: Option<[ColorAdjustment; 4]>,
    /// The rectangle that is zeroed after normalising.
    pub erase: [usize; 4],
    /// The mixup weight of the previous sample's unmixed input.
    pub mixup_weight: f32,
    /// The CutMix rectangle, which is copied from that input.
    pub cutmix_region: [usize; 4],
}

/// One of torchvision's colour adjustments, on values in 0..1.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize)]
pub enum ColorAdjustment {
    /// Blends with black by this factor.
    Brightness(f32),
    /// Blends with the image's mean luma.
    Contrast(f32),
    /// Blends with each pixel's luma.
    Saturation(f32),
    /// Rotates the hue by this fraction of a full turn.
    Hue(f32),
}
