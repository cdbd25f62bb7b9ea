"""Everything that only a GPU can show, in one report. benchmarks/gpu.sh starts it."""
