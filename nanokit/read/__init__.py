"""Users' files, read alike for all four scripts."""
