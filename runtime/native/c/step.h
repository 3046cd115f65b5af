// What the binding hands to a kernel, and what a target processor provides.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef ptrdiff_t Size;

// Each row is contiguous. An argument that was left out has no data.
typedef struct {
    char *data;
    Size rows, columns;
    Size stride;  // bytes from one row to the next
} Matrix;

// Indices and lengths are read once, as volatile, because Python could change them after a check.
#define ROW(type, matrix, row) ((type *)((matrix).data + (row) * (matrix).stride))

// One call of a kernel. signatures.c says which fields each kernel takes, and their shapes.
typedef struct {
    Matrix inputs, outputs, residual, scratch;
    Matrix indices, lengths, slots;
    Matrix gain, bias, angles;
    Matrix smoothing, rotated, quantised, row_scales;
    Matrix weights, column_scales, column_offsets, activation, gate;
    Matrix keys, values, cache;
    Matrix distance_bias, buckets, distance_keys, distance_queries;
    Matrix may_stop, origins, logits, rows_left;
    double epsilon;
    int heads, window, causal, zero_point;
    int pieces_per_unit;  // of the activation's table
    int per_text;  // whether rows are texts instead of tokens
} Step;

// A thread's part of a step. No result may depend on `parts`, or on the other rows.
typedef struct {
    Size rows;
    Size texts;
    int part, parts;
} Share;

// A kernel returns false if an index or a length in the data is out of range.
typedef bool Kernel(const Step *step, Share share);

enum { GATHER, NORMALISE, QUANTISE, PRODUCT, ROTATE, ATTEND, ATTEND_TO_CACHE, POOL, EXIT_TOKENS };
enum { CONVOLVE = EXIT_TOKENS + 1, KERNEL_COUNT };
enum { DEPTH = 4 };  // bytes that one lane multiplies and adds up at once
enum { ACTIVATION_PIECES = 32 };
enum { HADAMARD = 64 };  // channels that are mixed before they are quantised

typedef struct {
    const char *name;
    int panel;  // how many columns of the weights are packed together
    Kernel *kernels[KERNEL_COUNT];
} Target;

extern const Target AMX, AVX512_VNNI, AVX_VNNI, AVX512, AVX2;

static inline Size smaller(Size a, Size b) { return a < b ? a : b; }
static inline Size larger(Size a, Size b) { return a > b ? a : b; }
static inline Size round_up(Size count, Size unit) { return (count + unit - 1) / unit * unit; }

// This part's range of `count` things is [share_start(..., 0), share_start(..., 1)).
static inline Size share_start(Size count, Share share, int ahead) {
    return count * (share.part + ahead) / share.parts;
}
