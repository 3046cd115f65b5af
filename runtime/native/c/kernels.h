// Every kernel, for the vectors that the includer has chosen.
#include "vectors.h"

#include "pairs.h"

#include "attention.h"
#include "cache_attention.h"
#include "product.h"
#include "rows.h"

#define TARGET_NAMED(name, product)                                                            \
    {                                                                                          \
        name, PANEL, { gather, normalise, quantise, product, rotate, attend, attend_to_cache } \
    }
