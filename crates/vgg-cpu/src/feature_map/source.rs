//! Reads a feature map, or a gradient backpropagated through a ReLU and a max pool.

use super::{
    FeatureMap, GradientMask, PaddedLayout, PixelIndex, mask_byte_offset, prefetch_pixels,
};
use crate::memory::RawPtr;
use crate::simd::{LANES, Simd, prefetch};
use crate::storage::Storage;

#[derive(Clone, Copy)]
pub struct TileSource<E> {
    /// The layout that kernels read, before any pooling.
    pub layout: PaddedLayout,
    stored_layout: PaddedLayout,
    data: RawPtr<E>,
    masks: RawPtr<u8>,
    pub masked: bool,
    pub pooled: bool,
    pub sample_count: usize,
    pub scale: f32,
    pub abs_max: f64,
}

/// Evaluates `$kernel` with the flags of `$source` bound to the constants `$MASKED` and `$POOLED`.
macro_rules! dispatch_masking {
    ($source:expr, $MASKED:ident, $POOLED:ident => $kernel:expr) => {
        match ($source.masked, $source.pooled) {
            (false, _) => dispatch_masking!(@ $MASKED = false, $POOLED = false, $kernel),
            (true, false) => dispatch_masking!(@ $MASKED = true, $POOLED = false, $kernel),
            (true, true) => dispatch_masking!(@ $MASKED = true, $POOLED = true, $kernel),
        }
    };
    (@ $MASKED:ident = $masked:expr, $POOLED:ident = $pooled:expr, $kernel:expr) => {{
        const $MASKED: bool = $masked;
        const $POOLED: bool = $pooled;
        $kernel
    }};
}
pub(crate) use dispatch_masking;

impl<E: Storage> TileSource<E> {
    pub fn new(
        map: &FeatureMap<E>,
        gradient_mask: Option<&GradientMask>,
        sample_count: usize,
    ) -> Self {
        Self {
            layout: gradient_mask.map_or(map.layout, |mask| mask.layout),
            stored_layout: map.layout,
            data: map.checked_ptr(sample_count),
            masks: gradient_mask.map_or(RawPtr::NULL, |mask| mask.checked_ptr(sample_count)),
            masked: gradient_mask.is_some(),
            pooled: gradient_mask.is_some_and(|mask| mask.pooled),
            sample_count,
            scale: map.scale,
            abs_max: map.real_abs_max(),
        }
    }

    /// Returns a window at `origin`. To read other rows, `origin` must be aligned to a pooling
    /// window.
    #[inline(always)]
    pub fn window_at<const MASKED: bool, const POOLED: bool>(
        &self,
        origin: PixelIndex,
        vector: usize,
        lane: usize,
    ) -> Window<E, MASKED, POOLED> {
        let stored_index =
            self.stored_layout.index(if POOLED { origin.pooled() } else { origin }, vector);
        Window {
            data: self.data.at(stored_index * LANES + lane),
            masks: self.masks.at(mask_byte_offset(self.layout.index(origin, vector), lane)),
            data_pitch: self.stored_layout.pitch as isize,
            mask_pitch: self.layout.pitch as isize,
        }
    }
}

/// A view of one SIMD vector of channels, addressed relative to an origin pixel.
#[derive(Clone, Copy)]
pub struct Window<E, const MASKED: bool, const POOLED: bool> {
    data: RawPtr<E>,
    masks: RawPtr<u8>,
    data_pitch: isize,
    mask_pitch: isize,
}

impl<E: Storage, const MASKED: bool, const POOLED: bool> Window<E, MASKED, POOLED> {
    #[inline(always)]
    pub fn address(&self, y: isize, x: isize) -> RawPtr<E> {
        let (y, x) = if POOLED { (y >> 1, x >> 1) } else { (y, x) };
        self.data.at(((y * self.data_pitch + x) * LANES as isize) as usize)
    }

    #[inline(always)]
    fn mask_address(&self, y: isize, x: isize) -> RawPtr<u8> {
        self.masks.at(mask_byte_offset((y * self.mask_pitch + x) as usize, 0))
    }

    /// Prefetches the additional rows that the tile below needs, given `tile_size` and `padding`.
    #[inline(always)]
    pub fn prefetch_tile_below(&self, tile_size: usize, padding: isize) {
        let first_row = tile_size as isize + padding;
        let stored_size = if POOLED { tile_size / 2 } else { tile_size };
        prefetch_pixels(
            self.address(first_row + isize::from(POOLED), 0),
            self.data_pitch as usize,
            stored_size,
            stored_size,
        );
        if MASKED {
            (first_row..first_row + tile_size as isize)
                .for_each(|y| prefetch(self.mask_address(y, 0)));
        }
    }

    /// # Safety
    /// The pixel at (`y`, `x`) must be within or adjacent to a tile of the source's images.
    #[inline(always)]
    pub unsafe fn load<V: Simd>(&self, y: isize, x: isize) -> V {
        let values: V = E::load(self.address(y, x));
        if MASKED { values.select_or_zero(V::load_mask(self.mask_address(y, x))) } else { values }
    }
}
