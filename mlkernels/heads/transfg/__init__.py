"""TransFG (He et al., arXiv:2103.07976)."""
