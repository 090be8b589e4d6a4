"""The workloads, one module for each group."""
