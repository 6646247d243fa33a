use std::fs;
use std::io::Write;

use flate2::{Compression, write::GzEncoder};
use vgg_dataset::{Dataset, Image, Result};
use vgg_random::Key;

use crate::assert_error_contains;

const IMAGES: &str = "train-images-idx3-ubyte";
const LABELS: &str = "train-labels-idx1-ubyte";

fn encode_idx(sizes: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes_as_bytes: Vec<u8> = sizes.iter().flat_map(|size| size.to_be_bytes()).collect();
    [&[0, 0, 8, sizes.len() as u8], &sizes_as_bytes[..], values].concat()
}

fn make_image_file() -> Vec<u8> {
    encode_idx(&[2, 2, 3], &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11])
}

fn make_label_file() -> Vec<u8> {
    encode_idx(&[2], &[2, 0])
}

pub fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn open_files(files: &[(impl AsRef<str>, Vec<u8>)]) -> Result<Dataset> {
    let directory = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = directory.path().join(name.as_ref());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, bytes).unwrap();
    }
    Dataset::open(directory.path())
}

#[test]
fn every_layout_gives_the_same_data() {
    let layouts = [
        ("train-KIND-RANK-ubyte", false),
        ("train-KIND-RANK-ubyte", true),
        ("train-KIND-RANK-ubyte.gz", true),
        ("train-KIND-RANK-ubyte.gz", false),
        ("train-KIND.RANK-ubyte", false),
        ("raw/train-KIND-RANK-ubyte", false),
        ("FashionMNIST/raw/train-KIND-RANK-ubyte.gz", true),
        ("train-KIND-RANK-ubyte/train-KIND.RANK-ubyte", false),
    ];
    for (layout, gzipped) in layouts {
        let file = |kind: &str, rank: &str, bytes: Vec<u8>| {
            let name = layout.replace("KIND", kind).replace("RANK", rank);
            (name, if gzipped { compress_gzip(&bytes) } else { bytes })
        };
        let files =
            [file("images", "idx3", make_image_file()), file("labels", "idx1", make_label_file())];
        let data = open_files(&files).unwrap();
        let mut image = Image::default();
        data.train.source().read(1, &mut image).unwrap();
        assert_eq!(image, Image { pixels: (6..12).collect(), channels: 1, height: 2, width: 3 });
        assert_eq!(data.train.labels().collect::<Vec<_>>(), [2, 0]);
        assert_eq!(data.class_names, ["0", "1", "2"]);
        assert!(data.test.is_none());
    }
}

#[test]
fn invalid_files_are_rejected_with_reason() {
    let mut corrupted = compress_gzip(&make_image_file());
    let checksum_offset = corrupted.len() - 8;
    corrupted[checksum_offset] ^= 1;
    let cases = [
        (corrupted, "is corrupt"),
        ([make_image_file(), vec![0]].concat(), "more than the 12 values"),
        (encode_idx(&[3, 2, 2], &[0; 12]), "has 3 images, but"),
        (encode_idx(&[u32::MAX; 3], &[]), "must be under 4 GiB"),
        (encode_idx(&[2, 16_000, 16_000], &[0]), "is truncated"),
        (encode_idx(&[2, 1, 16_385], &[0]), "16384 pixels per side"),
        (encode_idx(&[20_000_001, 1, 1], &[0]), "limits are 20000000 images"),
        (encode_idx(&[2, 0, 3], &[]), "is empty"),
        (make_label_file(), "has 1 dimensions, not 3"),
        (vec![0, 0, 0x0d, 3], "not unsigned bytes"),
        (b"<html>".to_vec(), "is not an IDX file"),
    ];
    for (bytes, expected_message) in cases {
        assert_error_contains(
            open_files(&[(IMAGES, bytes), (LABELS, make_label_file())]),
            expected_message,
        );
    }
}

#[test]
fn detects_truncation_at_every_length() {
    for complete in [make_image_file(), compress_gzip(&make_image_file())] {
        for length in 0..complete.len() {
            let files = [(IMAGES, complete[..length].to_vec()), (LABELS, make_label_file())];
            assert_error_contains(open_files(&files), "is truncated");
        }
    }
}

#[test]
fn rejects_incomplete_or_ambiguous_directories() {
    assert_error_contains(
        open_files(&[(IMAGES, make_image_file())]),
        "no matching train-labels-idx1-ubyte",
    );
    assert_error_contains(open_files(&[("notes.txt", vec![])]), "contains no data set");
    let make_dataset_files = |name| {
        [
            (format!("{name}/raw/{IMAGES}"), make_image_file()),
            (format!("{name}/raw/{LABELS}"), make_label_file()),
        ]
    };
    assert_error_contains(
        open_files(&[make_dataset_files("MNIST"), make_dataset_files("FashionMNIST")].concat()),
        "several data sets",
    );
}

#[test]
fn fashion_test_split_has_class_names_and_supports_only_evaluation() {
    let files = [
        ("t10k-images-idx3-ubyte.gz", vgg_sample::TEST.images.to_vec()),
        ("t10k-labels-idx1-ubyte.gz", vgg_sample::TEST.labels.to_vec()),
    ];
    let data = open_files(&files).unwrap();
    assert_eq!(data.class_names[0], "T-shirt/top");
    assert_eq!(data.get_evaluation_split().0.len(), 2000);
    assert_error_contains(data.for_training(0.1, None, 0), "no training images");
}

#[test]
fn embedded_sample_is_prefix_of_fashion_mnist() {
    let data = Dataset::sample().unwrap();
    assert_eq!((data.train.len(), data.default_input_size), (8000, 28));
    assert_eq!(data.train.labels().take(5).collect::<Vec<_>>(), [9, 0, 0, 3, 0]);
    assert_eq!(data.class_names[9], "Ankle boot");
}

/// Truncates a file, inserts a byte or flips bits, at seeded offsets. Every data set that still
/// opens must be readable.
pub fn check_corruptions(files: &[(impl AsRef<str> + Clone, Vec<u8>)]) {
    let mut rejected_count = 0;
    for key in (0..200).map(Key::new) {
        let mut files = files.to_vec();
        let file_index = key.uniform_below(0, files.len());
        let bytes = &mut files[file_index].1;
        let (offset, random_byte) = (key.uniform_below(1, bytes.len()), key.bits(2) as u8 | 1);
        match key.uniform_below(3, 4) {
            0 => bytes.truncate(offset),
            1 => bytes.insert(offset, random_byte),
            2 => bytes[offset % 16] ^= random_byte,
            _ => bytes[offset] ^= random_byte,
        }
        let Ok(data) = open_files(&files).inspect_err(|_| rejected_count += 1) else { continue };
        for split in data.test.iter().chain([&data.train]) {
            for (index, label) in split.labels().enumerate() {
                let mut image = Image::default();
                split.source().read(index, &mut image).unwrap();
                assert_eq!(image.pixels.len(), image.channels * image.height * image.width);
                assert!((label as usize) < data.class_names.len());
            }
        }
    }
    assert!(rejected_count > 50, "only {rejected_count} were rejected");
}

#[test]
fn corrupt_files_are_rejected_or_readable() {
    check_corruptions(&[(IMAGES, make_image_file()), (LABELS, make_label_file())]);
    check_corruptions(&[
        (IMAGES, compress_gzip(&make_image_file())),
        (LABELS, compress_gzip(&make_label_file())),
    ]);
}
