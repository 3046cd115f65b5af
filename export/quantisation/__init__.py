"""From fp32 products to int8 ones."""
