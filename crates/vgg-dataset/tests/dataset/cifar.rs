use vgg_dataset::Image;

use crate::assert_error_contains;
use crate::idx::{check_corruptions, open_files};

/// An image whose red, green and blue planes are 1, 2 and 3.
fn make_record(labels: &[u8]) -> Vec<u8> {
    [labels, &[1; 1024], &[2; 1024], &[3; 1024]].concat()
}

fn make_cifar10_files() -> Vec<(String, Vec<u8>)> {
    let mut files =
        Vec::from_iter((1..=5).map(|n| (format!("data_batch_{n}.bin"), make_record(&[n]))));
    files.push(("test_batch.bin".into(), make_record(&[9])));
    files.push(("batches.meta.txt".into(), "\u{feff}a\r\nb\nc\nd\ne\nf\ng\nh\ni\nj\n\n".into()));
    files
}

#[test]
fn reads_cifar10_and_cifar100() {
    let data = open_files(&make_cifar10_files()).unwrap();
    assert_eq!(Vec::from_iter(data.train.labels()), [1, 2, 3, 4, 5]);
    assert_eq!(
        (data.class_names.concat(), data.channels, data.default_input_size),
        ("abcdefghij".into(), 3, 32)
    );

    let data =
        open_files(&[("below/test.bin", [make_record(&[19, 99]), make_record(&[3, 0])].concat())])
            .unwrap();
    let (test, mut image) = (data.test.unwrap(), Image::default());
    assert_eq!((Vec::from_iter(test.labels()), data.class_names.len()), (vec![99, 0], 100));
    test.source().read(1, &mut image).unwrap();
    assert_eq!(image, Image { pixels: make_record(&[]), channels: 3, height: 32, width: 32 });
}

#[test]
fn errors_name_the_file() {
    assert_error_contains(open_files(&make_cifar10_files()[1..]), "data_batch_1.bin");
    assert_error_contains(
        open_files(&[("test_batch.bin", make_record(&[10]))]),
        "label 10 in record 1",
    );
    assert_error_contains(
        open_files(&[("train.bin", make_record(&[1]))]),
        "train.bin\" is truncated",
    );
}

#[test]
fn corrupt_files_are_rejected_or_readable() {
    check_corruptions(&make_cifar10_files()[5..]);
    check_corruptions(&[("train.bin", make_record(&[1, 2]).repeat(2))]);
}
