"""Rewrites across a rule and its modules. Each changes a result by rounding only."""
