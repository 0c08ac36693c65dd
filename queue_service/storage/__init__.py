"""The content of files: in Postgres, or in an object store."""
