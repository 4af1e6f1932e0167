"""Planners, and the settings that plans carry."""
