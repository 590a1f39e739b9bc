"""Ways to move arrays between ranks. Every rank makes the same calls in the same order."""
