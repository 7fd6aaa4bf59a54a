"""Turns lowered steps into the steps that run: orders, hoists and shares them, and picks their strategies."""
