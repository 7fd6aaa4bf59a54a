"""Time and memory of hodsl beside its peers. Start from the repository root: python -m benchmarks.run"""
