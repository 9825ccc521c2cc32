"""Compiling a model region by region, keeping the plans, and running them."""
