"""Runnable examples. Start them from the repository root: python -m examples.quickstart"""
