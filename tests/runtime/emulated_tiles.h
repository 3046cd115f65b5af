// AMX's instructions in plain C, as Intel's manual defines them, over vectors that AVX2 has.
#pragma GCC target("avx2,fma")
#include <assert.h>
#include <string.h>

#include "simd_256.h"

INLINE Ints dot(Ints sums, Ints inputs, Ints weights) {
    for (int i = 0; i < 4 * LANES; i++)
        sums[i / 4] += ((const uint8_t *)&inputs)[i] * ((const int8_t *)&weights)[i];
    return sums;
}

static _Thread_local uint8_t layout_bytes[64];  // all zero while the tiles are released
static _Thread_local union {
    uint8_t bytes[16][64];
    int32_t sums[16][16];
} tiles[8];

static void configure(const uint8_t *given) {
    for (int i = 1; i < 64; i++)
        assert(!given[i] || (i >= 16 && i < 32) || (i >= 48 && i < 56));  // the rest are reserved
    memcpy(layout_bytes, given, 64);
}

static int height(int tile) {
    assert(layout_bytes[0] == 1 && layout_bytes[48 + tile] <= 16);
    return layout_bytes[48 + tile];
}

static int width(int tile) {
    return layout_bytes[16 + 2 * tile] | layout_bytes[17 + 2 * tile] << 8;
}

__attribute__((no_sanitize("address", "undefined"), optimize("O3"))) static void multiply(int c,
                                                                                          int a,
                                                                                          int b) {
    assert(c != a && c != b && a != b);
    assert(height(c) == height(a) && width(c) == width(b) && width(a) == 4 * height(b));
    for (int m = 0, rows = height(c), depth = width(a), columns = width(c) / 4; m < rows; m++)
        for (int k = 0; k < depth; k++)
            for (int n = 0; n < columns; n++)
                tiles[c].sums[m][n] +=
                    tiles[a].bytes[m][k] * (int8_t)tiles[b].bytes[k / 4][4 * n + k % 4];
}

#define CONFIGURE_TILES(layout) configure((const uint8_t *)(layout))
#define RELEASE_TILES() memset(layout_bytes, 0, 64)
#define LOAD_TILE(tile, from, stride)      \
    for (int r = 0; r < height(tile); r++) \
    memcpy(tiles[tile].bytes[r], (const char *)(from) + r * (stride), width(tile))
#define STREAM_TILE LOAD_TILE
#define STORE_TILE(tile, to, stride)       \
    for (int r = 0; r < height(tile); r++) \
    memcpy((char *)(to) + r * (stride), tiles[tile].bytes[r], width(tile))
#define MULTIPLY_TILES multiply
