"""Checks a syntax tree and lowers it to the rule IR. What rules mean is decided here, and only here."""
