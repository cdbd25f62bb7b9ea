"""Measuring the layers of a frozen encoder."""
