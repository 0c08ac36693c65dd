"""Jobs whose input and output are data frames."""
