#pragma GCC target("avx2,fma")
#include "simd_256.h"

enum { PRODUCT_ROWS = 6 };

// The tests can ask for AVX-512's encoding of the same instructions, which more processors have.
#ifndef VNNI_ENCODING
#define VNNI_ENCODING "%{vex%}"
#endif

INLINE Ints dot(Ints sums, Ints inputs, Ints weights) {
    __asm__(VNNI_ENCODING " vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
    return sums;
}

INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    __asm__(VNNI_ENCODING " vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
    return sums;
}

#include "kernels.h"

const Target AVX_VNNI = TARGET_NAMED("avx-vnni");
