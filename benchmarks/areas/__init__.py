"""A module for each part of skate, with its `CASES` and the `ENGINES` that they compare."""
