"""Tables of summed assignments, with a row for each label: how they are laid out, filled and read."""
