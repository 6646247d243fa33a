use image::{ImageBuffer, Luma, Rgb32FImage};
use tempfile::TempDir;
use vgg_dataset::{Dataset, Image, ValueRange};

use crate::{create_photo_directory, write_file};

/// A class of 16-bit PNG files with two pixels each.
fn write_integer_images(images: &[[u16; 2]]) -> TempDir {
    let directory = create_photo_directory(&[]);
    for (index, samples) in images.iter().enumerate() {
        let image = ImageBuffer::<Luma<u16>, _>::from_raw(2, 1, samples.to_vec()).unwrap();
        image.save(write_file(&directory, &format!("a/{index:03}.png"), "")).unwrap();
    }
    directory
}

/// The first two pixels of the first `count` images, read with the training range.
fn read_in_training_range(directory: &TempDir, count: usize) -> Vec<[u8; 2]> {
    let (data, mut image) = (Dataset::open(directory).unwrap(), Image::default());
    let source = data.train.source();
    // Fills the cache, which setting the range must invalidate.
    source.read(0, &mut image).unwrap();
    source.set_value_range(source.get_training_value_range());
    let read_pixels = |index| {
        source.read(index, &mut image).unwrap();
        [image.pixels[0], image.pixels[1]]
    };
    (0..count).map(read_pixels).collect()
}

#[test]
fn offset_images_share_one_range() {
    let directory = write_integer_images(&[[30_000, 30_020], [30_080, 30_100]]);
    assert_eq!(read_in_training_range(&directory, 2), [[0, 51], [204, 255]]);
}

#[test]
fn dark_image_in_full_range_data_is_not_rescaled() {
    let directory = write_integer_images(&[[0, 2570], [2570, 51_400]]);
    assert_eq!(read_in_training_range(&directory, 2), [[0, 10], [10, 200]]);
    let data = Dataset::open(&directory).unwrap();
    assert_eq!(data.train.source().get_training_value_range(), Some(ValueRange::FULL));
}

#[test]
fn outlier_file_does_not_set_the_range() {
    let directory = write_integer_images(&[vec![[200, 65_535]], vec![[0, 1000]; 100]].concat());
    assert_eq!(read_in_training_range(&directory, 2), [[51, 255], [0, 255]]);
}

#[test]
fn float_images_share_one_range_that_ignores_non_finite_samples() {
    let directory = create_photo_directory(&[]);
    for (index, [left, right]) in
        [[-1000.0, -600.0], [1000.0, f32::INFINITY]].into_iter().enumerate()
    {
        let image = Rgb32FImage::from_raw(2, 1, [[left; 3], [right; 3]].concat()).unwrap();
        image.save(write_file(&directory, &format!("a/{index}.tiff"), "")).unwrap();
    }
    assert_eq!(read_in_training_range(&directory, 2), [[0, 51], [255, 255]]);
}

#[test]
fn eight_bit_data_has_no_range() {
    let data = Dataset::open(create_photo_directory(&["a/1.png"])).unwrap();
    assert_eq!(data.train.source().get_training_value_range(), None);
}
