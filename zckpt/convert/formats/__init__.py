"""One reader and one writer for each format. `detect` picks among them."""
