//! Measures which augmentations keep an image's class, by the leave-one-out accuracy of a
//! nearest-neighbour classifier on thumbnails of the training images.

use std::collections::BTreeMap;

use ndarray::{Array2, Array4, ArrayView3, Axis, s};
use vgg_dataset::{AugmentationConfig, Dataset, Loader, LoaderOptions, Preprocess};

use crate::Result;

const MAX_SAMPLE_COUNT: usize = 1024;
const BATCH_SIZE: usize = 64;
const THUMBNAIL_SIZE: usize = 32;
/// The standard errors by which a pair's added errors must exceed the removed ones.
const MIN_Z_SCORE: f64 = 3.0;
/// The added errors, as a fraction of the pair's images, below which a flip is harmless.
const MIN_ERROR_INCREASE: f64 = 0.1;
/// The balanced accuracy, on a scale from chance (0) to perfect (1), above which images are aligned.
const MIN_ALIGNED_ADJUSTED_ACCURACY: f64 = 0.5;

/// Maps a CHW thumbnail to the vector by which it is compared with others.
type Descriptor = fn(ArrayView3<'_, f32>) -> Vec<f32>;

/// A random sample of the training images.
pub(super) struct Thumbnails {
    /// NCHW.
    images: Array4<f32>,
    labels: Vec<u32>,
}

impl Thumbnails {
    pub fn load(data: &Dataset) -> Result<Self> {
        let preprocess = Preprocess::new(data.channels, THUMBNAIL_SIZE);
        let options = LoaderOptions::training(BATCH_SIZE, 0, AugmentationConfig::default());
        let mut loader = Loader::new(&data.train, &preprocess, options)?;
        let (mut batches, mut pixels, mut labels) = (loader.epoch(0, 0), Vec::new(), Vec::new());
        while labels.len() < MAX_SAMPLE_COUNT
            && let Some(batch) = batches.next_batch()?
        {
            pixels.extend_from_slice(&batch.images);
            labels.extend_from_slice(&batch.labels);
        }
        let shape = (labels.len(), data.channels, THUMBNAIL_SIZE, THUMBNAIL_SIZE);
        let images = Array4::from_shape_vec(shape, pixels).expect("the loader fills `shape`");
        Ok(Self { images, labels })
    }

    /// Whether a horizontal flip turns two classes into each other, as it does left and right
    /// arrows. If adding the mirror images to the classifier's references makes it confuse a pair
    /// of classes, they would make a network confuse that pair too.
    pub fn has_mirrored_classes(&self) -> bool {
        let images: Vec<_> = self.images.outer_iter().collect();
        let descriptors: [Descriptor; 2] = [pool_pixels, count_gradient_directions];
        descriptors
            .into_iter()
            .any(|descriptor| confuses_classes(&images, &self.labels, descriptor))
    }

    /// Whether the layout of the luminance identifies the class, as in scans and product shots.
    /// Random crops and a global average pool would discard that layout.
    pub fn are_aligned(&self) -> bool {
        let luminance = self.images.sum_axis(Axis(1)).insert_axis(Axis(1));
        let rows = stack_unit_rows(luminance.outer_iter().map(pool_pixels));
        let mut counts = BTreeMap::<u32, [f64; 2]>::new();
        for (&label, (index, _)) in self.labels.iter().zip(find_nearest_neighbours(&rows, &rows)) {
            let [correct_count, image_count] = counts.entry(label).or_default();
            *correct_count += f64::from(self.labels[index] == label);
            *image_count += 1.0;
        }
        let chance = (counts.len() as f64).recip();
        let recalls =
            counts.values().map(|[correct_count, image_count]| correct_count / image_count);
        let balanced_accuracy = recalls.sum::<f64>() * chance;
        balanced_accuracy - chance > MIN_ALIGNED_ADJUSTED_ACCURACY * (1.0 - chance)
    }
}

fn confuses_classes(
    thumbnails: &[ArrayView3<'_, f32>],
    labels: &[u32],
    descriptor: Descriptor,
) -> bool {
    let originals = stack_unit_rows(thumbnails.iter().map(|image| descriptor(image.view())));
    let mirrored = thumbnails
        .iter()
        .map(|image| descriptor(image.slice(s![.., .., ..;-1]).as_standard_layout().view()));
    let neighbours = [&originals, &stack_unit_rows(mirrored)]
        .map(|references| find_nearest_neighbours(&originals, references));

    // For each pair of classes, the errors that the mirror images add and those that they remove.
    let mut error_counts = BTreeMap::<(u32, u32), [f64; 2]>::new();
    for ((&label, original), mirror) in labels.iter().zip(&neighbours[0]).zip(&neighbours[1]) {
        let (before, after) = (labels[original.0], labels[mirror.0]);
        if mirror.1 > original.1 && (before == label) != (after == label) {
            let pair = (before.min(after), before.max(after));
            error_counts.entry(pair).or_default()[usize::from(after == label)] += 1.0;
        }
    }
    error_counts.into_iter().any(|((first, second), [added, removed])| {
        let image_count = labels.iter().filter(|&&label| label == first || label == second).count();
        // McNemar's test.
        added - removed >= MIN_Z_SCORE * (added + removed).sqrt()
            && added - removed >= MIN_ERROR_INCREASE * image_count as f64
    })
}

/// Rows of zero mean and unit length, whose dot products are correlations.
fn stack_unit_rows(rows: impl ExactSizeIterator<Item = Vec<f32>>) -> Array2<f32> {
    let row_count = rows.len();
    let values: Vec<f32> = rows.flatten().collect();
    let mut matrix = Array2::from_shape_vec((row_count, values.len() / row_count), values)
        .expect("the rows have one length");
    for mut row in matrix.rows_mut() {
        row -= row.mean().unwrap_or_default();
        row /= row.dot(&row).sqrt().max(f32::EPSILON);
    }
    matrix
}

/// For each row of `queries`, the index of the most similar other row of `references`, and the
/// similarity.
fn find_nearest_neighbours(queries: &Array2<f32>, references: &Array2<f32>) -> Vec<(usize, f32)> {
    let mut similarities = queries.dot(&references.t());
    similarities.diag_mut().fill(f32::NEG_INFINITY);
    let rows = similarities.rows().into_iter();
    rows.filter_map(|row| row.iter().copied().enumerate().max_by(|a, b| a.1.total_cmp(&b.1)))
        .collect()
}

/// The sums of 4×4 cells, which compare images whose subjects are aligned.
fn pool_pixels(image: ArrayView3<'_, f32>) -> Vec<f32> {
    image.exact_chunks((1, 4, 4)).into_iter().map(|cell| cell.sum()).collect()
}

/// A histogram of the luminance gradient's direction, and of its pairs at a short distance, which
/// compares shapes independently of their position.
fn count_gradient_directions(image: ArrayView3<'_, f32>) -> Vec<f32> {
    const DIRECTION_COUNT: usize = 8;
    const DISTANCE: usize = 3;
    let luminance = image.sum_axis(Axis(0));
    let gradients = ndarray::Zip::from(luminance.windows((3, 3))).map_collect(|window| {
        let (dx, dy) = (window[[1, 2]] - window[[1, 0]], window[[2, 1]] - window[[0, 1]]);
        let turns = dy.atan2(dx) / std::f32::consts::TAU + 1.0;
        ((turns * DIRECTION_COUNT as f32).round() as usize % DIRECTION_COUNT, dx.hypot(dy))
    });
    let mut histogram = vec![0.0; 2 * DIRECTION_COUNT * DIRECTION_COUNT];
    for window in gradients.windows((DISTANCE + 1, DISTANCE + 1)) {
        let (direction, magnitude) = window[[0, 0]];
        for (axis, other) in [window[[0, DISTANCE]], window[[DISTANCE, 0]]].iter().enumerate() {
            let bin = (axis * DIRECTION_COUNT + direction) * DIRECTION_COUNT + other.0;
            histogram[bin] += magnitude * other.1;
        }
    }
    histogram.into_iter().map(f32::sqrt).collect()
}

#[cfg(test)]
mod tests {
    use vgg_dataset::{InMemorySource, Split};
    use vgg_random::Key;

    use super::*;

    /// Noisy images with one glyph each, at a random position. `glyphs` has a 3×3 mask per class.
    fn draw_glyphs(glyphs: &[[u8; 3]], images_per_class: usize) -> Dataset {
        let labels: Vec<_> =
            (0..glyphs.len() as u32).cycle().take(glyphs.len() * images_per_class).collect();
        let pixels = (0..).zip(&labels).flat_map(|(image_index, &label)| {
            let key = Key::new(image_index);
            let [top, left] = [0, 1].map(|axis| key.named("position").uniform_below(axis, 20));
            (0..32 * 32).map(move |index: usize| {
                let row = (index / 32).wrapping_sub(top) / 4;
                let column = (index % 32).wrapping_sub(left) / 4;
                let is_ink =
                    row < 3 && column < 3 && glyphs[label as usize][row] >> column & 1 == 1;
                key.uniform_below(index as u64, 60) as u8 + 150 * u8::from(is_ink)
            })
        });
        let source = InMemorySource::new(pixels.collect(), labels, [1, 32, 32]).unwrap();
        let names = (0..glyphs.len()).map(|class| format!("glyph {class}")).collect();
        Dataset::new(names, 1, 32, Split::new(source), None)
    }

    #[test]
    fn detects_one_mirrored_pair_among_other_classes() {
        let (corner, mirrored_corner) = ([0b100, 0b100, 0b111], [0b001, 0b001, 0b111]);
        let (cross, tee, bar) = ([0b010, 0b111, 0b010], [0b111, 0b010, 0b010], [0, 0b111, 0]);
        let detect = |glyphs: &[_]| {
            Thumbnails::load(&draw_glyphs(glyphs, 25)).unwrap().has_mirrored_classes()
        };
        assert!(detect(&[corner, cross, tee, bar, mirrored_corner]));
        assert!(!detect(&[corner, cross, tee, bar]));
    }

    #[test]
    fn fashion_mnist_is_aligned_and_has_no_mirrored_classes() {
        let thumbnails = Thumbnails::load(&Dataset::sample().unwrap()).unwrap();
        assert!(!thumbnails.has_mirrored_classes() && thumbnails.are_aligned());
    }
}
