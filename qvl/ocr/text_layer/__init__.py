"""Gives a model's blocks the letters of the PDF's own text. `check.py` joins the steps.

Boxes and sizes here are in the pixels of a `Sheet`.
"""
