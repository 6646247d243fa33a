//! Launch configurations for `kernels/hopper`: the custom 3×3 bf16 convolutions for sm_90.

use crate::conv::{ConvOp, ConvProblem, Direction, FusedEpilogue, Fusion, Workspace};
use crate::gpu::{BLOCK_THREADS, Launch, MAX_SHARED_BYTES, Pointer, TensorMap, TiledLaunchParams};
use crate::launch::launch;

/// This and `BARRIER_BYTES` match `ring.cu`.
const TILE_IMAGES: usize = 8;
const BARRIER_BYTES: usize = 1024;
/// The channels of one warpgroup's wgmma (its M dimension).
const WARPGROUP_CHANNELS: usize = 64;
/// Enough ring buffer slots for all taps of a 3×3 filter.
const MAX_SLOTS: usize = 9;

/// One tiling of a convolution.
#[derive(Clone, Copy)]
pub struct TiledConfig {
    tile_rows: usize,
    multiprocessor_count: usize,
}

impl TiledConfig {
    /// Returns the configurations for a GPU with `multiprocessor_count` SMs, ordered by increasing
    /// tile padding.
    pub fn list_candidates(
        problem: ConvProblem,
        multiprocessor_count: usize,
        workspace: Workspace,
    ) -> Vec<Self> {
        let (heights, tiles_per_block, candidate_count): (&[usize], _, _) = match problem.direction
        {
            _ if problem.kernel_size != [3, 3] || problem.padding != 1 => return Vec::new(),
            Direction::WeightGradient => (&[8, 7, 6, 5, 4], 1, 1),
            _ => (&[14, 8], 1 + usize::from(should_split_rows(get_io_channels(problem)[1])), 2),
        };
        let mut configs: Vec<_> =
            heights.iter().map(|&tile_rows| Self { tile_rows, multiprocessor_count }).collect();
        configs.sort_by_key(|config| {
            problem.input_size[0].next_multiple_of(tiles_per_block * config.tile_rows)
        });
        configs.truncate(candidate_count);
        let weight_count = problem.dims()[1].iter().product::<usize>();
        configs.retain(|config| {
            problem.direction != Direction::WeightGradient
                || config.weight_gradient_grid(problem)[0] * weight_count * 4 <= workspace.bytes
        });
        configs
    }

    /// Builds the launches of the convolution and its fused epilogue.
    pub fn build_launches(self, conv: &ConvOp, workspace: Workspace) -> Vec<Launch> {
        match conv.problem.direction {
            Direction::WeightGradient => self.build_weight_gradient_launches(conv, workspace),
            _ => self.build_convolution_launches(conv),
        }
    }

    fn build_convolution_launches(self, conv: &ConvOp) -> Vec<Launch> {
        let (problem @ ConvProblem { batch_size, input_size, fusion, .. }, [x, w, y]) =
            (conv.problem, conv.operands);
        let backward = problem.direction == Direction::InputGradient;
        let ([in_channels, out_channels], tile_rows) = (get_io_channels(problem), self.tile_rows);
        let (source, unfused_output) = if backward { (y, x) } else { (x, y) };
        let unfused = FusedEpilogue {
            destination: unfused_output,
            unpooled_size: input_size,
            channels: out_channels,
            ..FusedEpilogue::default()
        };
        let FusedEpilogue {
            destination,
            activation_mask,
            bias,
            partials,
            relu,
            unpooled_size,
            channels,
            ..
        } = *conv.fused_epilogue.as_ref().unwrap_or(&unfused);

        let (chunk_channels, split_rows) =
            (get_chunk_channels(in_channels), should_split_rows(out_channels));
        let (block_rows, block_channels) = if split_rows {
            (2 * tile_rows, WARPGROUP_CHANNELS)
        } else {
            (tile_rows, 2 * WARPGROUP_CHANNELS)
        };
        let (pixel_bytes, weight_bytes) = (
            (block_rows + 2) * 2 * TILE_IMAGES * chunk_channels * 2,
            block_channels * chunk_channels * 2,
        );
        let staging_bytes = 2 * tile_rows * 2 * TILE_IMAGES * WARPGROUP_CHANNELS * 2;
        let available_bytes = MAX_SHARED_BYTES - BARRIER_BYTES - staging_bytes;
        let weight_slot_count = ((available_bytes - 2 * pixel_bytes) / weight_bytes).min(MAX_SLOTS);
        let pixel_slot_count =
            ((available_bytes - weight_slot_count * weight_bytes) / pixel_bytes).min(MAX_SLOTS);

        let unpools = backward && fusion == Fusion::BiasReluPool;
        let tiled_size =
            if unpools { unpooled_size.map(|side| side.div_ceil(2)) } else { input_size };
        let grid = self.compute_grid(
            count_tiles(batch_size, tiled_size, block_rows),
            out_channels.div_ceil(block_channels),
        );
        let weight_box = if backward {
            [WARPGROUP_CHANNELS, chunk_channels, 1, 1]
        } else {
            [chunk_channels, WARPGROUP_CHANNELS, 1, 1]
        };
        let maps = [
            make_activation_map(source, problem, in_channels, [chunk_channels, 2, block_rows + 2]),
            make_weight_map(w, problem, weight_box),
        ];
        let kernels = [["conv_fprop_8", "conv_fprop_14"], ["conv_dgrad_8", "conv_dgrad_14"]];
        let lane_count = (out_channels.min(WARPGROUP_CHANNELS) / 8).next_power_of_two();
        let main_launch = launch!(kernels[usize::from(backward)][usize::from(tile_rows == 14)], grid;
            destination, activation_mask, bias, partials, fusion as usize, relu, batch_size,
            input_size[0], input_size[1], unpooled_size[0], unpooled_size[1], in_channels, channels,
            lane_count, chunk_channels, split_rows, pixel_slot_count, weight_slot_count);
        let mut launches = vec![Launch {
            tiles: Some(TiledLaunchParams { thread_count: 384, maps }),
            ..main_launch
        }];
        if partials != Pointer::NULL {
            let partial_count = grid[0] << usize::from(split_rows);
            launches.push(launch!("bias_gradient", [out_channels / 8, 1];
                partials, bias, partial_count, out_channels));
        }
        launches
    }

    fn build_weight_gradient_launches(self, conv: &ConvOp, workspace: Workspace) -> Vec<Launch> {
        let (
            problem @ ConvProblem { batch_size, input_size, in_channels, out_channels, .. },
            [x, w, y],
        ) = (conv.problem, conv.operands);
        let (tile_rows, chunk_channels, grid) =
            (self.tile_rows, get_chunk_channels(in_channels), self.weight_gradient_grid(problem));
        let slot_bytes = (tile_rows * 2 * WARPGROUP_CHANNELS
            + (tile_rows + 2) * 4 * chunk_channels)
            * TILE_IMAGES
            * 2;
        let slot_count = ((MAX_SHARED_BYTES - BARRIER_BYTES) / slot_bytes).min(MAX_SLOTS);
        let maps = [
            make_activation_map(x, problem, in_channels, [chunk_channels, 4, tile_rows + 2]),
            make_activation_map(y, problem, out_channels, [WARPGROUP_CHANNELS, 2, tile_rows]),
        ];
        let kernel = ["conv_wgrad_16", "conv_wgrad_32", "conv_wgrad_64"][chunk_channels / 32];
        let main_launch = launch!(kernel, grid;
            workspace.start, batch_size, input_size[0], input_size[1], in_channels, out_channels,
            tile_rows, slot_count);
        // Each thread of `reduce_splits` sums about four partials.
        let lane_count = (BLOCK_THREADS / grid[0].div_ceil(4).next_power_of_two()).max(8);
        let group_count = out_channels * 9 * in_channels / 8;
        vec![
            Launch { tiles: Some(TiledLaunchParams { thread_count: 416, maps }), ..main_launch },
            launch!("reduce_splits", [group_count.div_ceil(lane_count), 1];
                workspace.start, w, grid[0], group_count, lane_count),
        ]
    }

    fn weight_gradient_grid(self, problem: ConvProblem) -> [usize; 2] {
        let ConvProblem { batch_size, input_size, in_channels, out_channels, .. } = problem;
        let channel_tile_count = out_channels.div_ceil(WARPGROUP_CHANNELS)
            * in_channels.div_ceil(get_chunk_channels(in_channels));
        self.compute_grid(count_tiles(batch_size, input_size, self.tile_rows), channel_tile_count)
    }

    /// Each block occupies a whole multiprocessor, and handles one channel tile.
    fn compute_grid(self, tile_count: usize, channel_tile_count: usize) -> [usize; 2] {
        [(self.multiprocessor_count / channel_tile_count).clamp(1, tile_count), channel_tile_count]
    }
}

/// The channel counts that a convolution or its input gradient reads and writes.
fn get_io_channels(problem: ConvProblem) -> [usize; 2] {
    match problem.direction {
        Direction::InputGradient => [problem.out_channels, problem.in_channels],
        _ => [problem.in_channels, problem.out_channels],
    }
}

/// Whether a block's two warpgroups split the rows and use the same weights, because the number of
/// channel tiles is odd.
fn should_split_rows(out_channels: usize) -> bool {
    out_channels.div_ceil(WARPGROUP_CHANNELS) % 2 == 1
}

fn get_chunk_channels(channels: usize) -> usize {
    channels.next_power_of_two().clamp(16, WARPGROUP_CHANNELS)
}

fn count_tiles(batch_size: usize, [height, width]: [usize; 2], tile_rows: usize) -> usize {
    batch_size.div_ceil(TILE_IMAGES) * height.div_ceil(tile_rows) * width.div_ceil(2)
}

/// An activation indexed by channel, image, column and row. `box_dims` is the channels, columns and
/// rows of one copy.
fn make_activation_map(
    start: Pointer,
    problem: ConvProblem,
    channels: usize,
    box_dims: [usize; 3],
) -> TensorMap {
    let [height, width] = problem.input_size;
    TensorMap {
        start,
        dims: [channels, problem.batch_size, width, height],
        strides: [height * width * channels, channels, width * channels],
        box_dims: [box_dims[0], TILE_IMAGES, box_dims[1], box_dims[2]],
    }
}

/// Weights indexed by input channel, output channel, filter column and filter row.
fn make_weight_map(start: Pointer, problem: ConvProblem, box_dims: [usize; 4]) -> TensorMap {
    let ConvProblem { in_channels, out_channels, .. } = problem;
    TensorMap {
        start,
        dims: [in_channels, out_channels, 3, 3],
        strides: [9 * in_channels, in_channels, 3 * in_channels],
        box_dims,
    }
}
