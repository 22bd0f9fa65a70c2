"""Runs random schemas, changes, rules and operator actions through the programs, and compares every row."""
