"""The process: its device, its place among the ranks, its signals and its console."""
