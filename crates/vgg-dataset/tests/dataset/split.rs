use vgg_dataset::{Dataset, InMemorySource, Split};

use crate::{assert_error_contains, make_numbered_split};

/// 1,000 distinct images sorted by class, of which the last tenth is class 1.
fn make_sorted_dataset() -> Dataset {
    make_duplicates(1)
}

/// As [`make_sorted_dataset`], with `copy_count` consecutive copies of each image.
fn make_duplicates(copy_count: u16) -> Dataset {
    let pixels = (0..1000).flat_map(|index: u16| (index / copy_count).to_le_bytes()).collect();
    let labels = (0..1000).map(|index| u32::from(index >= 900)).collect();
    let train = Split::new(InMemorySource::new(pixels, labels, [1, 1, 2]).unwrap());
    let classes = vec!["common".into(), "rare".into()];
    Dataset::new(classes, 1, 2, train, None)
}

fn count_total_and_rare(split: &Split) -> (usize, u32) {
    (split.len(), split.labels().sum())
}

#[test]
fn split_is_seeded_stratified_partition() {
    let split_with_seed = |seed| make_sorted_dataset().for_training(0.2, None, seed).unwrap();
    let (train, validation) = (split_with_seed(1).train, split_with_seed(1).validation.unwrap());
    assert_eq!([&train, &validation].map(count_total_and_rare), [(800, 80), (200, 20)]);
    let mut all_indices = [train.indices(), validation.indices()].concat();
    all_indices.sort_unstable();
    assert_eq!(all_indices, make_sorted_dataset().train.indices());
    assert_ne!(train.indices(), split_with_seed(2).train.indices());
}

#[test]
fn limit_is_exact_and_scales_validation_split() {
    let data = make_sorted_dataset().for_training(0.2, Some(80), 1).unwrap();
    assert_eq!(
        [&data.train, &data.validation.unwrap()].map(count_total_and_rare),
        [(80, 8), (20, 2)]
    );
    let data = make_sorted_dataset().for_training(0.0, Some(usize::MAX), 1).unwrap();
    assert_eq!(data.train.len(), 1000);
    assert!(data.validation.is_none());
}

#[test]
fn without_duplicates_the_split_equals_the_legacy_split() {
    for (fraction, limit, seed) in [(0.1, None, 0), (0.33, Some(101), 1), (0.001, Some(999), 2)] {
        let current = make_sorted_dataset().for_training(fraction, limit, seed).unwrap();
        let legacy = make_sorted_dataset().sample_legacy_split(fraction, limit, seed).unwrap();
        assert_eq!(current.train.indices(), legacy.train.indices());
        assert_eq!(current.validation.unwrap().indices(), legacy.validation.unwrap().indices());
    }
}

#[test]
fn duplicates_stay_in_one_split() {
    for (copy_count, expected) in [(5, (100, 10)), (4, (96, 8)), (50, (100, 50))] {
        let data = make_duplicates(copy_count).for_training(0.1, None, 0).unwrap();
        let validation = data.validation.unwrap();
        assert_eq!(count_total_and_rare(&validation), expected);
        assert_eq!(data.train.len() + validation.len(), 1000);
        let hashes = [&data.train, &validation].map(|split| split.collect_hashes().unwrap());
        assert!(hashes[0].is_disjoint(&hashes[1]));
    }
    let data = make_duplicates(900).for_training(0.1, None, 0).unwrap();
    assert!(data.validation.is_none() && data.warnings[0].contains("no validation split"));
}

#[test]
fn a_single_class_is_rejected() {
    let data = Dataset::new(
        vec!["only".into(), "empty".into()],
        1,
        2,
        make_numbered_split(10, |_| 0),
        None,
    );
    assert_error_contains(data.for_training(0.1, None, 0), "at least two classes");
}

#[test]
fn rejects_invalid_fraction_and_limit() {
    for fraction in [-0.1, 1.0, 0.9999, f64::NAN] {
        assert_error_contains(
            make_sorted_dataset().for_training(fraction, None, 0),
            "validation fraction",
        );
    }
    assert_error_contains(make_sorted_dataset().for_training(0.1, Some(0), 0), "at least 1");
}
