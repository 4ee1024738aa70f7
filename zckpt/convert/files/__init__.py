"""Reading and writing the files that foreign formats consist of."""
