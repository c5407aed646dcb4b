"""Records the order of the data, so that a resumed run gets the batches that it would have got."""
