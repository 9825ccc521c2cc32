"""Compiling a model ahead of time, for any processor, and finding out which inputs the result serves."""
