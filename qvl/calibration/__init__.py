"""Quantizing with calibration data. `run.py` has the steps, and docs/quantizing.md the method."""
