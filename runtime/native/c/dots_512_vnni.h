// Adds to each lane the four products of unsigned `inputs` and signed `weights` in it.
// With the intrinsic, GCC copies every sum to another register and back.
INLINE Ints dot(Ints sums, Ints inputs, Ints weights) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(inputs), "v"(weights));
    return sums;
}

// The same for the two products of signed 16-bit integers in each lane.
INLINE Ints dot_pairs(Ints sums, Ints a, Ints b) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}
