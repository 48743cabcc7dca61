"""Whole programs that tests run. Those for `check` give the arguments of one call."""
