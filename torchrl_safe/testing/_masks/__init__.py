"""`check_masks`: a loss's `readers`, the `batch` in its `parts`, their symptoms, and a `report`."""
