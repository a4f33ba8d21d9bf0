"""moelm beside its dense twin and transformers' Mixtral: checked, then timed in turns in one process."""
