"""YOLOS (Fang et al., arXiv:2106.00666)."""
