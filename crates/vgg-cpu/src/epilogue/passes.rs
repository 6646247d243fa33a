//! The unfused epilogue passes over whole feature maps.

use std::ops::Range;

use crate::feature_map::{FeatureMap, PixelIndex, TileSink, TileSource, dispatch_masking};
use crate::memory::{Buffer, RawPtr};
use crate::simd::{Isa, LANES, Simd, dispatch_simd, iter_vector_lanes, unrolled};
use crate::storage::{AbsMax, Storage};
use crate::workspace::{
    MAX_PARTITIONS, Workspace, choose_task_count, parallel_for, partition_range,
};

/// Per-channel `[a, b, c]` in `a × gradient + b × (value - center) + c`, the input gradient.
pub type GradientCoefficients = [Buffer<f32>; 3];

/// Rows summed in registers before they are added to a task's sums, which limits summation error.
const ROWS_PER_CHUNK: usize = 8;

/// Calls `task` in parallel with the index and row range of each partition of `source`, and returns
/// the partition count.
fn par_for_row_ranges<E>(
    workspace: &mut Workspace,
    source: &TileSource<E>,
    task: &(dyn Fn(usize, Range<usize>) + Sync),
) -> usize {
    let row_count = source.sample_count * source.layout.shape.height;
    let shape = source.layout.shape;
    let task_count =
        choose_task_count(row_count, shape.width * source.layout.vector_count * LANES / 2);
    parallel_for(&mut workspace.thread_scratch, task_count, &|_, index| {
        task(index, partition_range(row_count, task_count, index))
    });
    task_count
}

/// Calls `visit` with the column parity, value address and gradient of each pixel in a row.
#[inline(always)]
unsafe fn for_each_in_row<V: Simd, E: Storage, const MASKED: bool, const POOLED: bool>(
    (values, gradient): (&TileSource<E>, &TileSource<E>),
    origin: PixelIndex,
    (vector, lane): (usize, usize),
    mut visit: impl FnMut(usize, RawPtr<E>, V),
) {
    let value = values.window_at::<false, false>(origin, vector, lane);
    let weight = gradient.window_at::<MASKED, POOLED>(origin, vector, lane);
    let width = values.layout.shape.width as isize;
    for pair in 0..width / 2 {
        visit(0, value.address(0, 2 * pair), weight.load(0, 2 * pair));
        visit(1, value.address(0, 2 * pair + 1), weight.load(0, 2 * pair + 1));
    }
    if width % 2 == 1 {
        visit(0, value.address(0, width - 1), weight.load(0, width - 1));
    }
}

/// Writes every value of `source` to `sink`.
pub fn copy_to_sink<E: Storage>(
    workspace: &mut Workspace,
    source: &TileSource<E>,
    sink: &TileSink<'_, E>,
) {
    assert!(source.layout == sink.layout);
    let (isa, tile_count) = (workspace.isa, source.layout.tile_count(2, source.sample_count));
    let task_count = choose_task_count(tile_count, 2 * source.layout.vector_count * LANES);
    // SAFETY: `source` and `sink` have the same layout, and tasks write disjoint tiles.
    parallel_for(&mut workspace.thread_scratch, task_count, &|_, task| unsafe {
        let tiles = partition_range(tile_count, task_count, task);
        dispatch_masking!(source, MASKED, POOLED => dispatch_simd!(isa, E, V => {
            copy_tiles::<V, E, MASKED, POOLED>(*source, *sink, tiles)
        }));
    });
}

#[inline(always)]
unsafe fn copy_tiles<V: Simd, E: Storage, const MASKED: bool, const POOLED: bool>(
    source: TileSource<E>,
    sink: TileSink<'_, E>,
    tiles: Range<usize>,
) {
    let (start, mut abs_max) = (source.layout.tile_origin(2, tiles.start), V::zero());
    for (vector, lane) in iter_vector_lanes::<V>(source.layout.vector_count) {
        let mut origin = start;
        for _ in tiles.clone() {
            let (window, mut tile) =
                (source.window_at::<MASKED, POOLED>(origin, vector, lane), [[V::zero(); 2]; 2]);
            unrolled!(y < 2 => {
                unrolled!(x < 2 => tile[y][x] = window.load(y as isize, x as isize))
            });
            sink.write_tile(origin, (vector, lane), &tile, &mut abs_max);
            origin = source.layout.next_tile(2, origin);
        }
    }
    sink.merge_abs_max(abs_max);
}

/// Copies the stored values of the first pixel.
pub fn copy_first_pixel<E: Storage>(isa: Isa, source: &TileSource<E>, dst: &mut Buffer<f32>) {
    let dst = dst.checked_ptr(source.layout.vector_count * LANES);
    let origin = PixelIndex { sample: 0, y: 0, x: 0 };
    // SAFETY: every feature map has this pixel, and `dst` is bounds-checked.
    unsafe {
        dispatch_simd!(isa, E, V => for (vector, lane) in iter_vector_lanes::<V>(source.layout.vector_count) {
            let window = source.window_at::<false, false>(origin, vector, lane);
            window.load::<V>(0, 0).store(dst.at(vector * LANES + lane));
        });
    }
}

/// Sets `totals` to each channel's `Σ w` and `Σ w × (value - center)` over the stored (unscaled)
/// elements, where `w` is `gradient` if it is given and `value - center` otherwise.
pub fn compute_sums<E: Storage>(
    workspace: &mut Workspace,
    values: &TileSource<E>,
    centers: &Buffer<f32>,
    gradient: Option<&TileSource<E>>,
    totals: &mut [[f64; 2]],
) {
    assert!(gradient.is_none_or(|gradient| gradient.layout == values.layout));
    let (isa, width) = (workspace.isa, values.layout.vector_count * LANES);
    let centers = centers.checked_ptr(width);
    let partials = workspace.partials.checked_ptr(MAX_PARTITIONS * 2 * width);
    // SAFETY: both sources have the same layout, and each task writes only its partial sums.
    let task_count = par_for_row_ranges(workspace, values, &|index, rows| unsafe {
        let dst = partials.at(index * 2 * width);
        dst.as_mut_slice(2 * width).fill(0.0);
        match gradient {
            None => {
                dispatch_simd!(isa, E, V => {
                    sum_rows::<V, E, false, false, false>(*values, *values, centers, rows, dst)
                })
            }
            Some(gradient) => {
                dispatch_masking!(gradient, MASKED, POOLED => dispatch_simd!(isa, E, V => {
                    sum_rows::<V, E, true, MASKED, POOLED>(*values, *gradient, centers, rows, dst)
                }))
            }
        }
    });
    totals.fill([0.0; 2]);
    for partial in workspace.partials.chunks_exact(2 * width).take(task_count) {
        for (total, (&first, &second)) in
            totals.iter_mut().zip(partial.iter().zip(&partial[width..]))
        {
            *total = [total[0] + f64::from(first), total[1] + f64::from(second)];
        }
    }
}

#[inline(always)]
unsafe fn sum_rows<
    V: Simd,
    E: Storage,
    const WEIGHTED: bool,
    const MASKED: bool,
    const POOLED: bool,
>(
    values: TileSource<E>,
    gradient: TileSource<E>,
    centers: RawPtr<f32>,
    rows: Range<usize>,
    dst: RawPtr<f32>,
) {
    let layout = values.layout;
    let start = values.layout.tile_origin(1, rows.start * values.layout.shape.width);
    for (vector, lane) in iter_vector_lanes::<V>(layout.vector_count) {
        let (center, mut origin) = (V::load(centers.at(vector * LANES + lane)), start);
        let first = dst.at(vector * LANES + lane);
        let second = dst.at((layout.vector_count + vector) * LANES + lane);
        for first_row in rows.clone().step_by(ROWS_PER_CHUNK) {
            let (mut weight_sums, mut products) = ([V::zero(); 2], [V::zero(); 2]);
            for _ in first_row..rows.end.min(first_row + ROWS_PER_CHUNK) {
                for_each_in_row::<V, E, MASKED, POOLED>(
                    (&values, &gradient),
                    origin,
                    (vector, lane),
                    #[inline(always)]
                    |i, value, weight| {
                        let centered = E::load::<V>(value).sub(center);
                        let weight = if WEIGHTED { weight } else { centered };
                        (weight_sums[i], products[i]) =
                            (weight_sums[i].add(weight), weight.mul_add(centered, products[i]));
                    },
                );
                origin = layout.next_row(origin);
            }
            weight_sums[0].add(weight_sums[1]).add(V::load(first)).store(first);
            products[0].add(products[1]).add(V::load(second)).store(second);
        }
    }
}

/// Overwrites each stored element of `map` with its gradient, as [`GradientCoefficients`] defines
/// it.
pub fn compute_input_gradient<E: Storage>(
    workspace: &mut Workspace,
    gradient: &TileSource<E>,
    centers: &Buffer<f32>,
    gradient_coefficients: &GradientCoefficients,
    map: &mut FeatureMap<E>,
) {
    assert!(gradient.layout == map.layout);
    let (isa, width) = (workspace.isa, map.layout.vector_count * LANES);
    let (values, abs_max) = (TileSource::new(map, None, gradient.sample_count), &map.abs_max);
    let factors =
        [&gradient_coefficients[0], &gradient_coefficients[1], &gradient_coefficients[2], centers]
            .map(|buffer| buffer.checked_ptr(width));
    // SAFETY: `gradient` and `map` have the same layout, `map` is exclusively borrowed, and tasks
    // access disjoint rows.
    par_for_row_ranges(workspace, gradient, &|_, rows| unsafe {
        dispatch_masking!(gradient, MASKED, POOLED => dispatch_simd!(isa, E, V => {
            compute_gradient_rows::<V, E, MASKED, POOLED>(values, *gradient, factors, rows, abs_max)
        }));
    });
}

#[inline(always)]
unsafe fn compute_gradient_rows<V: Simd, E: Storage, const MASKED: bool, const POOLED: bool>(
    values: TileSource<E>,
    gradient: TileSource<E>,
    factors: [RawPtr<f32>; 4],
    rows: Range<usize>,
    abs_max: &AbsMax,
) {
    let (layout, mut lane_abs_max) = (values.layout, [V::zero(); 2]);
    let start = layout.tile_origin(1, rows.start * layout.shape.width);
    for (vector, lane) in iter_vector_lanes::<V>(layout.vector_count) {
        let (mut terms, mut origin) = ([V::zero(); 4], start);
        unrolled!(i < 4 => terms[i] = V::load(factors[i].at(vector * LANES + lane)));
        let [a, b, c, center] = terms;
        for _ in rows.clone() {
            for_each_in_row::<V, E, MASKED, POOLED>(
                (&values, &gradient),
                origin,
                (vector, lane),
                #[inline(always)]
                |i, value, weight| {
                    let result = weight.mul_add(a, E::load::<V>(value).sub(center).mul_add(b, c));
                    E::store(result, value);
                    lane_abs_max[i] = lane_abs_max[i].max_abs(result);
                },
            );
            origin = layout.next_row(origin);
        }
    }
    abs_max.update(lane_abs_max[0].max(lane_abs_max[1]).reduce_max());
}
