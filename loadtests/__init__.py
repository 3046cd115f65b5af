"""Side-by-side benchmarks. docs/benchmarks.md has their method and results."""
