// A first stage's convolutions, with the same bits as `Network.pools` in tasks/first_stage.py.
// Its activations and weights are whole numbers, so 16-bit pairs multiply them exactly.

enum { TAPS = 3, MAX_ACTIVATION = 511 };

// Adds one layer's update to a token's row. `read` holds the rows of its taps, packed as pairs.
INLINE void convolve_row(const Step *step, Size layer, const float *read[TAPS], float *row) {
    const Size width = step->inputs.columns, pairs = width / 2;
    for (Size start = 0; start < width; start += 4 * LANES) {
        Ints sums[4] = {0};
        for (int tap = 0; tap < TAPS; tap++)
            for (Size pair = 0; pair < pairs; pair++) {
                const Ints inputs = splat_lane(read[tap] + pair);
                const int32_t *weights =
                    ROW(int32_t, step->weights, (layer * TAPS + tap) * pairs + pair);
                UNROLLED (int v = 0; v < 4; v++)
                    sums[v] = dot_pairs(sums[v], inputs, load_ints(weights + start + v * LANES));
            }
        UNROLLED (int v = 0; v < 4; v++) {
            const Size at = start + v * LANES;
            Floats update = __builtin_convertvector(sums[v], Floats);
            update *= load(ROW(float, step->column_scales, layer) + at, LANES);
            update += load(ROW(float, step->bias, layer) + at, LANES);
            update = maximum(update, splat(0)) + ROUNDER - ROUNDER;
            store(row + at, minimum(load(row + at, LANES) + update, splat(MAX_ACTIVATION)), LANES);
        }
    }
}

// `inputs` is the table of token vectors. Each row of `scratch` holds a token's vector, and then
// the same as pairs. A text's row of `outputs` gets its tokens' maximum, and then their sum.
static bool convolve(const Step *step, Share share) {
    const Size width = step->inputs.columns;
    const Matrix rows = step->scratch;
    for (Size text = 0, first = 0, length; !share.part && text < share.rows;
         text++, first += length) {
        length = *ROW(volatile int64_t, step->lengths, text);
        if (length < 1 || length > smaller(rows.rows, step->indices.rows - first)) return false;
        for (Size token = 0; token < length; token++) {
            const int64_t id = *ROW(volatile int64_t, step->indices, first + token);
            if (id < 0 || id >= step->inputs.rows) return false;
            const int16_t *from = ROW(int16_t, step->inputs, id);
            for (Size at = 0; at < width; at++) ROW(float, rows, token)[at] = from[at];
        }
        for (Size layer = 0, reach = 1; layer < step->bias.rows;
             layer++, reach = smaller(2 * reach, length)) {
            for (Size token = 0; token < length; token++)
                pack_row(ROW(float, rows, token), width, 1, ROW(float, rows, token) + width);
            for (Size token = 0; token < length; token++) {
                const float *read[TAPS] = {
                    ROW(float, rows, larger(token - reach, 0)) + width,
                    ROW(float, rows, token) + width,
                    ROW(float, rows, smaller(token + reach, length - 1)) + width};
                convolve_row(step, layer, read, ROW(float, rows, token));
            }
        }
        for (Size at = 0; at < width; at += LANES) {
            Floats peak = splat(-INFINITY), sum = splat(0);
            for (Size token = 0; token < length; token++) {
                const Floats lanes = load(ROW(float, rows, token) + at, LANES);
                peak = maximum(peak, lanes), sum += lanes;
            }
            store(ROW(float, step->outputs, text) + at, peak, LANES);
            store(ROW(float, step->outputs, text) + width + at, sum, LANES);
        }
    }
    return true;
}
