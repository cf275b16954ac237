"""What the benchmarks share. The scripts import it as `lib`, with `bench/` on the path."""
