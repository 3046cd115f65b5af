// Attention within each text of a batch, whose tokens lie end to end. There is no padding or mask.
//
// Its two products are of 16-bit integers, at twice the speed of floats. Each head of each text has
// its own scales, which keep 13 bits or more: far finer than the 8 that the result is cut to next.
// A "pair" is two such integers in one lane.

enum { ATTENTION_ROWS = 6, STRIP = ATTENTION_VECTORS * LANES };
// The largest value, and the most that a row's weights add up to, so that a sum fits in 31 bits.
enum { VALUE_STEPS = 8191, WEIGHT_STEPS = 240000, LONGEST_TEXT = 32768 };

// Floats or pairs, with `stride` of them from one row to the next.
typedef struct {
    float *data;
    Size stride;
} Plane;

INLINE Plane plane_at(Matrix matrix, Size row, Size column) {
    return (Plane){ROW(float, matrix, row) + column, matrix.stride / (Size)sizeof(float)};
}

// to = scales * (a times b), for ROWS rows and VECTORS vectors, of which `left` floats are kept.
INLINE void multiply_pairs(const int ROWS, const int VECTORS, Plane a, const float *b, Size depth,
                           const float *scales, Plane to, Size left) {
    Ints sums[ATTENTION_ROWS][ATTENTION_VECTORS];
    UNROLLED (int r = 0; r < ROWS; r++)
        UNROLLED (int v = 0; v < VECTORS; v++) sums[r][v] = (Ints){0};
    for (Size k = 0; k < depth; k++) {
        Ints columns[ATTENTION_VECTORS];
        UNROLLED (int v = 0; v < VECTORS; v++) columns[v] = load_ints(b + k * STRIP + v * LANES);
        UNROLLED (int r = 0; r < ROWS; r++) {
            const Ints pair = splat_lane(a.data + r * a.stride + k);
            UNROLLED (int v = 0; v < VECTORS; v++)
                sums[r][v] = dot_pairs(sums[r][v], pair, columns[v]);
        }
    }
    UNROLLED (int r = 0; r < ROWS; r++)
        UNROLLED (int v = 0; v < VECTORS; v++) {
            const Floats lanes = __builtin_convertvector(sums[r][v], Floats);
            store(to.data + r * to.stride + v * LANES, scales ? lanes * scales[r] : lanes,
                  v + 1 < VECTORS ? LANES : left - v * LANES);
        }
}

// The same for any `width`. `b` lies in strips of [depth][STRIP].
INLINE void multiply_strips(Size rows, Plane a, const float *b, Size depth, const float *scales,
                            Plane to, Size width) {
    for (Size column = 0; column < width; column += STRIP) {
        const Plane part = {to.data + column, to.stride};
        const Size left = width - column, vectors = (left + LANES - 1) / LANES;
#define MULTIPLY(n)                          \
    WITH_CONSTANT_ROWS(rows, ATTENTION_ROWS, \
                       multiply_pairs(ROWS, n, a, b + column * depth, depth, scales, part, left))
        if (vectors >= ATTENTION_VECTORS) MULTIPLY(ATTENTION_VECTORS)
        else if (vectors == 1) MULTIPLY(1)
        else if (vectors == 2) MULTIPLY(2)
        else MULTIPLY(ATTENTION_VECTORS - 1)
    }
}

// What brings the largest magnitude in the plane to `steps`. NaN if any is not finite, which
// integers could not carry to the result.
static float fitting_scale(Plane plane, Size rows, Size size, float steps) {
    Floats peaks[4] = {splat(1e-12f)}, zeros[4] = {0};
    for (Size row = 0; row < rows; row++) {
        const float *from = plane.data + row * plane.stride;
        FOR_VECTORS(size, {
            const Floats lanes = load(from + at, left);
            peaks[turn] = maximum(magnitude(lanes), peaks[turn]);
            zeros[turn] = multiply_add(lanes, splat(0), zeros[turn]);
        })
    }
    return steps / maximum_of_four(peaks) + sum_of_four(zeros);
}

// Two vectors of a row, as one of pairs of neighbours.
INLINE Ints load_pairs(const float *from, Size left, float scale) {
    return to_shorts(nearest(load(from, left) * scale),
                     nearest(load(from + LANES, left - LANES) * scale));
}

// [length][size] to strips of [pairs of a key][STRIP keys], transposing a square at a time.
static void pack_keys(Plane keys, Size length, Size size, float scale, float *to) {
    const Size depth = (size + 1) / 2;
    for (Size key = 0; key < length; key += LANES) {
        float *strip = to + key / STRIP * STRIP * depth + key % STRIP;
        for (Size pair = 0; pair < depth; pair += LANES) {
            Floats square[LANES], mixed[LANES];
            UNROLLED (int i = 0; i < LANES; i++) {
                const float *from = keys.data + smaller(key + i, length - 1) * keys.stride;
                square[i] = (Floats)load_pairs(from + 2 * pair, size - 2 * pair, scale);
            }
            UNROLLED (int pass = 1; pass < LANES; pass *= 2) {
                UNROLLED (int i = 0; i < LANES; i++)
                    mixed[i] = interleave(square[i / 2], square[i / 2 + LANES / 2], i % 2);
                UNROLLED (int i = 0; i < LANES; i++) square[i] = mixed[i];
            }
            UNROLLED (int i = 0; i < LANES; i++)
                if (pair + i < depth) store(strip + (pair + i) * STRIP, square[i], LANES);
        }
    }
}

// [length][size] to strips of [pairs of tokens][STRIP columns]. An odd token pairs with itself.
static void pack_values(Plane values, Size length, Size size, float scale, float *to) {
    const Size depth = (length + 1) / 2;
    for (Size pair = 0; pair < depth; pair++) {
        const float *first = values.data + 2 * pair * values.stride;
        const float *second = 2 * pair + 1 < length ? first + values.stride : first;
        for (Size at = 0; at < size; at += LANES) {
            const Ints low = nearest(load(first + at, size - at) * scale);
            const Ints high = nearest(load(second + at, size - at) * scale);
            store_ints(to + (at / STRIP * depth + pair) * STRIP + at % STRIP, to_pairs(low, high));
        }
    }
}

// `to` may be `from`.
INLINE void pack_row(const float *from, Size count, float scale, float *to) {
    for (Size at = 0; at < count; at += 2 * LANES)
        store_ints(to + at / 2, load_pairs(from + at, count - at, scale));
}

typedef struct {
    Size length, size;
    float *keys, *values;   // packed
    Plane queries, scores;  // of one tile
    float query_scale, value_scale, to_power;
} Head;

static void attend_tile(const Head *head, Plane queries, Size rows, Plane outputs) {
    const Size length = head->length, size = head->size, whole_length = round_up(length, LANES);
    const Plane scores = head->scores;
    for (Size r = 0; r < rows; r++)
        pack_row(queries.data + r * queries.stride, size, head->query_scale,
                 head->queries.data + r * head->queries.stride);
    multiply_strips(rows, head->queries, head->keys, (size + 1) / 2, NULL, scores, whole_length);

    float scales[ATTENTION_ROWS];
    for (Size r = 0; r < rows; r++)
        scales[r] = exponentiate(scores.data + r * scores.stride, length, head->to_power);
    for (Size r = 0; r < rows; r++) {
        const float steps =
            WEIGHT_STEPS * scales[r] < INT16_MAX ? WEIGHT_STEPS * scales[r] : INT16_MAX;
        pack_row(scores.data + r * scores.stride, whole_length, steps,
                 scores.data + r * scores.stride);
        scales[r] /= steps * head->value_scale;
    }
    multiply_strips(rows, scores, head->values, (length + 1) / 2, scales, outputs, size);
}

INLINE void prefetch_head(const Step *step, Size row, Size stop, Size column, Size size) {
    for (; row < stop; row++) {
        prefetch(ROW(float, step->inputs, row) + column, size * sizeof(float));
        prefetch(ROW(float, step->keys, row) + column, size * sizeof(float));
        prefetch(ROW(float, step->values, row) + column, size * sizeof(float));
    }
}

// With `per_text`, each text has one query. Threads share out the heads.
static bool attend(const Step *step, Share share) {
    const Size size = step->inputs.columns / step->heads, whole_size = round_up(size, STRIP);
    const Size first_column = size * share_start(step->heads, share, 0);
    const Size stop_column = size * share_start(step->heads, share, 1);
    const float steps =
        floorf(fminf(sqrtf(INT32_MAX / size) - 1, INT16_MAX));  // of a query or a key
    if (share.texts > step->lengths.rows || share.part >= step->scratch.rows) return false;
    for (Size text = 0, start = 0, length; text < share.texts; text++, start += length) {
        length = *ROW(volatile int64_t, step->lengths, text);
        if (length < 1 || length > smaller(step->keys.rows - start, LONGEST_TEXT)) return false;
        const Size first_query = step->per_text ? text : start,
                   query_count = step->per_text ? 1 : length;
        if (first_query + query_count > share.rows) return false;

        // Rows of scores are never a multiple of the cache's period apart.
        const Size packed = round_up(length, STRIP) * whole_size / 2,
                   score_stride = round_up(length, STRIP) + LANES;
        if (2 * packed + ATTENTION_ROWS * (score_stride + whole_size) > step->scratch.columns)
            return false;
        Head head = {.length = length, .size = size, .keys = ROW(float, step->scratch, share.part)};
        head.values = head.keys + packed;
        head.queries = (Plane){head.values + packed, whole_size};
        head.scores = (Plane){head.queries.data + ATTENTION_ROWS * whole_size, score_stride};

        for (Size column = first_column; column < stop_column; column += size) {
            const Plane keys = plane_at(step->keys, start, column),
                        values = plane_at(step->values, start, column);
            const float key_scale = fitting_scale(keys, length, size, steps);
            pack_keys(keys, length, size, key_scale, head.keys);
            head.value_scale = fitting_scale(values, length, size, VALUE_STEPS);
            pack_values(values, length, size, head.value_scale, head.values);
            head.query_scale = fitting_scale(plane_at(step->inputs, first_query, column),
                                             query_count, size, steps);
            head.to_power = power_scale(size) / head.query_scale / key_scale;

            // Meanwhile the next head is fetched, or the next text's first.
            const bool is_last = column + size == stop_column;
            const Size next_column = is_last ? first_column : column + size,
                       ahead = is_last ? length : 0;
            const Size tiles = (query_count + ATTENTION_ROWS - 1) / ATTENTION_ROWS;
            for (Size tile = 0, row = first_query, stop; tile < tiles; tile++, row = stop) {
                stop = first_query + query_count * (tile + 1) / tiles;
                if (!step->per_text)
                    prefetch_head(step, row + ahead,
                                  smaller(stop + ahead, smaller(share.rows, step->keys.rows)),
                                  next_column, size);
                attend_tile(&head, plane_at(step->inputs, row, column), stop - row,
                            plane_at(step->outputs, row, column));
            }
        }
    }
    return true;
}
