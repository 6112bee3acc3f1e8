"""Offline evaluation of profiles on held-out days, against baselines and oracles."""
