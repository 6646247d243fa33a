// Builds input batches from the device-resident data set, matching vgg-dataset's loader. The host
// samples all random parameters.

enum ColorAdjustment { NO_ADJUSTMENT, BRIGHTNESS, CONTRAST, SATURATION, HUE };

// Serialized by `packet.rs`. vgg-tensor's `AugmentationParams` documents the parameters.
struct AugmentationParams {
    int image_index, flip, crop[4], resized_size[2], offset[2], shift[2], erase_box[4], cutmix_box[4], adjustments[4];
    float factors[4], mixup_weight;
};

// The source pixels that contribute to one output of an antialiased bilinear resize, along one
// axis.
struct ResizeTaps {
    float center, radius;
    int start, end;
    INLINE ResizeTaps(int output, int source_size, int resized_size) {
        center = float(2 * output + 1) * source_size / (2.0f * resized_size);
        radius = fmaxf(float(source_size) / resized_size, 1.0f);
        start = fmaxf(center - radius + 0.5f, 0.0f);
        end = fminf(center + radius + 0.5f, source_size);
    }
    INLINE float weight(int input) const { return fmaxf(1.0f - fabsf(input + 0.5f - center) / radius, 0.0f); }
};

// Crops, flips, resizes and shifts each image into NCHW f32 values in 0..1.
KERNEL(crop_and_resize)(const unsigned char* __restrict__ pixels, const AugmentationParams* __restrict__ augmentations,
                        float* __restrict__ nchw, u64 image_count, u64 channels, u64 height, u64 width,
                        u64 source_channels, u64 source_height, u64 source_width) {
    const u32 area = source_height * source_width, h = height, w = width;
    const bool to_gray = source_channels == 3 && channels == 1;
    GRID_LOOP(index, image_count * channels * height * width) {
        const u32 plane = index / w / h, channel = plane % u32(channels) % u32(source_channels);
        const AugmentationParams& params = augmentations[plane / u32(channels)];
        const u32 y = index / w % h + params.shift[0], x = index % w + params.shift[1];
        if (y >= h || x >= w) {
            nchw[index] = 0.0f;
            continue;
        }
        const unsigned char* image = pixels + (params.image_index * source_channels + channel) * area;
        const ResizeTaps taps_y(y + params.offset[0], params.crop[2], params.resized_size[0]);
        const ResizeTaps taps_x(x + params.offset[1], params.crop[3], params.resized_size[1]);
        float sum = 0.0f, weight_sum = 0.0f;
        for (int row = taps_y.start; row < taps_y.end; ++row) {
            for (int column = taps_x.start; column < taps_x.end; ++column) {
                const int source_x = params.crop[1] + (params.flip ? params.crop[3] - 1 - column : column);
                const unsigned char* src = image + (params.crop[0] + row) * source_width + source_x;
                const u32 value = to_gray ? (19595 * src[0] + 38470 * src[area] + 7471 * src[2 * area] + 0x8000) >> 16
                                          : src[0];
                const float weight = taps_y.weight(row) * taps_x.weight(column);
                sum += weight * value, weight_sum += weight;
            }
        }
        nchw[index] = sum / (255.0f * weight_sum);
    }
}

INLINE float clamp_to_unit(float value) { return fminf(fmaxf(value, 0.0f), 1.0f); }
INLINE float compute_luma(Float8& rgb) { return 0.2989f * rgb[0] + 0.587f * rgb[1] + 0.114f * rgb[2]; }
INLINE float wrap_hue(float x) { return x + (x < 0.0f ? 6.0f : 0.0f) - (x >= 6.0f ? 6.0f : 0.0f); }

INLINE void rotate_hue(Float8& rgb, float hue_shift) {
    const float red = rgb[0], green = rgb[1], blue = rgb[2];
    const float max_value = fmaxf(fmaxf(red, green), blue), chroma = max_value - fminf(fminf(red, green), blue);
    const float sector = max_value == red ? 0.0f : max_value == green ? 2.0f : 4.0f;
    const float difference = max_value == red ? green - blue : max_value == green ? blue - red : red - green;
    const float hue = sector + difference / fmaxf(chroma, 1.17549435e-38f) + 6.0f * hue_shift;
    UNROLLED(i, 3) {
        const float hue_position = wrap_hue(wrap_hue(hue) + (5.0f - 2.0f * i));
        rgb[i] = max_value - chroma * clamp_to_unit(fminf(hue_position, 4.0f - hue_position));
    }
}

// Returns one channel group of a pixel after color jitter. If the image's mean `gray` is null, it
// stops before the contrast adjustment, which needs that mean.
INLINE Float8 apply_color_jitter(const float* image, const AugmentationParams& params, const float* gray, u32 group,
                                 u32 pixel, u32 area, u32 channels) {
    Float8 vec;
    UNROLLED(i, 8) vec[i] = group * 8 + i < channels ? image[(group * 8 + i) * area + pixel] : 0.0f;
    for (u32 op_index = 0; op_index < 4; ++op_index) {
        const int kind = params.adjustments[op_index];
        const float factor = params.factors[op_index];
        if (kind == NO_ADJUSTMENT || (kind == CONTRAST && !gray)) break;
        if (kind >= SATURATION && channels != 3) continue;
        if (kind == HUE) {
            rotate_hue(vec, factor);
            continue;
        }
        const float blend_target = kind == BRIGHTNESS ? 0.0f : kind == CONTRAST ? *gray : compute_luma(vec);
        UNROLLED(i, 8) vec[i] = clamp_to_unit(factor * vec[i] + (1.0f - factor) * blend_target);
    }
    return vec;
}

// Computes each image's mean gray level for the contrast adjustment, with one block per image.
KERNEL(compute_gray_means)(const float* nchw, const AugmentationParams* augmentations, float* gray_means, u64 channels,
                           u64 area) {
    const AugmentationParams& params = augmentations[blockIdx.x];
    const float* image = nchw + blockIdx.x * channels * area;
    const u32 pixel_count = area,
              end = params.adjustments[0] == NO_ADJUSTMENT ? 0 : count_groups(channels) * pixel_count;
    double sum[1] = {0.0};
    for (u32 index = threadIdx.x; index < end; index += BLOCK_THREADS) {
        Float8 vec =
            apply_color_jitter(image, params, nullptr, index / pixel_count, index % pixel_count, pixel_count, channels);
        float gray = 0.0f;
        UNROLLED(i, 8) gray += index / pixel_count * 8 + i < channels ? vec[i] : 0.0f;
        sum[0] += channels == 3 ? compute_luma(vec) : gray / channels;
    }
    block_reduce_sum(sum, 1);
    if (threadIdx.x == 0) gray_means[blockIdx.x] = sum[0] / area;
}

INLINE bool contains_point(const int* rectangle, int y, int x) {
    return u32(y - rectangle[0]) < u32(rectangle[2]) && u32(x - rectangle[1]) < u32(rectangle[3]);
}

// Applies color jitter, normalization, random erasing and mixup or CutMix, and writes the network's
// input. Sample `n` uses `augmentations[n + 1]`.
KERNEL(normalize_and_mix)(const float* __restrict__ nchw, const AugmentationParams* __restrict__ augmentations,
                          const float* gray_means, const float* mean, const float* stddev, Real* __restrict__ nhwc,
                          u64 batch_size, u64 channels, u64 height, u64 width) {
    const u32 group_count = count_groups(channels), area = height * width;
    GRID_LOOP(index, batch_size * area * group_count) {
        const u32 group = index % group_count, pixel = index / group_count % area, sample = index / group_count / area;
        const int y = pixel / u32(width), x = pixel % u32(width);
        const float partner_weight =
            contains_point(augmentations[sample + 1].cutmix_box, y, x) ? 1.0f : augmentations[sample + 1].mixup_weight;
        Float8 mixed = splat8(0.0f);
        for (u32 n = sample; n <= sample + 1; ++n) {
            const float weight = n == sample ? partner_weight : 1.0f - partner_weight;
            if (weight == 0.0f || contains_point(augmentations[n].erase_box, y, x)) continue;
            Float8 vec = apply_color_jitter(nchw + n * channels * area, augmentations[n], gray_means + n, group, pixel,
                                            area, channels);
            UNROLLED(i, 8) {
                const u32 c = group * 8 + i;
                if (c < channels) mixed[i] += weight * (vec[i] - mean[c]) / stddev[c];
            }
        }
        store(nhwc, index, mixed);
    }
}
