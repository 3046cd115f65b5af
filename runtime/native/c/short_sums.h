// The matmul without VNNI, where widening each product to 32 bits costs more than computing it.
//
// So a run of steps is summed in 16 bits, and widened once. Such sums wrap, but they are right if
// the true sum fits. Cauchy-Schwarz bounds it beforehand: it is at most the norm of a lane's
// centred inputs times the norm of its weights. A run for which the bound fails is summed in 32
// bits. Either way, the sums are the same integers. `lengths` always holds squared norms.
//
// A run has STEPS steps. A long run is widened less often, but its bound fails on rows whose
// channels are all large, as after a rotation. A short run has half the bound, and seldom misses.

enum { LONG_RUN = 8, SHORT_RUN = 4, MOST_RUNS = 1024 };
#define RUN_BYTES (STEPS * DEPTH)  // of each row
enum { BLOCK_STEPS = 12288 };      // of all a block's tiles, which then stay in a cache of 512 KB
enum { LEAST_ROWS = 4 * PRODUCT_ROWS };  // with fewer, surveying the weights does not pay

typedef uint16_t Shorts __attribute__((vector_size(32)));

INLINE Shorts pair_products(Ints inputs, Ints weights) {
    return (Shorts)_mm256_maddubs_epi16((__m256i)inputs, (__m256i)weights);
}
INLINE Ints widen(Ints sums, Shorts shorts) {
    return dot_pairs(sums, (Ints)shorts, (Ints)_mm256_set1_epi16(1));
}

// What every tile needs to know of a panel.
typedef struct {
    Ints centre;                                // the inputs' centre, repeated in every byte
    Ints offsets[PRODUCT_VECTORS];              // these include the centre's sums
    Shorts starts[MOST_RUNS][PRODUCT_VECTORS];  // these cancel the centre in a run's inputs
    int32_t room[MOST_RUNS];                    // the largest squared norm of inputs that fits
} Survey;

INLINE void survey_panel(const Step *step, const int STEPS, Size panel, Size runs, Survey *survey) {
    const char *weights = ROW(char, step->weights, panel);
    const Ints centre = survey->centre;
    Ints offsets[PRODUCT_VECTORS];
    UNROLLED (int v = 0; v < PRODUCT_VECTORS; v++)
        offsets[v] = load_ints(ROW(int32_t, step->column_offsets, 0) + panel * PANEL + v * LANES);
    for (Size run = 0; run < runs; run++, weights += STEPS * PANEL_STEP_BYTES) {
        __m256i longest = {0};
        UNROLLED (int v = 0; v < PRODUCT_VECTORS; v++) {
            Shorts start = {0}, squares = {0};  // the squares in units of STEPS, rounded down
            UNROLLED (int i = 0; i < STEPS; i++) {
                const Ints columns = load_ints(weights + i * PANEL_STEP_BYTES + v * sizeof(Ints));
                const Ints sizes = (Ints)_mm256_abs_epi8((__m256i)columns);
                const Shorts centred = pair_products(centre, columns);
                squares += pair_products(sizes, sizes) / (uint16_t)STEPS;
                start -= centred;
                offsets[v] = widen(offsets[v], centred);
            }
            survey->starts[run][v] = start;
            longest = _mm256_max_epu16(longest, (__m256i)squares);
        }
        const __m128i folded =
            _mm_max_epu16(_mm256_castsi256_si128(longest), _mm256_extracti128_si256(longest, 1));
        const uint16_t most = ~_mm_cvtsi128_si32(_mm_minpos_epu16(~folded));
        survey->room[run] = INT16_MAX * INT16_MAX / ((most + STEPS) * STEPS);
    }
    UNROLLED (int v = 0; v < PRODUCT_VECTORS; v++) survey->offsets[v] = offsets[v];
}

// For each run, finds the largest squared norm of one lane's centred inputs in any of these rows.
INLINE void measure_rows(Matrix inputs, const int STEPS, Size row, Size stop, Size runs,
                         uint8_t centre, int32_t *lengths) {
    for (Size run = 0; run < runs; run++) {
        __m128i longest = {0};
        for (Size r = row; r < stop; r++) {
            const __m128i *parts = (const __m128i *)(ROW(char, inputs, r) + run * RUN_BYTES);
            Ints squares = {0};  // even lanes hold the first pair of a step, odd ones the second
            UNROLLED (int i = 0; i < RUN_BYTES / (int)sizeof *parts; i++) {
                const Shorts apart =
                    (Shorts)_mm256_cvtepu8_epi16(_mm_loadu_si128(parts + i)) - (uint16_t)centre;
                squares = dot_pairs(squares, (Ints)apart, (Ints)apart);
            }
            squares += (Ints)_mm256_permute2x128_si256((__m256i)squares, (__m256i)squares, 1);
            squares += (Ints)_mm256_shuffle_epi32((__m256i)squares, _MM_SHUFFLE(1, 0, 3, 2));
            longest = _mm_max_epi32(longest, _mm256_castsi256_si128((__m256i)squares));
        }
        lengths[run] = larger(_mm_extract_epi32(longest, 0), _mm_extract_epi32(longest, 1));
    }
}

// Adds SHORT_RUN steps to a tile's sums, in 32 bits.
static __attribute__((noinline)) void add_widely(Tile *tile, const char *inputs, Size stride,
                                                 const char *weights, Ints centre) {
    for (int v = 0; v < PRODUCT_VECTORS; v++) {
        Ints columns[SHORT_RUN], centred = {0};
        UNROLLED (int i = 0; i < SHORT_RUN; i++) {
            columns[i] = load_ints(weights + i * PANEL_STEP_BYTES + v * sizeof(Ints));
            centred = dot(centred, centre, columns[i]);
        }
        for (Size r = 0; r < tile->rows; r++) {
            Ints sums = tile->sums[r][v] - centred;
            UNROLLED (int i = 0; i < SHORT_RUN; i++)
                sums = dot(sums, splat_lane(inputs + r * stride + i * DEPTH), columns[i]);
            tile->sums[r][v] = sums;
        }
    }
}

// Computes one tile, and prefetches `bytes_per_run` of `ahead` for each run.
INLINE void multiply_runs(const Step *step, const int STEPS, const int ROWS, Size row, Size panel,
                          const Survey *survey, const int32_t *lengths, const char *ahead,
                          Size bytes_per_run) {
    Tile tile;
    tile.row = row, tile.rows = ROWS, tile.column = panel * PANEL;
    UNROLLED (int r = 0; r < ROWS; r++) {
        __builtin_prefetch(ROW(float, step->outputs, row + r) + tile.column, 1, 2);
        UNROLLED (int v = 0; v < PRODUCT_VECTORS; v++) tile.sums[r][v] = survey->offsets[v];
    }

    const Size stride = step->quantised.stride, runs = step->quantised.columns / RUN_BYTES;
    for (Size run = 0; run < runs; run++) {
        const char *inputs = ROW(char, step->quantised, row) + run * RUN_BYTES;
        const char *weights = ROW(char, step->weights, panel) + run * RUN_BYTES * PANEL;
        prefetch(ahead + run * bytes_per_run, bytes_per_run);
        if (__builtin_expect(lengths[run] > survey->room[run], 0)) {
            for (int i = 0; i < STEPS; i += SHORT_RUN)
                add_widely(&tile, inputs + i * DEPTH, stride, weights + i * PANEL_STEP_BYTES,
                           survey->centre);
            continue;
        }
        Shorts sums[PRODUCT_ROWS][PRODUCT_VECTORS];
        UNROLLED (int r = 0; r < ROWS; r++)
            UNROLLED (int v = 0; v < PRODUCT_VECTORS; v++) sums[r][v] = survey->starts[run][v];
        UNROLLED (int i = 0; i < STEPS; i++) {
            Ints columns[PRODUCT_VECTORS];
            UNROLLED (int v = 0; v < PRODUCT_VECTORS; v++)
                columns[v] = load_ints(weights + i * PANEL_STEP_BYTES + v * sizeof(Ints));
            UNROLLED (int r = 0; r < ROWS; r++) {
                const Ints four = splat_lane(inputs + r * stride + i * DEPTH);
                UNROLLED (int v = 0; v < PRODUCT_VECTORS; v++) {
                    sums[r][v] += pair_products(four, columns[v]);
                    __asm__ volatile("" : "+x"(sums[r][v]));  // or GCC adds last, and spills
                }
            }
        }
        UNROLLED (int r = 0; r < ROWS; r++)
            UNROLLED (int v = 0; v < PRODUCT_VECTORS; v++)
                tile.sums[r][v] = widen(tile.sums[r][v], sums[r][v]);
    }
    finish_tile(step, &tile);
}

static Size count_misses(const Survey *survey, const int32_t *lengths, Size tiles, Size runs) {
    Size misses = 0;
    for (Size tile = 0; tile < tiles; tile++)
        for (Size run = 0; run < runs; run++) misses += *lengths++ > survey->room[run];
    return misses;
}

// Returns false, having written nothing, if over one in `rarity` of the first panel's runs miss.
INLINE bool try_runs(const Step *step, Share share, const int STEPS, Size rarity) {
    const Matrix inputs = step->quantised;
    const Size runs = inputs.columns / RUN_BYTES;
    if (inputs.columns % RUN_BYTES || !runs || runs > MOST_RUNS) return false;

    // Any centre gives the same sums, and a row's mean keeps the norms small.
    Size total = 0;
    for (Size at = 0; at < inputs.columns; at++) total += ROW(uint8_t, inputs, 0)[at];
    const uint8_t centre = total / inputs.columns;
    Survey survey;
    survey.centre = (Ints)_mm256_set1_epi8(centre);

    int32_t lengths[BLOCK_STEPS / SHORT_RUN];
    const Size tiles = (share.rows + PRODUCT_ROWS - 1) / PRODUCT_ROWS;
    const Size blocks = (tiles - 1) / (BLOCK_STEPS / STEPS / runs) + 1;
    const Size first_panel = share_start(step->weights.rows, share, 0);
    const Size stop_panel = share_start(step->weights.rows, share, 1);
#define TILE_START(tile) (share.rows * (first + (tile)) / tiles)
    for (Size block = 0; block < blocks; block++) {
        const Size first = tiles * block / blocks, count = tiles * (block + 1) / blocks - first;
        for (Size tile = 0; tile < count; tile++)
            measure_rows(inputs, STEPS, TILE_START(tile), TILE_START(tile + 1), runs, centre,
                         lengths + tile * runs);
        // As in `product`, the tiles share the prefetching of the next panel.
        const Size bytes_per_run = (RUN_BYTES * PANEL + count - 1) / count;
        for (Size panel = first_panel; panel < stop_panel; panel++) {
            survey_panel(step, STEPS, panel, runs, &survey);
            const bool is_first = !block && panel == first_panel;
            if (is_first && rarity * count_misses(&survey, lengths, count, runs) > count * runs)
                return false;
            for (Size tile = 0; tile < count; tile++) {
                const char *ahead = ROW(char, step->weights, panel + 1);
                const Size row = TILE_START(tile);
                WITH_CONSTANT_ROWS(
                    TILE_START(tile + 1) - row, PRODUCT_ROWS,
                    multiply_runs(step, STEPS, ROWS, row, panel, &survey, lengths + tile * runs,
                                  ahead + tile * runs * bytes_per_run, bytes_per_run));
            }
        }
    }
    return true;
}

// These are separate functions so that only one `Survey` is on the stack at a time.
static __attribute__((noinline)) bool try_long_runs(const Step *step, Share share) {
    return try_runs(step, share, LONG_RUN, 10);
}
static __attribute__((noinline)) bool try_short_runs(const Step *step, Share share) {
    return try_runs(step, share, SHORT_RUN, 4);
}

static bool product_in_shorts(const Step *step, Share share) {
    if (share.rows < LEAST_ROWS) return product(step, share);
    return try_long_runs(step, share) || try_short_runs(step, share) || product(step, share);
}
