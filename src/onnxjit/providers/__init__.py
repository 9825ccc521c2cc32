"""Execution providers: what turns a typed graph into steps."""
