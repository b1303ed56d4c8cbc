"""Lists, splits and reads input files, and counts the rows that are read and rejected."""
