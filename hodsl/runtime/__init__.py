"""Runs a program: takes the inputs apart, finds the steps for them, and puts the results together."""
