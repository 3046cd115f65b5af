#pragma GCC target("avx2,fma,f16c")
#include "simd_256.h"

enum { PRODUCT_ROWS = 6 };

// The tests can ask for AVX-512's encoding of the same instruction, which more processors have.
#ifndef VNNI_ENCODING
#define VNNI_ENCODING "%{vex%}"
#endif

INLINE Ints dot(Ints sums, Ints inputs, Ints weights) {
    __asm__(VNNI_ENCODING " vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(inputs), "x"(weights));
    return sums;
}

#include "kernels.h"

const Target AVX_VNNI = TARGET_NAMED("avx-vnni");
