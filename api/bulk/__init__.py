"""Cancel, erase or retry all requests that match a selector."""
