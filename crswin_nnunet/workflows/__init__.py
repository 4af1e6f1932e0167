"""Whole jobs as functions: run, demo, doctor."""
