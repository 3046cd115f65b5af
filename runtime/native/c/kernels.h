// Every kernel, for the vectors that the includer has chosen.
#include "vectors.h"

#include "pairs.h"

#include "attention.h"
#include "cache_attention.h"
#include "exits.h"
#include "first_stage.h"
#include "product.h"
#include "rows.h"

#define KERNELS(product)                                                                      \
    gather, normalise, quantise, product, rotate, attend, attend_to_cache, pool, exit_tokens, \
        convolve
