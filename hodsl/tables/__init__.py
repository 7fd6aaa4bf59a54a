"""Patterns, and the index tables that are built from them. Everything here runs on the tensors' device."""
