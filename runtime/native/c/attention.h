// Attention within each text of a batch, whose tokens lie end to end. There is no padding or mask.

enum { ATTENTION_ROWS = 6, ATTENTION_COLUMNS = ATTENTION_VECTORS * LANES };

// Floats with `stride` of them from one row to the next.
typedef struct {
    float *data;
    Size stride;
} Plane;

// to = scales * (a times b), for ROWS rows and VECTORS vectors, of which `left` floats are kept.
INLINE void multiply_floats(const int ROWS, const int VECTORS, Plane a, Plane b, Size depth,
                            const float *scales, Plane to, Size left) {
    Floats sums[ATTENTION_ROWS][ATTENTION_VECTORS];
    UNROLLED (int r = 0; r < ROWS; r++)
        UNROLLED (int v = 0; v < VECTORS; v++) sums[r][v] = splat(0);
    for (Size k = 0; k < depth; k++) {
        Floats columns[ATTENTION_VECTORS];
        UNROLLED (int v = 0; v < VECTORS; v++) columns[v] = load(b.data + k * b.stride + v * LANES, LANES);
        UNROLLED (int r = 0; r < ROWS; r++) {
            const Floats factor = splat(a.data[r * a.stride + k]);
            UNROLLED (int v = 0; v < VECTORS; v++) sums[r][v] = multiply_add(factor, columns[v], sums[r][v]);
        }
    }
    UNROLLED (int r = 0; r < ROWS; r++)
        UNROLLED (int v = 0; v < VECTORS; v++)
            store(to.data + r * to.stride + v * LANES, scales ? sums[r][v] * scales[r] : sums[r][v], left - v * LANES);
}

// The same for any `width`. `b` lies in strips of ATTENTION_COLUMNS, each `depth` rows long.
static void multiply_strips(Size rows, Plane a, float *b, Size depth, const float *scales, Plane to,
                            Size width) {
    for (Size column = 0; column < width; column += ATTENTION_COLUMNS) {
        const Plane strip = {b + column * depth, ATTENTION_COLUMNS}, part = {to.data + column, to.stride};
        const Size left = width - column, vectors = (left + LANES - 1) / LANES;
#define MULTIPLY(n) \
    WITH_CONSTANT_ROWS(rows, ATTENTION_ROWS, multiply_floats(ROWS, n, a, strip, depth, scales, part, left))
        if (vectors >= ATTENTION_VECTORS) MULTIPLY(ATTENTION_VECTORS)
        else if (vectors == 1) MULTIPLY(1)
        else if (vectors == 2) MULTIPLY(2)
        else MULTIPLY(ATTENTION_VECTORS - 1)
    }
}

// [length][size] to strips of [size][ATTENTION_COLUMNS], a square of vectors at a time.
static void transpose_keys(Plane keys, Size length, Size size, float *to) {
    for (Size key = 0; key < length; key += LANES) {
        float *strip = to + key / ATTENTION_COLUMNS * ATTENTION_COLUMNS * size + key % ATTENTION_COLUMNS;
        for (Size at = 0; at < size; at += LANES) {
            Floats square[LANES], mixed[LANES];
            UNROLLED (int i = 0; i < LANES; i++)
                square[i] = load(keys.data + smaller(key + i, length - 1) * keys.stride + at, size - at);
            UNROLLED (int pass = 1; pass < LANES; pass *= 2) {
                UNROLLED (int i = 0; i < LANES; i++)
                    mixed[i] = interleave(square[i / 2], square[i / 2 + LANES / 2], i % 2);
                UNROLLED (int i = 0; i < LANES; i++) square[i] = mixed[i];
            }
            UNROLLED (int i = 0; i < LANES; i++)
                if (at + i < size) store(strip + (at + i) * ATTENTION_COLUMNS, square[i], LANES);
        }
    }
}

// To strips, as rows that lie far apart would evict each other from the cache.
static void copy_values(Plane values, Size length, Size size, float *to) {
    for (Size row = 0; row < length; row++)
        for (Size at = 0; at < size; at += LANES) {
            float *strip = to + at / ATTENTION_COLUMNS * ATTENTION_COLUMNS * length;
            Floats lanes = load(values.data + row * values.stride + at, size - at);
            store(strip + row * ATTENTION_COLUMNS + at % ATTENTION_COLUMNS, lanes, LANES);
        }
}

INLINE Plane plane_at(Matrix matrix, Size row, Size column) {
    return (Plane){ROW(float, matrix, row) + column, matrix.stride / (Size)sizeof(float)};
}

// With `per_text`, each text has one query. Threads share out the heads.
static bool attend(const Step *step, Share share) {
    const Size size = step->inputs.columns / step->heads;
    const float to_power = power_scale(size);
    const Size first_head = share_start(step->heads, share, 0), stop_head = share_start(step->heads, share, 1);
    if (share.texts > step->lengths.rows || share.part >= step->scratch.rows) return false;
    for (Size text = 0, start = 0; text < share.texts; text++) {
        const int64_t length = *ROW(volatile int64_t, step->lengths, text);
        if (length < 1 || length > step->keys.rows - start) return false;
        const Size first_query = step->per_text ? text : start, queries = step->per_text ? 1 : length;
        const Size room = round_up(length, ATTENTION_COLUMNS), plane = room * round_up(size, ATTENTION_COLUMNS);
        const Size score_stride = room + LANES;  // never a multiple of the cache's period
        if (first_query + queries > share.rows) return false;
        if (2 * plane + ATTENTION_ROWS * score_stride > step->scratch.columns) return false;
        float *keys = ROW(float, step->scratch, share.part), *values = keys + plane;
        const Plane scores = {values + plane, score_stride};

        for (Size head = first_head; head < stop_head; head++) {
            transpose_keys(plane_at(step->keys, start, head * size), length, size, keys);
            copy_values(plane_at(step->values, start, head * size), length, size, values);
            const Size tiles = (queries + ATTENTION_ROWS - 1) / ATTENTION_ROWS;
            for (Size tile = 0; tile < tiles; tile++) {
                const Size done = queries * tile / tiles, rows = queries * (tile + 1) / tiles - done;
                const Size row = first_query + done;
                // What the same rows need for the next head, or the next text's for its first.
                const bool is_last = head + 1 == stop_head;
                const Size next_row = start + done + (is_last ? length : 0), next_head = is_last ? first_head : head + 1;
                for (Size r = next_row; !step->per_text && r < smaller(next_row + rows, share.rows); r++) {
                    prefetch(ROW(float, step->inputs, r) + next_head * size, size * sizeof(float));
                    prefetch(ROW(float, step->keys, r) + next_head * size, size * sizeof(float));
                    prefetch(ROW(float, step->values, r) + next_head * size, size * sizeof(float));
                }
                float scales[ATTENTION_ROWS];
                multiply_strips(rows, plane_at(step->inputs, row, head * size), keys, size, NULL, scores, round_up(length, LANES));
                for (Size r = 0; r < rows; r++) scales[r] = exponentiate(scores.data + r * scores.stride, length, to_power);
                multiply_strips(rows, scores, values, length, scales, plane_at(step->outputs, row, head * size), size);
            }
        }
        start += length;
    }
    return true;
}
