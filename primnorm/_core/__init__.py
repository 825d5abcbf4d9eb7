"""What all families share: the path of a call, arrays and layouts, sizes, tiles and plans."""
