"""Pages, plots and overlays. No torch."""
