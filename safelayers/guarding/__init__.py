"""Faults, their record, and taking a step back. `docs/architecture.md` follows a batch through."""
