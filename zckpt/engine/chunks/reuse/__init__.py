"""Taking the files of an earlier checkpoint over, where they would come out the same."""
