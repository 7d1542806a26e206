"""ACE: ally complementary experts, for long-tailed labels (Cai et al., arXiv:2108.02385)."""
