"""Reading requests and writing replies, for every route."""
