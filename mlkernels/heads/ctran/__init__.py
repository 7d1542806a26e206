"""C-Tran (Lanchantin et al., arXiv:2011.14027)."""
