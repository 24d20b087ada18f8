"""Uncert's uncertainty over the steps in which a head's spikes arrive."""
