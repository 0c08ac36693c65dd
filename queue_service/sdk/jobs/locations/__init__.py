"""Where a job reads and writes: files, folders and globs, on this machine or in a bucket."""
