"""nnU-Net trainers, and the losses, schedules and loaders that they use."""
