"""Dataset import, normalisation and synthetic phantoms."""
