"""Arrays of a few components in each lane."""
