"""What runs inside a rank: finding the coordinator, and staying in touch with it."""
