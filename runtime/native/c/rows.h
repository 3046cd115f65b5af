// The kernels that work on one row at a time: gathering, layer norm and quantising.

#define TINY_SCALE 1e-12f  // as in the graph

// outputs[row] = inputs[indices[row]], plus residual[row] if there is one.
static bool gather(const Step *step, Share share) {
    const Size width = step->outputs.columns, stop = share_start(share.rows, share, 1);
    for (Size row = share_start(share.rows, share, 0); row < stop; row++) {
        const int64_t index = *ROW(volatile int64_t, step->indices, row);
        if (index < 0 || index >= step->inputs.rows) return false;
        const float *from = ROW(float, step->inputs, index);
        const float *added = step->residual.data ? ROW(float, step->residual, row) : NULL;
        float *to = ROW(float, step->outputs, row);
        for (Size at = 0; at < width; at += LANES) {
            Floats lanes = load(from + at, width - at);
            store(to + at, added ? lanes + load(added + at, width - at) : lanes, width - at);
        }
    }
    return true;
}

// The smoothed row as unsigned bytes, with the one scale at which its extremes just fit.
INLINE void quantise_row(const Step *step, const float *from, Size row, const float *next) {
    const Size width = step->inputs.columns;
    const float *smoothing = ROW(float, step->smoothing, 0);
    Floats highs[2] = {splat(0), splat(0)}, lows[2] = {splat(0), splat(0)};
    for (Size start = 0; start < width; start += 2 * LANES) {
        UNROLLED (int i = 0; i < 2; i++) {
            const Size at = start + i * LANES;
            Floats lanes = load(from + at, width - at) * load(smoothing + at, width - at);
            highs[i] = maximum(highs[i], lanes), lows[i] = minimum(lows[i], lanes);
        }
    }
    const float high = maximum_of(maximum(highs[0], highs[1])) * (1.0f / (255 - step->zero_point));
    const float low = maximum_of(-minimum(lows[0], lows[1])) * (1.0f / step->zero_point);
    const float needed = high > low ? high : low, scale = needed < TINY_SCALE ? TINY_SCALE : needed;
    *ROW(float, step->row_scales, row) = scale;

    const Floats inverse = splat(1 / scale), zero_point = splat((float)step->zero_point);
    uint8_t *to = ROW(uint8_t, step->quantised, row);
    for (Size start = 0; start < width; start += 4 * LANES) {
        Ints four[4];
        UNROLLED (int i = 0; i < 4; i++) {
            const Size at = start + i * LANES;
            Floats lanes = load(from + at, width - at) * load(smoothing + at, width - at);
            four[i] = nearest(multiply_add(lanes, inverse, zero_point));
        }
        prefetch(next + start, 4 * sizeof(Floats));
        const Ints bytes = to_bytes(four);
        if (width - start >= 4 * LANES) memcpy(to + start, &bytes, sizeof bytes);
        else memcpy(to + start, &bytes, width - start);
    }
}

static bool quantise(const Step *step, Share share) {
    const Size stop = share_start(share.rows, share, 1);
    for (Size row = share_start(share.rows, share, 0); row < stop; row++) {
        const float *next = ROW(float, step->inputs, smaller(row + 2, stop - 1));
        quantise_row(step, ROW(float, step->inputs, row), row, next);
    }
    return true;
}

// Layer norm. With `smoothing`, the result is also quantised while it is still in the cache.
static bool normalise(const Step *step, Share share) {
    const Size width = step->inputs.columns, stop = share_start(share.rows, share, 1);
    const float *gain = ROW(float, step->gain, 0), *bias = ROW(float, step->bias, 0);
    for (Size row = share_start(share.rows, share, 0); row < stop; row++) {
        const float *from = ROW(float, step->inputs, row);
        float *to = ROW(float, step->outputs, row);
        Floats sums = splat(0), squares = splat(0);
        for (Size at = 0; at < width; at += LANES) sums += load(from + at, width - at);
        const float mean = sum_of(sums) / width;
        for (Size at = 0; at < width; at += LANES) {
            Floats centred = load(from + at, width - at) - mean;
            if (width - at < LANES) centred = first_of(centred, width - at, splat(0));
            squares = multiply_add(centred, centred, squares);
        }
        const float inverse = 1 / sqrtf(sum_of(squares) / width + (float)step->epsilon);
        for (Size at = 0; at < width; at += LANES) {
            const Size left = width - at;
            Floats unit = (load(from + at, left) - mean) * inverse;
            store(to + at, multiply_add(unit, load(gain + at, left), load(bias + at, left)), left);
        }
        const float *next = ROW(float, step->inputs, smaller(row + 2, stop - 1));
        if (step->smoothing.data) quantise_row(step, to, row, next);
    }
    return true;
}
