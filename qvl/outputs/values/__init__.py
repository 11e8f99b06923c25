"""Numbers and dates in a JSON answer. The model copies them as they are printed, and code converts them.

A constraint that forced 27.11.2025 into the form YYYY-MM-DD would make the model invent digits.
"""
