"""What BraTS data looks like: editions, cases on disk, volumes. No torch."""
