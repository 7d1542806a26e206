"""ML-Decoder (Ridnik et al., arXiv:2111.12933)."""
