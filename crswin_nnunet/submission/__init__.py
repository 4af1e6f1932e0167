"""Archives and containers for the BraTS and FeTS challenges. See docs/challenges.md."""
