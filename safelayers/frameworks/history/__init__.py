"""This package describes how a tensor was made, in one vocabulary for all frameworks."""
