"""What is trained and compared, and the result files that come of it."""
