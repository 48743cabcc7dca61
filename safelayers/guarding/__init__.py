"""This package finds and records faults, and undoes their steps. See `docs/architecture.md`."""
