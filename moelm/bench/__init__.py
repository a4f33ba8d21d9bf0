"""moelm beside its dense twin and transformers' Mixtral: checked for equal results, then timed in turns in one process."""
