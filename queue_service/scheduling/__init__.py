"""Which request runs next, and when the others will. No I/O, so policies can be simulated."""
