"""Trains the same nets with this package and its peers, and compares time, memory and losses."""
