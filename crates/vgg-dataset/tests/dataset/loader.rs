use vgg_dataset::{Batch, Error, Image, Loader, LoaderOptions, Preprocess, Result, Source, Split};

use crate::{assert_error_contains, make_numbered_split};

const IMAGE_COUNT: usize = 103;

fn make_options(augment: &str) -> LoaderOptions {
    LoaderOptions::training(10, 5, augment.parse().unwrap())
}

fn make_loader(options: LoaderOptions) -> Loader {
    let split = make_numbered_split(IMAGE_COUNT, |index| index as u32 % 7);
    Loader::new(&split, &Preprocess::new(1, 2), options).unwrap()
}

fn collect_batches(loader: &mut Loader, epoch: u64, first_batch: usize) -> Vec<Batch> {
    let mut batches = loader.epoch(epoch, first_batch);
    std::iter::from_fn(|| batches.next_batch().unwrap().cloned()).collect()
}

fn collect_indices(batches: &[Batch]) -> Vec<usize> {
    batches.iter().flat_map(|batch| batch.source_indices.clone()).collect()
}

/// Whether each image was flipped. Also asserts that its pixels and label match its index.
fn collect_flip_flags(augment: &str, epoch: u64) -> Vec<bool> {
    let mut flags = vec![None; IMAGE_COUNT];
    for batch in collect_batches(&mut make_loader(make_options(augment)), epoch, 0) {
        for (position, &index) in batch.source_indices.iter().enumerate() {
            let [left, right] = [0, 1].map(|x| (batch.images[4 * position + x] * 255.0).round());
            assert_eq!((left.min(right), left.max(right)), (index as f32, 255.0));
            assert_eq!(batch.labels[position], index as u32 % 7);
            assert!(flags[index].replace(left > right).is_none());
        }
    }
    flags.into_iter().map(Option::unwrap).collect()
}

#[test]
fn flip_frequency_matches_mode() {
    let count_flipped = |flags: Vec<bool>| flags.into_iter().filter(|&flag| flag).count();
    let count_changed = |augment| {
        collect_flip_flags(augment, 1)
            .iter()
            .zip(collect_flip_flags(augment, 2))
            .filter(|(a, b)| *a != b)
            .count()
    };
    assert_eq!(count_flipped(collect_flip_flags("none", 0)), 0);
    assert_eq!(count_changed("alternating-flip"), IMAGE_COUNT);
    for flip_count in [
        count_flipped(collect_flip_flags("flip", 0)),
        count_flipped(collect_flip_flags("alternating-flip", 0)),
        count_changed("flip"),
    ] {
        assert!((31..72).contains(&flip_count), "{flip_count}");
    }
}

#[test]
fn shuffle_depends_on_seed_and_epoch() {
    let load_order =
        |options, epoch| collect_indices(&collect_batches(&mut make_loader(options), epoch, 0));
    assert_ne!(load_order(make_options("none"), 0), load_order(make_options("none"), 1));
    assert_ne!(
        load_order(make_options("none"), 0),
        load_order(LoaderOptions { seed: 6, ..make_options("none") }, 0)
    );
    assert_eq!(
        load_order(LoaderOptions::sequential(usize::MAX), 3),
        Vec::from_iter(0..IMAGE_COUNT)
    );
}

#[test]
fn batches_are_independent_of_workers_resume_and_interrupted_epochs() {
    let expected = collect_batches(&mut make_loader(make_options("flip")), 3, 0);
    assert_eq!(expected.len(), 11);
    for worker_count in [0, 1, 3, 50] {
        let mut loader = make_loader(LoaderOptions { worker_count, ..make_options("flip") });
        for first_batch in 0..=12 {
            loader.epoch(9, 1).next_batch().unwrap();
            assert_eq!(
                collect_batches(&mut loader, 3, first_batch),
                expected[first_batch.min(11)..]
            );
        }
    }
}

#[test]
fn shards_partition_each_micro_batch_evenly() {
    let get_ranges = |rank| {
        vgg_dataset::BatchShard { rank, world_size: 3, micro_batch_size: 5 }
            .index_ranges(7)
            .collect::<Vec<_>>()
    };
    assert_eq!([0, 1, 2].map(get_ranges), [[0..1, 5..5], [1..3, 5..6], [3..5, 6..7]]);
}

#[test]
fn errors_propagate_to_caller() {
    struct Unreadable;
    impl Source for Unreadable {
        fn labels(&self) -> &[u32] {
            &[0]
        }

        fn read(&self, _: usize, _: &mut Image) -> Result<()> {
            Err(Error::InvalidData { path: "cat.jpg".into(), reason: "is truncated".into() })
        }
    }
    let (split, preprocess) = (Split::new(Unreadable), Preprocess::new(1, 2));
    let build_with_batch_size =
        |batch| Loader::new(&split, &preprocess, LoaderOptions::sequential(batch));
    assert_error_contains(build_with_batch_size(0), "batch size");
    assert_error_contains(build_with_batch_size(1).unwrap().epoch(0, 0).next_batch(), "cat.jpg");
}
