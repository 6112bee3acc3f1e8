"""Shared by the campaign and keyword models: solvers, calibration, tree serialization and parallel execution."""
