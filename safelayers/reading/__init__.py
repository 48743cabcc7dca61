"""This package works out what outputs and labels mean: heads, tasks, masks and weights."""
