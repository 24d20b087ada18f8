"""Measuring any network on labelled data."""
