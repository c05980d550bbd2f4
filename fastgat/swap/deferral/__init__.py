"""Running a layer's own code, with a description in place of each tensor that has an entry for each pair."""
