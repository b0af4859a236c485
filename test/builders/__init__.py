"""The networks, losses and batches that the tests are built from, with a file for each subject."""
